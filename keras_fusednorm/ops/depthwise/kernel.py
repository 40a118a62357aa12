"""Calls csrc/kernels/depthwise.inc.

Backward takes the last norm's two sums, goes back through the rest in one pass, and corrects dx.
Only x and the convolution's result are kept for it.
"""

from keras_fusednorm.backend import Spec, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.norm import kernel as norm_kernel
from keras_fusednorm.ops.norm.op import Norm
from keras_fusednorm.ops.windows import kernel as shared
from keras_fusednorm.ops.windows.settings import Windowed


def forward(chain: Windowed, tensors: Tensors, wanted: Names) -> Tensors:
    return shared.convolve("depthwise_forward", chain, tensors, wanted, shared.settings_of(chain))


def backward(chain: Windowed, tensors: Tensors, wanted: Names) -> Tensors:
    after = chain.after
    results: Tensors = {}
    sums: Tensors = {}
    if after.measured or after.gradients(wanted) or "dbias" in wanted:
        norm = Norm(3, 0, 0.0, after.activation, measured=False)
        own = {"dy": tensors["dy"], **only(after.own(tensors), *shared.CONSTANTS)}
        own |= {"x": tensors["convolved"]} if after.exists else {}
        sums = norm_kernel.backward(norm, own, ("dgamma", "dbeta") if after.norm else ("dbeta",))
        results |= shared.stage_gradients(after, own | sums, wanted)
        if "dbias" in wanted:
            results["dbias"] = shared.bias_gradient(after, own | sums)

    inputs = shared.operands(tensors, chain.before, after) | only(tensors, "dy", "convolved")
    inputs |= after.named(sums) if after.measured else {}
    dkernel = Spec(tensors["kernel"].shape, backend.real(tensors["x"]))
    settings = shared.settings_of(chain)
    return results | shared.go_back(
        "depthwise_backward", chain, inputs, wanted, settings, dkernel=dkernel
    )
