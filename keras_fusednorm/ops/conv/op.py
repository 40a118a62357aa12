"""The ops: a convolution or a dense layer, with a batch norm and an activation on either side."""

import dataclasses
import math

from keras_fusednorm.backend import backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Use
from keras_fusednorm.ops import processor
from keras_fusednorm.ops.conv import formulas, kernel
from keras_fusednorm.ops.conv.settings import ConvSettings
from keras_fusednorm.ops.windows.settings import Shape, Windowed

_LEAST_WORK = 50_000  # Multiply-adds for one image. Below this, the cost of a call decides.
# The same for a dense layer. TensorFlow's own product is the easiest to beat.
_LEAST_DENSE_WORK = {"tensorflow": 700_000, "jax": 4_000_000, "torch": 16_000_000}
_NARROWEST_GROUP = 8  # Fewer channels leave most of a vector empty.
_WINOGRADS_SIZES = ((3, 3), (5, 5), (1, 3), (1, 5))  # As in csrc/kernels/conv/winograd.inc.


@dataclasses.dataclass(frozen=True)
class Conv(ConvSettings):
    kernel, formulas, name, competes = kernel, formulas, "convolution", True
    writes = ("batch_norm", "residual", "activation")

    @property
    def reads(self) -> Names:
        return ("batch_norm", "activation") if self.transposed else Windowed.reads

    def why_slower(self, use: Use) -> str | None:
        shape, kernel = use.shape, use.kernel
        is_dense = all(each.stride == each.dilation == 1 for each in (self.rows, self.columns))
        saves_work = self.winograd and is_dense and tuple(kernel[-4:-2]) in _WINOGRADS_SIZES
        if why := processor.why_slower(use, is_plain_product=not saves_work):
            return why
        if self.groups > 1 and min(kernel[-2], kernel[-1] // self.groups) < _NARROWEST_GROUP:
            return "the framework is faster on groups this narrow"
        sizes = (shape if self.transposed else self.output_shape(shape, kernel))[1:-1]
        if None not in sizes and math.prod([*sizes, *kernel]) < _LEAST_WORK:
            return "the framework is as fast on one this small"
        return None


@dataclasses.dataclass(frozen=True)
class Dense(ConvSettings):
    """Its kernel has two axes, and `x` any number."""

    kernel, formulas, name, competes = kernel, formulas, "dense", True
    reads, writes = ("batch_norm", "activation"), Conv.writes

    def output_shape(self, shape: Shape, kernel: Shape) -> Shape:
        return *shape[:-1], kernel[0 if self.transposed else 1]

    def why_slower(self, use: Use) -> str | None:
        """As for a convolution, the size of the batch has no say."""
        if why := processor.why_slower(use, is_plain_product=True):
            return why
        if len(use.shape) == 2 and backend.name != "tensorflow":
            return "the framework is faster with one row for each sample"
        sizes = [*use.shape[1:-1], *use.kernel]
        if None not in sizes and math.prod(sizes) < _LEAST_DENSE_WORK[backend.name]:
            return "the framework is as fast on one this small"
        return None
