#include "core/system.h"

#include <initializer_list>

#if defined(__linux__)
#include <sched.h>

int fusednorm::current_core() { return sched_getcpu(); }

void fusednorm::leave_core(int core) {
  cpu_set_t allowed;
  if (core >= CPU_SETSIZE || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

#else
int fusednorm::current_core() { return -1; }

void fusednorm::leave_core(int) {}
#endif

#if defined(_WIN32)
#include <windows.h>

void fusednorm::prefer_huge_pages(void*, std::int64_t, std::int64_t) {}

void fusednorm::after_fork(void (*)()) {}

void* fusednorm::find_in_tensorflow(const char* name) {
  for (const char* library : {"_pywrap_tensorflow_common.dll", "_pywrap_tensorflow_internal.pyd"}) {
    const HMODULE handle = GetModuleHandleA(library);
    const FARPROC function = handle ? GetProcAddress(handle, name) : nullptr;
    if (function) return reinterpret_cast<void*>(function);
  }
  return nullptr;
}

#else
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

void fusednorm::prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::int64_t bytes,
                                  [[maybe_unused]] std::int64_t margin) {
#ifdef MADV_HUGEPAGE
  constexpr std::int64_t kPage = 1 << 21;
  const auto address = reinterpret_cast<std::int64_t>(data);
  const auto begin = (address - margin + kPage - 1) / kPage * kPage;
  const auto end = (address + bytes + margin) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void fusednorm::after_fork(void (*reset)()) { pthread_atfork(nullptr, nullptr, reset); }

// Python loads TensorFlow's symbols privately, so they are asked for by library name.
void* fusednorm::find_in_tensorflow(const char* name) {
  for (const char* library :
       {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2",
        "@rpath/libtensorflow_framework.2.dylib", "@rpath/libtensorflow_cc.2.dylib"}) {
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (void* function = handle ? dlsym(handle, name) : nullptr) return function;
  }
  return dlsym(RTLD_DEFAULT, name);
}
#endif
