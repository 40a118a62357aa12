// What every kernel may use. Like the kernel, it is compiled once for each instruction set.

#include "core/simd.inc"
#include "core/vector_math.inc"
#include "core/activations.inc"
#include "core/statistics.inc"
#include "core/passes.inc"
#include "core/stages.inc"
#include "core/matmul.inc"
#include "core/images.inc"
#include "core/window.inc"
