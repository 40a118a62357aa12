// Every kernel, included once per instruction set, inside that set's namespace.

namespace {

#include "core/simd.inc"
#include "core/vector_math.inc"
#include "core/activations.inc"
#include "core/statistics.inc"
#include "core/passes.inc"
#include "core/matmul.inc"

#include "kernels/norm.inc"
#include "kernels/row_norm.inc"
#include "kernels/lrn.inc"
#include "kernels/depthwise.inc"
#include "kernels/gate.inc"
#include "kernels/recurrent.inc"

}  // namespace

extern const Kernel kKernels[] = {
    {"norm_forward", norm_forward},
    {"norm_backward", norm_backward},
    {"row_norm_forward", row_norm_forward},
    {"row_norm_backward", row_norm_backward},
    {"lrn", lrn},
    {"depthwise_forward", depthwise_forward},
    {"depthwise_backward", depthwise_backward},
    {"gate", gate},
    {"recurrent_forward", recurrent_forward},
    {"recurrent_backward", recurrent_backward},
    {"recurrent_input_gradient", recurrent_input_gradient},
    {"recurrent_weight_gradients", recurrent_weight_gradients},
    {nullptr, nullptr},
};
