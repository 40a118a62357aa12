// Four lanes, with no special instructions: SSE2 on x86-64, NEON on aarch64.
#include "core/target.h"

#define FUSEDNORM_VECTOR_BYTES 16
namespace fusednorm::baseline {
#include "kernels/all.inc"
}
