// Compiles the file that FUSEDNORM_KERNEL names once for each instruction set, and registers the
// `kKernels` that it ends with.
//
// Code that the instruction sets share must be declared above the first of them, or the linker
// could keep a copy that this CPU cannot run.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/call.h"
#include "core/kept.h"
#include "core/scratch.h"
#include "core/thread_pool.h"
#include "core/tiling.h"

#define FUSEDNORM_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FUSEDNORM_BEGIN_TARGET(features) \
  FUSEDNORM_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FUSEDNORM_END_TARGET FUSEDNORM_PRAGMA(clang attribute pop)
#else
#define FUSEDNORM_BEGIN_TARGET(features) \
  FUSEDNORM_PRAGMA(GCC push_options) FUSEDNORM_PRAGMA(GCC target(features))
#define FUSEDNORM_END_TARGET FUSEDNORM_PRAGMA(GCC pop_options)
#endif

#define FUSEDNORM_INLINE __attribute__((always_inline))

// Four lanes, with what every such processor has: SSE2 on x86-64, and NEON on aarch64.
#define FUSEDNORM_VECTOR_BYTES 16
namespace fusednorm::narrowest {
namespace {
#include "core/all.inc"
#include FUSEDNORM_KERNEL
}
}
#undef FUSEDNORM_VECTOR_BYTES

#if defined(__x86_64__)
#define FUSEDNORM_VECTOR_BYTES 32
FUSEDNORM_BEGIN_TARGET("avx2,fma,f16c")
namespace fusednorm::avx2 {
namespace {
#include "core/all.inc"
#include FUSEDNORM_KERNEL
}
}
FUSEDNORM_END_TARGET
#undef FUSEDNORM_VECTOR_BYTES

#define FUSEDNORM_VECTOR_BYTES 64
FUSEDNORM_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq")
namespace fusednorm::avx512 {
namespace {
#include "core/all.inc"
#include FUSEDNORM_KERNEL
}
}
FUSEDNORM_END_TARGET
#undef FUSEDNORM_VECTOR_BYTES
#endif

namespace fusednorm {
[[maybe_unused]] static const bool registered = [] {
  for (const Kernel& kernel : narrowest::kKernels) add_kernel(kNarrowestTarget, kernel);
#if defined(__x86_64__)
  for (const Kernel& kernel : avx2::kKernels) add_kernel("avx2", kernel);
  for (const Kernel& kernel : avx512::kKernels) add_kernel("avx512", kernel);
#endif
  return true;
}();
}  // namespace fusednorm
