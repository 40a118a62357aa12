"""Batch and group norm in Keras's own ops.

With mean() taken over the values that share their statistics:

    rstd  = 1 / sqrt(mean((x - mean(x))^2) + epsilon)
    x_hat = (x - mean(x)) * rstd
    y     = activation(z),  z = gamma * x_hat + beta + residual

Let g = dy * activation'(z). Then dresidual = g, dbeta = sum(g) and dgamma = sum(g * x_hat).
Each x moves its own x_hat, and through the mean and the variance all the others:

    d x_hat_i / d x_j = rstd * ([i = j] - 1/n - x_hat_i * x_hat_j / n)
    dx = rstd * (gamma * g - mean(gamma * g) - x_hat * mean(gamma * g * x_hat))

As in the kernels, all that is per channel is worked out first, so that a pass over the data needs
only `(x - center) * scale + shift`. The `statistics` are four rows: center, offset, variance and
rstd, with mean = center + offset.
"""

import math

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops import activations
from keras_fusednorm.ops.arguments import as_tensor, dtype_of
from keras_fusednorm.ops.norm import moments
from keras_fusednorm.ops.norm.settings import NormSettings


def forward(norm: NormSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    view = View(norm, tensors["x"], style)
    if norm.measured:
        batch = view.measure()
    else:
        mean, variance = view.cast(tensors["mean"]), view.cast(tensors["variance"])
        batch = moments.Moments(mean, view.cast(tensors.get("offset")), variance, None)
    rstd = ops.rsqrt(batch.variance + norm.epsilon)
    offset = ops.zeros_like(rstd) if batch.offset is None else batch.offset
    results = {"statistics": ops.stack([batch.center, offset, batch.variance, rstd])}
    if norm.momentum is not None:
        results |= moments.moving(norm.momentum, tensors, batch)
    if "y" in wanted:
        z = None if norm.measured or style != Style() else _in_one_op(norm, view, tensors)
        z = Affine(view, tensors, batch.center, batch.offset, rstd).z if z is None else z
        results["y"] = finish(norm, view, tensors, z, exact=norm.measured or style != Style())
    return results


def finish(norm: NormSettings, view: "View", tensors: Tensors, z: Tensor, exact: bool) -> Tensor:
    if "residual" in tensors:
        z = z + view.data(tensors["residual"])
    return view.as_x(activations.apply(norm.activation, z, exact))


def backward(norm: NormSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    view = View(norm, tensors["x"], style)
    statistics = view.cast(tensors["statistics"])
    affine = Affine(view, tensors, statistics[0], statistics[1], statistics[3])
    z = affine.z + view.data(tensors["residual"]) if "residual" in tensors else affine.z
    g = activations.gate(norm.activation, z, view.data(tensors["dy"]))
    results, means = {}, None
    if norm.measured or "dgamma" in wanted or "dbeta" in wanted:
        g = view.stored(g)  # XLA cannot fuse the gate into a sum.
        sum_g = view.total(g)
        sum_g_x_hat = (
            view.total(g * view.less(affine.center)) - affine.offset * sum_g
        ) * affine.rstd
        results = {"dgamma": view.as_parameter(sum_g_x_hat), "dbeta": view.as_parameter(sum_g)}
        if norm.measured:
            means = [view.per_channel(view.mean(affine.gamma * t)) for t in (sum_g, sum_g_x_hat)]
    if "mean_g" in tensors:
        means = [affine.gamma * view.cast(tensors[name]) for name in ("mean_g", "mean_g_x_hat")]
    if "dx" in wanted:
        dx = g * view.spread(affine.scale)
        if means is not None:
            slope = -affine.rstd * affine.rstd * means[1]
            constant = -affine.rstd * means[0] - affine.offset * slope
            dx = dx + (affine.centered * view.spread(slope) + view.spread(constant))
        results["dx"] = view.as_x(dx)
    return results | ({"dresidual": view.as_x(g)} if "dresidual" in wanted else {})


def moment_gradients(tensors: Tensors, wanted: Names) -> Tensors:
    """Given statistics have gradients too, in case they are being learned."""
    if "dmean" not in wanted and "dvariance" not in wanted:
        return {}
    rstd = as_tensor(tensors["statistics"][3], dtype_of(tensors["dbeta"]))
    scale = -rstd * tensors["gamma"] if "gamma" in tensors else -rstd
    return {"dmean": scale * tensors["dbeta"], "dvariance": scale * rstd * tensors["dgamma"] / 2}


class View:
    """x in the working dtype, with the means to go between it and per-channel values.

    Those have shape (channels,) for batch norm and (samples, channels) for group norm. For XLA the
    data is kept in as few dimensions as can be, since it reduces those far faster.
    """

    def __init__(self, norm: NormSettings, x: Tensor, style: Style) -> None:
        self._x, self._sizes, self._for_xla = x, list(ops.shape(x)), style.for_xla
        self.dtype, self._norm = style.dtype(dtype_of(x)), norm
        self._lead = self._sizes[: bool(norm.groups)]
        self.channels = x.shape[norm.axis]
        self._width = self.channels // norm.groups if norm.groups else 1
        self._axis, self._fold, self._shape = norm.axis, 1, self._sizes
        if style.for_xla:
            before, after = self._sizes[len(self._lead) : norm.axis], self._sizes[norm.axis + 1 :]
            if not after:  # This many narrow rows are laid end to end.
                known = math.prod(size for size in before if isinstance(size, int)) or 1
                self._fold = math.gcd(
                    known, 1 << (backend.xla_row() // self.channels // 2).bit_length()
                )
            rows, tail = math.prod(before) // self._fold, [math.prod(after)] if after else []
            self._shape = [*self._lead, rows, self._fold * self.channels, *tail]
            self._axis = len(self._lead) + 1
        self._summed = [a for a in range(len(self._lead), len(self._shape)) if a != self._axis]
        self.x = self.data(x)

    def cast(self, tensor: Tensor | None) -> Tensor:
        return None if tensor is None else as_tensor(tensor, self.dtype)

    def data(self, tensor: Tensor) -> Tensor:
        return self.cast(ops.reshape(tensor, self._shape) if self._for_xla else tensor)

    def as_x(self, data: Tensor) -> Tensor:
        data = as_tensor(data, dtype_of(self._x))
        return ops.reshape(data, self._sizes) if self._for_xla else data

    def as_parameter(self, totals: Tensor) -> Tensor:
        totals = ops.sum(totals, 0) if self._lead else totals
        return as_tensor(totals, Style().dtype(dtype_of(self._x)))

    def stored(self, tensor: Tensor) -> Tensor:
        return backend.stored(tensor) if self._for_xla else tensor

    def spread(self, values: Tensor) -> Tensor:
        """Per-channel values, made to broadcast against the data."""
        lead = self._lead if len(values.shape) == 2 else []
        if self._fold > 1:
            values = ops.tile(values, [*[1] * len(lead), self._fold])
        after = [1] * (len(self._shape) - 1 - self._axis)
        if lead or after:
            between = [1] * (self._axis - 1) if lead else []
            values = ops.reshape(values, [*lead, *between, self._fold * self.channels, *after])
        return self.stored(values)

    def shifted(self, data: Tensor, shift: Tensor) -> Tensor:
        spread = self.spread(shift)
        return backend.add_bias(data, spread) if len(spread.shape) == 1 else data + spread

    def less(self, center: Tensor) -> Tensor:
        """x - center, for a sum. XLA would store it if it were spelled as in the other passes."""
        return self.x + self.spread(-center)

    def total(self, data: Tensor) -> Tensor:
        """The sum for each channel. XLA sums in a tree; others drift less on one axis at a time."""
        for axes in [self._summed] if self._for_xla else self._summed[::-1]:
            data = ops.sum(data, axes)
        if self._fold == 1:
            return data
        return ops.sum(ops.reshape(data, [*self._lead, self._fold, self.channels]), -2)

    def mean(self, totals: Tensor) -> Tensor:
        """The mean for each group, from the sum for each channel."""
        count = self._count()
        if self._lead:
            totals = ops.sum(ops.reshape(totals, [*self._lead, self._norm.groups, self._width]), -1)
        return totals / ops.maximum(count, ops.ones_like(count))

    def per_channel(self, per_group: Tensor) -> Tensor:
        if self._width == 1:
            return per_group
        repeated = ops.tile(per_group[:, :, None], [1, 1, self._width])
        return ops.reshape(repeated, [*self._lead, self.channels])

    def first(self) -> Tensor:
        """One value of each group, or zero if there is none."""
        summed = [a for a in range(len(self._lead), len(self._sizes)) if a != self._norm.axis]
        corner = self._x[tuple(slice(1 if a in summed else None) for a in range(len(self._sizes)))]
        corner = ops.stop_gradient(self.cast(corner))
        return (ops.sum(corner, summed) if summed else corner)[..., :: self._width]

    def measure(self) -> moments.Moments:
        """Measuring from one of the values keeps the sums small, and a constant's variance zero."""
        first = self.first()
        distance = self.mean(self.total(self.x - self.spread(self.per_channel(first))))
        center, offset = moments.around(first, distance)
        centered = self.less(self.per_channel(center))
        variance = self.mean(self.total(centered * centered)) - offset * offset
        variance = ops.where(variance < 0, ops.zeros_like(variance), variance)
        return moments.Moments(center, offset, variance, self._count())

    def _count(self) -> Tensor:
        if not self._lead:
            return moments.count(self._norm.axis, self._x, self.x)
        sizes = (size for a, size in enumerate(self._sizes) if a not in (0, self._norm.axis))
        return math.prod(
            (ops.cast(n, self.dtype) for n in sizes), start=self.cast(float(self._width))
        )


class Affine:
    """z before the residual, and the per-channel values that it comes from."""

    def __init__(
        self, view: View, tensors: Tensors, center: Tensor, offset: Tensor | None, rstd: Tensor
    ) -> None:
        self.center, self.rstd = view.per_channel(center), view.per_channel(rstd)
        self.gamma = view.cast(tensors["gamma"]) if "gamma" in tensors else 1.0
        self.scale, shift = self.rstd * self.gamma, view.cast(tensors.get("beta"))
        if offset is not None:
            self.offset = view.per_channel(offset)
            shift = (0.0 if shift is None else shift) - self.offset * self.scale
        # With given statistics, TFLite folds these steps into the convolution before them.
        self.centered = view.x - view.spread(self.center)
        self.z = self.centered * view.spread(self.scale)
        self.z = self.z if shift is None else view.shifted(self.z, shift)


def weights(view: View, tensors: Tensors) -> list[Tensor]:
    """Gamma and beta, with ones and zeros for those that are absent."""
    return [
        tensors[name] if name in tensors else ops.full([view.channels], default, view.dtype)
        for name, default in (("gamma", 1), ("beta", 0))
    ]


def _in_one_op(norm: NormSettings, view: View, tensors: Tensors) -> Tensor | None:
    if backend.vendor is None or "offset" in tensors:
        return None
    given = [*weights(view, tensors), tensors["mean"], tensors["variance"]]
    return backend.vendor.frozen_batch_norm(view.x, given, norm.axis, norm.epsilon)
