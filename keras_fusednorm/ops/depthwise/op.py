"""The op: a depthwise convolution, with a batch norm and an activation on either side of it."""

import dataclasses

from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.depthwise import formulas, kernel
from keras_fusednorm.ops.windows.settings import Shape, Windowed


@dataclasses.dataclass(frozen=True)
class Depthwise(Windowed):
    kernel, formulas, name = kernel, formulas, "depthwise_conv"
    word, writes = "depthwise", ("batch_norm", "activation")

    is_multiplied: bool = False  # Whether each channel has several filters.

    @property
    def reads(self) -> Names:
        return ("padding",) if self.is_multiplied else Windowed.reads

    def output_shape(self, shape: Shape, kernel: Shape) -> Shape:
        return shape[0], *self.output_sizes(shape, kernel), kernel[2] * kernel[3]
