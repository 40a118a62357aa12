"""Layer norm and RMS norm in Keras's own ops.

With mean() taken over a row, y = gamma * x_hat + beta and rstd = 1 / sqrt(mean(d^2) + epsilon):

    layer   d = x - mean(x)   x_hat = d * rstd
    rms     d = x             x_hat = x * rstd
    scaled  d = x - mean(x)   x_hat = x * rstd

Let g = gamma * dy. Each x moves its own x_hat, and all of them through rstd, whose derivative is
-rstd^3 * d / n. For layer norm it moves them through the mean too:

    dx = rstd * (g - [layer] * mean(g) - d * rstd * mean(g * x_hat))

dgamma and dbeta are the sums of dy * x_hat and of dy over the rows. A row's `statistics` are
center, offset and rstd, with mean = center + offset.
"""

import math

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.arguments import as_tensor, at_least_float32, dtype_of
from keras_fusednorm.ops.dropout.formulas import dropped
from keras_fusednorm.ops.norm import moments
from keras_fusednorm.ops.row_norm.settings import RowSettings


def sum_of(norm: RowSettings, tensors: Tensors) -> Tensor:
    if not norm.has_pre_add:
        return tensors["x"]
    return tensors["x"] + _dropped(norm, tensors, tensors["pre_add"])


def forward(norm: RowSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    total = sum_of(norm, tensors)
    x = _rows(norm, total, style)
    center = offset = ops.zeros_like(x[..., :1])
    d = x
    if norm.kind != "rms":  # Measuring from one of the values keeps a constant's variance zero.
        first = ops.stop_gradient(x[..., :1])
        center, offset = moments.around(first, _mean(x - first))
        d = x - center - offset
    rstd = ops.rsqrt(_mean(d * d) + norm.epsilon)
    if style.for_xla:
        rstd = backend.stored(rstd)
    y = (d if norm.kind == "layer" else x) * rstd
    if "gamma" in tensors:
        y = y * _weight(tensors["gamma"], x)
    if "beta" in tensors:
        y = y + _weight(tensors["beta"], x)
    results = {"y": _like(y, total), "statistics": ops.concatenate([center, offset, rstd], -1)}
    return results | ({"sum": total} if norm.has_pre_add else {})


def backward(norm: RowSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    given = tensors["x"]
    x, dy = _rows(norm, given, style), _rows(norm, tensors["dy"], style)
    center, offset, rstd = ops.split(as_tensor(tensors["statistics"], dtype_of(x)), 3, -1)
    d = x if norm.kind == "rms" else x - center - offset
    x_hat = (d if norm.kind == "layer" else x) * rstd
    g = dy * _weight(tensors["gamma"], x) if "gamma" in tensors else dy
    dx = rstd * ((g - _mean(g) if norm.kind == "layer" else g) - d * (rstd * _mean(g * x_hat)))
    if "dsum" in tensors:
        dx = dx + _rows(norm, tensors["dsum"], style)

    def over_rows(terms: Tensor) -> Tensor:
        total = ops.sum(ops.reshape(terms, (-1, x.shape[-1])), 0)
        return as_tensor(
            ops.reshape(total, given.shape[norm.first_axis :]), at_least_float32(dtype_of(given))
        )

    dx = _like(dx, given)
    of_weights = {"dgamma": over_rows(dy * x_hat), "dbeta": over_rows(dy)}
    return {"dx": dx, "dpre_add": _dropped(norm, tensors, dx), **of_weights}


def _dropped(norm: RowSettings, tensors: Tensors, x: Tensor) -> Tensor:
    return dropped(x, tensors["kept"], norm.rate) if "kept" in tensors else x


def _rows(norm: RowSettings, tensor: Tensor, style: Style) -> Tensor:
    if norm.first_axis < len(tensor.shape) - 1:
        width = math.prod(tensor.shape[norm.first_axis :])
        tensor = ops.reshape(tensor, (*ops.shape(tensor)[: norm.first_axis], width))
    return as_tensor(tensor, style.dtype(dtype_of(tensor)))


def _like(rows: Tensor, x: Tensor) -> Tensor:
    rows = rows if len(rows.shape) == len(x.shape) else ops.reshape(rows, ops.shape(x))
    return as_tensor(rows, dtype_of(x))


def _weight(weight: Tensor, rows: Tensor) -> Tensor:
    return as_tensor(ops.ravel(weight) if len(weight.shape) > 1 else weight, dtype_of(rows))


def _mean(rows: Tensor) -> Tensor:
    return ops.sum(rows, -1, keepdims=True) / rows.shape[-1]
