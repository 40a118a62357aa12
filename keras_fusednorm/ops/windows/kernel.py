"""What the calls of the windowed kernels share. The norm's kernels take the passes of their own."""

from keras import ops

from keras_fusednorm.backend import Spec, Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.calling import call_kernel
from keras_fusednorm.ops.norm import formulas, kernel
from keras_fusednorm.ops.norm.op import Norm
from keras_fusednorm.ops.windows.settings import IMAGES, MOMENTS, Stage, Windowed

CONSTANTS = ("statistics", "gamma", "beta")

in_full_precision = arguments.in_full_precision(*IMAGES)


def convolve(
    name: str, chain: Windowed, tensors: Tensors, wanted: Names, settings: dict[str, float]
) -> Tensors:
    """In training it measures x, convolves while it measures the result, and normalizes that."""
    x, before, after = tensors["x"], chain.before, chain.after
    shape = chain.output_shape(x.shape, tensors["kernel"].shape)
    data, channels = Spec(shape, x.dtype), Spec(shape[-1:], backend.real(x))
    results = statistics(before, tensors, wanted)
    if not after.measured and not chain.measures:
        results |= statistics(after, tensors, wanted)
        outputs = only({"y": data, "convolved": data}, *wanted)
        inputs = operands(tensors | results, before, after) | only(tensors, "bias", "out_residual")
        return results | call_kernel(name, inputs, outputs, settings)

    outputs = {"convolved": data, **dict.fromkeys(MOMENTS, channels)}
    inputs = operands(tensors | results, before) | only(tensors, "bias")
    found = call_kernel(name, inputs, outputs, settings)
    if after.norm is None:
        return results | {"y": found.pop("convolved")} | found
    results["convolved"] = convolved = found.pop("convolved")
    inputs = {"x": convolved, **after.own(tensors), **found}
    last = kernel.forward(after.norm, inputs, ("y", "statistics", *_moving(after.norm)))
    return results | {"y": last.pop("y")} | after.named(last)


def go_back(
    name: str,
    chain: Windowed,
    inputs: Tensors,
    wanted: Names,
    settings: dict[str, float],
    **more_outputs: Spec,
) -> Tensors:
    """Calls a kernel that gives dx, through the stage before."""
    x, before = inputs["x"], chain.before
    outputs = {"dx": Spec(x.shape, x.dtype), **more_outputs}
    if before.gradients(wanted):
        channels = Spec(x.shape[-1:], backend.real(x))
        outputs |= {"in_dgamma": channels, "in_dbeta": channels}
    found = call_kernel(name, inputs, outputs, settings | {"in_measured": before.measured})
    return found | stage_gradients(before, before.own(inputs | found), wanted)


def statistics(stage: Stage, tensors: Tensors, wanted: Names) -> Tensors:
    """Only the stage before is ever measured here. Given moments need this only for backward."""
    if stage.norm is None or not (stage.measured or f"{stage.prefix}statistics" in wanted):
        return {}
    own = only(stage.own(tensors), *MOMENTS, "moving_mean", "moving_variance")
    if stage.measured:
        found = kernel.forward(
            stage.norm, {"x": tensors["x"], **own}, ("statistics", *_moving(stage.norm))
        )
    else:  # Given statistics need only a tensor with their channels.
        found = kernel.forward(
            stage.norm.but(axis=0, has_residual=False), {"x": own["mean"], **own}, ("statistics",)
        )
    return stage.named(found)


def _moving(norm: Norm) -> Names:
    return () if norm.momentum is None else norm.reports


def operands(tensors: Tensors, *stages: Stage) -> Tensors:
    names = ["x", "kernel"]
    for stage in stages:
        has_statistics = f"{stage.prefix}statistics" in tensors
        own = CONSTANTS if has_statistics else ("mean", "variance", "gamma", "beta")
        names += [stage.prefix + name for name in own]
    return only(tensors, *names)


def stage_gradients(stage: Stage, own: Tensors, wanted: Names) -> Tensors:
    names = stage.gradients(wanted)
    found = own | formulas.moment_gradients(own, names)
    return {f"d{stage.prefix}{name[1:]}": found[name] for name in names}


def bias_gradient(after: Stage, own: Tensors) -> Tensor:
    """A bias is a given mean with the other sign. One that is measured takes it away again."""
    if after.measured:
        return ops.zeros_like(own["dbeta"])
    return -formulas.moment_gradients(own, ("dmean",))["dmean"] if after.norm else own["dbeta"]


def settings_of(chain: Windowed) -> dict[str, float]:
    settings = {
        "same": chain.same,
        **chain.before.activation.settings("in_"),
        **chain.after.activation.settings("out_"),
    }
    for stage in (chain.before, chain.after):
        if stage.norm:
            settings[f"{stage.prefix}epsilon"] = stage.norm.epsilon
    for name, (stride, dilation, before, after) in chain.windows.items():
        axis = name.removesuffix("s")
        settings |= {
            f"{axis}_stride": stride,
            f"{axis}_dilation": dilation,
            f"{axis}_before": before,
            f"{axis}_after": after,
        }
    return settings
