"""Calls csrc/kernels/depthwise.inc, and the norm's kernels for what needs a pass of its own.

In training, forward measures x, convolves while it measures the result, and normalizes that.
Backward takes the last norm's two sums, goes back through the rest in one pass, and corrects dx.
Only x and the convolution's result are kept between them.
"""

from keras import ops

from keras_fusednorm.backend import Spec, Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.depthwise.settings import MOMENTS, DepthwiseSettings, Stage
from keras_fusednorm.ops.norm import formulas, kernel
from keras_fusednorm.ops.norm.op import Norm

_CONSTANTS = ("statistics", "gamma", "beta")


def forward(chain: DepthwiseSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x, weights, before, after = tensors["x"], tensors["kernel"], chain.before, chain.after
    shape = chain.output_shape(x.shape, weights.shape)
    data, channels = Spec(shape, x.dtype), Spec(shape[3:], backend.real(x))
    results = _statistics(before, tensors, x)
    if not after.measured and not chain.measures:
        results |= _statistics(after, tensors, None)
        outputs = only({"y": data, "convolved": data}, *wanted)
        inputs = _inputs(tensors | results, before, after) | only(tensors, "bias")
        return results | backend.call_kernel("depthwise_forward", inputs, outputs, _settings(chain))

    outputs = {"convolved": data, **dict.fromkeys(MOMENTS, channels)}
    inputs = _inputs(tensors | results, before) | only(tensors, "bias")
    found = backend.call_kernel("depthwise_forward", inputs, outputs, _settings(chain))
    if after.norm is None:
        return results | {"y": found.pop("convolved")} | found
    results["convolved"] = convolved = found.pop("convolved")
    inputs = {"x": convolved, **after.own(tensors), **found}
    last = kernel.forward(after.norm, inputs, ("y", "statistics", *_moving(after.norm)))
    return results | {"y": last.pop("y")} | after.named(last)


def backward(chain: DepthwiseSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x, dy, before, after = tensors["x"], tensors["dy"], chain.before, chain.after
    results: Tensors = {}
    sums: Tensors = {}
    if after.measured or after.gradients(wanted) or "dbias" in wanted:
        norm = Norm(3, 0, 0.0, after.activation, measured=False)
        own = {"dy": dy, **only(after.own(tensors), *_CONSTANTS)}
        own |= {"x": tensors["convolved"]} if after.exists else {}
        sums = kernel.backward(norm, own, ("dgamma", "dbeta") if after.norm else ("dbeta",))
        results |= _stage_gradients(after, own | sums, wanted)
        if "dbias" in wanted:
            results["dbias"] = _bias_gradient(after, own | sums)

    inputs = _inputs(tensors, before, after) | only(tensors, "dy", "convolved")
    inputs |= after.named(sums) if after.measured else {}
    outputs = {
        "dx": Spec(x.shape, x.dtype),
        "dkernel": Spec(tensors["kernel"].shape, backend.real(x)),
    }
    if before.gradients(wanted):
        channels = Spec(x.shape[3:], backend.real(x))
        outputs |= {"in_dgamma": channels, "in_dbeta": channels}
    settings = _settings(chain) | {"in_measured": before.measured}
    found = backend.call_kernel("depthwise_backward", inputs, outputs, settings)
    return results | found | _stage_gradients(before, before.own(tensors | found), wanted)


def _statistics(stage: Stage, tensors: Tensors, x: Tensor | None) -> Tensors:
    if stage.norm is None:
        return {}
    own = only(stage.own(tensors), *MOMENTS, "moving_mean", "moving_variance")
    if stage.measured:
        found = kernel.forward(stage.norm, {"x": x, **own}, ("statistics", *_moving(stage.norm)))
    else:  # Given statistics need only a tensor with their channels.
        found = kernel.forward(stage.norm.but(axis=0), {"x": own["mean"], **own}, ("statistics",))
    return stage.named(found)


def _moving(norm: Norm) -> Names:
    return () if norm.momentum is None else norm.reports


def _inputs(tensors: Tensors, *stages: Stage) -> Tensors:
    return only(tensors, "x", "kernel", *(s.prefix + name for s in stages for name in _CONSTANTS))


def _stage_gradients(stage: Stage, own: Tensors, wanted: Names) -> Tensors:
    names = stage.gradients(wanted)
    found = own | formulas.moment_gradients(own, names)
    return {f"d{stage.prefix}{name[1:]}": found[name] for name in names}


def _bias_gradient(after: Stage, own: Tensors) -> Tensor:
    """A bias is a given mean with the other sign. One that is measured takes it away again."""
    if after.measured:
        return ops.zeros_like(own["dbeta"])
    return -formulas.moment_gradients(own, ("dmean",))["dmean"] if after.norm else own["dbeta"]


def _settings(chain: DepthwiseSettings) -> dict[str, float]:
    settings = {
        "same": chain.same,
        **chain.before.activation.settings("in_"),
        **chain.after.activation.settings("out_"),
    }
    for axis, (stride, dilation, before, after) in (("row", chain.rows), ("column", chain.columns)):
        settings |= {
            f"{axis}_stride": stride,
            f"{axis}_dilation": dilation,
            f"{axis}_before": before,
            f"{axis}_after": after,
        }
    return settings
