"""The ops: a convolution or a dense layer, with a batch norm and an activation on either side."""

import dataclasses
import math

from keras_fusednorm.backend import backend
from keras_fusednorm.ops.conv import formulas, kernel
from keras_fusednorm.ops.conv.settings import ConvSettings
from keras_fusednorm.ops.windows.settings import Shape

_LEAST_WORK = 50_000  # Multiply-adds for one image. Below this, the cost of a call decides.
# The same for a dense layer. TensorFlow's own product is the easiest to beat.
_LEAST_DENSE_WORK = {"tensorflow": 700_000, "jax": 4_000_000, "torch": 16_000_000}
_NARROWEST_GROUP = 8  # Fewer channels leave most of a vector empty.
_WINOGRADS_SIZES = ((3, 3), (5, 5), (1, 3), (1, 5))  # As in csrc/kernels/conv/winograd.inc.


@dataclasses.dataclass(frozen=True)
class Conv(ConvSettings):
    kernel, formulas, name = kernel, formulas, "convolution"

    def is_plain_product(self, kernel: Shape) -> bool:
        is_dense = all(each.stride == each.dilation == 1 for each in (self.rows, self.columns))
        return not (self.winograd and is_dense and tuple(kernel[:2]) in _WINOGRADS_SIZES)

    def why_slower(self, shape: Shape, kernel: Shape) -> str | None:
        if self.groups > 1 and min(kernel[2], kernel[3] // self.groups) < _NARROWEST_GROUP:
            return "the framework is faster on groups this narrow"
        sizes = (shape if self.transposed else self.output_shape(shape, kernel))[1:3]
        if None not in sizes and math.prod([*sizes, *kernel]) < _LEAST_WORK:
            return "the framework is as fast on one this small"
        return None


@dataclasses.dataclass(frozen=True)
class Dense(ConvSettings):
    """Its kernel has two axes, and `x` any number."""

    kernel, formulas, name = kernel, formulas, "dense"

    def output_shape(self, shape: Shape, kernel: Shape) -> Shape:
        return *shape[:-1], kernel[1]


def why_dense_is_slower(rows: Shape, kernel: Shape) -> str | None:
    """`rows` are the input's axes but the last. As for a convolution, the batch has no say."""
    if len(rows) == 1 and backend.name != "tensorflow":
        return "the framework is faster with one row for each sample"
    sizes = [*rows[1:], *kernel]
    is_known = all(isinstance(size, int) for size in sizes)  # An export may leave a length free.
    if is_known and math.prod(sizes) < _LEAST_DENSE_WORK[backend.name]:
        return "the framework is as fast on one this small"
    return None
