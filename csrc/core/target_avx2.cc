#if defined(__x86_64__)
#include "core/target.h"

#define FUSEDNORM_VECTOR_BYTES 32
FUSEDNORM_BEGIN_TARGET("avx2,fma,f16c")
namespace fusednorm::avx2 {
#include "kernels/all.inc"
}
FUSEDNORM_END_TARGET
#endif
