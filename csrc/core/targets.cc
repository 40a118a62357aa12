// Chooses among the copies of the kernels at run time.
#include "core/call.h"

namespace fusednorm {

namespace baseline { extern const Kernel kKernels[]; }
namespace avx2 { extern const Kernel kKernels[]; }
namespace avx512 { extern const Kernel kKernels[]; }

const std::vector<Target>& targets() {
  static const auto* const supported = [] {
    auto* found = new std::vector<Target>;
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      found->push_back({"avx512", avx512::kKernels});
    }
    // Every CPU with AVX2 has F16C, which older compilers cannot ask for.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found->push_back({"avx2", avx2::kKernels});
    }
#endif
    found->push_back({"baseline", baseline::kKernels});
    return found;
  }();
  return *supported;
}

}  // namespace fusednorm
