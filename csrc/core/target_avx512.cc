#if defined(__x86_64__)
#include "core/target.h"

#define FUSEDNORM_VECTOR_BYTES 64
FUSEDNORM_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq")
namespace fusednorm::avx512 {
#include "kernels/all.inc"
}
FUSEDNORM_END_TARGET
#endif
