// Chooses among the copies of the kernels at run time.
#include <algorithm>
#include <map>

#include "core/call.h"

namespace fusednorm {
namespace {

// By instruction set and name. Never destroyed, since a framework may run a kernel after main().
auto& kernels() {
  static auto* const all = new std::map<std::pair<std::string, std::string>, Kernel>;
  return *all;
}

}  // namespace

const std::vector<std::string>& targets() {
  static const auto* const supported = [] {
    auto* found = new std::vector<std::string>;
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      found->push_back("avx512");
    }
    // Every CPU with AVX2 has F16C, which older compilers cannot ask for.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found->push_back("avx2");
#endif
    found->push_back(kNarrowestTarget);
    return found;
  }();
  return *supported;
}

void add_kernel(const char* target, Kernel kernel) { kernels()[{target, kernel.name}] = kernel; }

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  for (const auto& [key, kernel] : kernels()) {
    if (key.first == kNarrowestTarget) names.push_back(kernel.name);
  }
  return names;
}

Kernel find_kernel(const std::string& target, const std::string& name) {
  const auto found = kernels().find({target, name});
  require(found != kernels().end() && std::count(targets().begin(), targets().end(), target),
          "The signature names no kernel that this CPU can run.");
  return found->second;
}

}  // namespace fusednorm
