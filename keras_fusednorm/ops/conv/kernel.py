"""Calls csrc/kernels/conv.inc. Each gradient has its own call, which a graph drops if unread."""

from keras_fusednorm.backend import Spec, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.calling import call_kernel
from keras_fusednorm.ops.conv.settings import ConvSettings
from keras_fusednorm.ops.norm import kernel as norm_kernel
from keras_fusednorm.ops.norm.op import Norm
from keras_fusednorm.ops.windows import kernel as shared


@shared.in_full_precision
def forward(chain: ConvSettings, tensors: Tensors, wanted: Names) -> Tensors:
    return shared.convolve("conv_forward", chain, tensors, wanted, _settings(chain))


@shared.in_full_precision
def backward(chain: ConvSettings, tensors: Tensors, wanted: Names) -> Tensors:
    results = _back_through_after(chain, tensors, wanted)
    inputs = shared.operands(tensors, chain.before) | {"dy": results.pop("dy")}
    settings = _settings(chain)
    if "dkernel" in wanted:
        outputs = {"dkernel": Spec(inputs["kernel"].shape, inputs["kernel"].dtype)}
        results |= call_kernel("conv_kernel_gradient", inputs, outputs, settings)
    if "dx" in wanted or chain.before.gradients(wanted):
        # A graph would else run ahead along dx, and keep each layer's dy for the weights' turn.
        of_weights = only(results, "dkernel", "dbias") if chain.is_trainable else {}
        with backend.after(list(of_weights.values())):
            results |= shared.go_back("conv_input_gradient", chain, inputs, wanted, settings)
    return results


def _back_through_after(chain: ConvSettings, tensors: Tensors, wanted: Names) -> Tensors:
    """The gradients of the bias and of the norm after, and as "dy" that of the convolution."""
    after = chain.after
    own = {"dy": tensors["dy"], **only(after.own(tensors), *shared.CONSTANTS, "residual")}
    if after.exists:
        own["x"] = tensors["convolved" if "convolved" in chain.saves else "y"]
    adds, axis = "residual" in own, len(own["dy"].shape) - 1
    norm = Norm(axis, 0, 0.0, after.activation, after.measured, has_residual=adds)

    images = ("dx", "dresidual") if adds else ("dx",)
    sums = ("dgamma", "dbeta") if after.norm else ("dbeta",)
    wants_sums = "dbias" in wanted or any(name not in images for name in after.gradients(wanted))
    # Sums that a frozen layer does not need get a pass of their own, which a graph can drop.
    if after.measured or (after.exists and wants_sums and chain.is_trainable):
        found = norm_kernel.backward(norm, own, (*images, *sums))
    else:
        found = norm_kernel.backward(norm, own, images) if after.exists else {"dx": own["dy"]}
        if wants_sums:
            found |= norm_kernel.backward(norm, own, sums)

    results = {"dy": found["dx"]} | shared.stage_gradients(after, own | found, wanted)
    if "dbias" in wanted:
        results["dbias"] = shared.bias_gradient(after, own | found)
    return results


def _settings(chain: ConvSettings) -> dict[str, float]:
    own = {"groups": chain.groups, "transposed": chain.transposed, "winograd": chain.winograd}
    return shared.settings_of(chain) | own
