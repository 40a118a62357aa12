"""Batch and group norm on the framework's own fused kernel, with Keras's conventions."""

import math

from keras import ops

from keras_fusednorm.backend import Tensors, backend
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.arguments import dtype_of
from keras_fusednorm.ops.norm import formulas, moments
from keras_fusednorm.ops.norm.settings import NormSettings

# On a CPU those kernels keep one running float32 sum, which drifts beyond about this many values.
_MAX_CPU_COUNT = 1 << 15


def forward(norm: NormSettings, tensors: Tensors) -> Tensors | None:
    x = tensors["x"]
    if not norm.measured:
        return formulas.forward(norm, tensors, ("y",), Style())
    if None in tuple(x.shape):  # It might turn out to be empty.
        return None
    count = math.prod(x.shape) // (x.shape[0] * norm.groups or x.shape[norm.axis])
    if count < 2 or not norm.epsilon or (count > _MAX_CPU_COUNT and not backend.site(x).on_gpu):
        return None

    view = formulas.View(norm, x, Style())
    first = view.first()
    if dtype_of(x) == view.dtype:  # The kernels lose a small variance beside a large mean.
        if not backend.site(x).on_gpu:  # The CPU's also lose it beside an outlier.
            first = ops.stop_gradient(view.measure().center)
        x = view.less(view.per_channel(first))
    else:  # Half precision cannot hold such data in the first place.
        first = ops.zeros_like(first)
    gamma, beta = formulas.weights(view, tensors)
    if norm.groups:
        z, distance, rstd = backend.vendor.group_norm(
            x, gamma, beta, norm.axis, norm.groups, norm.epsilon
        )
        variance = rstd**-2 - norm.epsilon
    elif found := backend.vendor.batch_norm(x, gamma, beta, norm.axis, norm.epsilon):
        z, distance, variance = found[0], found[1], found[2] * ((count - 1) / count)
        rstd = ops.rsqrt(variance + norm.epsilon)
    else:
        return None

    batch = moments.Moments(first, distance, variance, ops.ones(()))
    return {
        "y": formulas.finish(norm, view, tensors, z, exact=not backend.vendor.KEEPS_NAN),
        "statistics": ops.stack([*batch[:3], rstd]),
        **moments.moving(norm.momentum, tensors, batch),
    }
