// All that differs between operating systems.
#pragma once

#include <cstdint>

// Marks a function that Python calls. Everything else in the library is hidden.
#if defined(_WIN32)
#define FUSEDNORM_EXPORT extern "C" __declspec(dllexport)
#else
#define FUSEDNORM_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace fusednorm {

// Memory that is fresh from the system faults at each page, which can take as long as the kernel.
// It is only a hint, so the `margin` on either side need not be ours, nor even be mapped.
void prefer_huge_pages(void* data, std::int64_t bytes, std::int64_t margin = 0);

// The core that this thread is on, or -1 where that cannot be changed.
int current_core();

// Moves this thread to another of the cores that it may use. It is free to come back afterwards.
void leave_core(int core);

// Has each child that the process forks call `reset`.
void after_fork(void (*reset)());

// A function of the TensorFlow that the process has loaded, or null.
void* find_in_tensorflow(const char* name);

}  // namespace fusednorm
