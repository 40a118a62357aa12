"""Batch statistics over part of a tensor (a mask) or over several (replicas), and moving ones."""

import math
from typing import NamedTuple

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.ops.arguments import as_tensor, at_least_float32, dtype_of


class Moments(NamedTuple):
    """The mean is `center + offset`. Two parts keep a large one exact without float64."""

    center: Tensor  # It has no gradient.
    offset: Tensor
    variance: Tensor  # Biased.
    size: Tensor  # How many values they were measured on: a scalar, or one number per channel.

    def given(self, x: Tensor) -> Tensors:
        """As inputs of the op."""
        dtype = at_least_float32(dtype_of(x))
        if dtype_of(self.center) == dtype:
            return {"mean": self.center, "offset": self.offset, "variance": self.variance}
        mean = self.center + self.offset
        center = ops.stop_gradient(ops.cast(mean, dtype))
        offset = ops.cast(mean - ops.cast(center, mean.dtype), dtype)
        return {"mean": center, "offset": offset, "variance": ops.cast(self.variance, dtype)}


def of(statistics: Tensor, count: Tensor) -> Moments:
    return Moments(statistics[0], statistics[1], statistics[2], count)


def around(first: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
    """`first + distance` as a center and an offset. The offset has what the sum rounds away."""
    center = ops.stop_gradient(first + distance)
    return center, (first - center) + distance


def count(axis: int, x: Tensor, like: Tensor) -> Tensor:
    """The number of values per channel, as a scalar in the dtype of `like`."""
    sizes = [size for i, size in enumerate(ops.shape(x)) if i != axis]
    known = math.prod(size for size in sizes if isinstance(size, int))
    unknown = (ops.cast(size, dtype_of(like)) for size in sizes if not isinstance(size, int))
    return math.prod(unknown, start=as_tensor(float(known), dtype_of(like)))


def masked(axis: int, x: Tensor, mask: Tensor) -> Moments:
    """Masked values are selected away rather than multiplied by zero, since they may be NaN."""
    x = as_tensor(x, at_least_float32(dtype_of(x)))
    axes = [a for a in range(len(x.shape)) if a != axis]
    zero = ops.zeros((), x.dtype)

    def total(values: Tensor) -> Tensor:
        for a in axes:  # One axis at a time: short sums do not drift.
            values = ops.sum(values, a, keepdims=True)
        return values

    size = total(ops.broadcast_to(ops.cast(mask, x.dtype), [*ops.shape(x)[:-1], 1]))
    size = size if axis == len(axes) else size * ops.cast(ops.shape(x)[-1], x.dtype)
    kept, divisor = ops.where(mask, x, zero - math.inf), ops.maximum(size, zero + 1)
    largest = ops.max(kept, axes, keepdims=True, initial=-math.inf)
    first = ops.stop_gradient(ops.where(size > 0, largest, zero))
    center, offset = around(first, total(ops.where(mask, x - first, zero)) / divisor)
    deviation = ops.where(mask, x - center - offset, zero)
    variance = total(deviation * deviation) / divisor
    return Moments(*(ops.ravel(t) for t in (center, offset, variance, size + 0 * first)))


def merged_over_replicas(local: Moments) -> Moments:
    """The moments of all the replicas' values together, in one all-reduce.

    Sums of squares would cancel when the mean is large. Instead each replica fills its own row of
    a table of zeros, so that the sum gives everyone each replica's moments as they are.
    """
    row = ops.stack([*local[:3], ops.ones_like(local.center) * local.size])
    mine = ops.equal(ops.arange(backend.replicas(), dtype="int32"), backend.replica())
    table = backend.sum_over_replicas(ops.where(mine[:, None, None], row, ops.zeros_like(row)))
    centers, offsets, variances, counts = (table[:, i] for i in range(4))

    total = ops.sum(counts, 0)
    shares = counts / ops.maximum(total, ops.ones_like(total))
    fullest = ops.where(counts >= ops.max(counts, 0), centers, ops.min(centers, 0))
    first = ops.stop_gradient(ops.max(fullest, 0))
    means = ops.where(counts > 0, (centers - first) + offsets, ops.zeros_like(centers))
    distance = ops.sum(shares * means, 0)
    variance = ops.sum(shares * (variances + (means - distance) ** 2), 0)
    return Moments(*around(first, distance), variance, total)


def moving(momentum: float | None, tensors: Tensors, batch: Moments) -> Tensors:
    """The next moving mean and variance, if there are any. A batch of no values changes neither."""
    results = {}
    for name, new in (("mean", batch.center + batch.offset), ("variance", batch.variance)):
        if momentum is not None:
            old = tensors[f"moving_{name}"]
            blend = old * momentum + as_tensor(new * (1 - momentum), dtype_of(old))
            results[f"next_{name}"] = ops.where(batch.size > 0, blend, old)
    return results
