"""Local response normalization in Keras's own ops.

With base_i = k + alpha * sum(x_j^2 for j in window(i)) and y_i = x_i * base_i^-beta, each x
moves its own y, and the base of every window that holds it:

    dx_j = dy_j * base_j^-beta - 2 * alpha * beta * x_j * sum(dy_i * y_i / base_i)

The sum is over the i whose window holds j. For an even size that is the mirror image of j's own.
"""

import math

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.arguments import as_tensor, dtype_of
from keras_fusednorm.ops.lrn.settings import LrnSettings


def forward(lrn: LrnSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    x = _flat(lrn, tensors["x"], style)
    return {"y": _like(x * _base(lrn, x) ** -lrn.beta, tensors["x"])}


def backward(lrn: LrnSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    x, dy = (_flat(lrn, tensors[name], style) for name in ("x", "dy"))
    base = _base(lrn, x)
    direct = dy * base**-lrn.beta
    shares = _window_sum(direct * x / base, lrn.size // 2, (lrn.size - 1) // 2)
    return {"dx": _like(direct - 2 * lrn.alpha * lrn.beta * x * shares, tensors["x"])}


def _flat(lrn: LrnSettings, tensor: Tensor, style: Style) -> Tensor:
    """(outer, channels, inner), in the working dtype."""
    sizes = ops.shape(tensor)
    shape = [math.prod(sizes[: lrn.axis]), sizes[lrn.axis], math.prod(sizes[lrn.axis + 1 :])]
    return as_tensor(ops.reshape(tensor, shape), style.dtype(dtype_of(tensor)))


def _like(result: Tensor, x: Tensor) -> Tensor:
    return as_tensor(ops.reshape(result, ops.shape(x)), dtype_of(x))


def _base(lrn: LrnSettings, x: Tensor) -> Tensor:
    return lrn.k + lrn.alpha * _window_sum(x * x, (lrn.size - 1) // 2, lrn.size // 2)


def _window_sum(values: Tensor, before: int, after: int) -> Tensor:
    channels = values.shape[1]
    before, after = min(before, channels), min(after, channels)
    padded = ops.pad(values, [(0, 0), (before, after), (0, 0)])
    return sum(padded[:, i : i + channels] for i in range(before + after + 1))
