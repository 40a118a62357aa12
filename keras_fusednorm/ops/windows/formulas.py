"""The chain, link by link. The framework has what is in the middle, and differentiates it."""

from collections.abc import Callable

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops import activations
from keras_fusednorm.ops.arguments import as_tensor, dtype_of
from keras_fusednorm.ops.norm.formulas import View
from keras_fusednorm.ops.norm.op import Norm
from keras_fusednorm.ops.windows.settings import MOMENTS, Stage, Windowed


def around(
    chain: Windowed, middle: Callable[[Tensor, str], Tensor], tensors: Tensors, style: Style
) -> Tensors:
    """`middle` takes the padded images and the dtype to work in."""
    given, results = dtype_of(tensors["x"]), {}
    dtype = style.dtype(given)

    def through(stage: Stage, x: Tensor) -> Tensor:
        if stage.norm is None:
            return activations.apply(stage.activation, x, exact=True)
        inputs = {"x": x, **stage.own(tensors)}
        if "residual" in inputs:
            inputs["residual"] = as_tensor(inputs["residual"], dtype)
        found = stage.norm.formulas.forward(stage.norm, inputs, ("y",), Style(style.wide))
        results.update(stage.named(found))
        return found["y"]

    x = through(chain.before, as_tensor(tensors["x"], dtype))
    windows = chain.windows.values()
    if any(w.before or w.after for w in windows):
        x = ops.pad(x, [(0, 0), *((w.before, w.after) for w in windows), (0, 0)])
    x = middle(x, dtype)
    if "bias" in tensors:
        x = x + as_tensor(tensors["bias"], dtype)
    if given in ("float16", "bfloat16"):  # As a layer of its own would round it.
        x = as_tensor(as_tensor(x, given), dtype)
    if chain.measures:
        measured = View(Norm(len(x.shape) - 1, 0, 0.0), x, Style(style.wide)).measure()
        results |= {
            name: as_tensor(value, Style().dtype(given)) for name, value in zip(MOMENTS, measured)
        }
    return results | {"y": as_tensor(through(chain.after, x), given)}
