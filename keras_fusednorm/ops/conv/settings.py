"""The op's constants, which its formulas and its kernel both read."""

import dataclasses

from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.windows.settings import Shape, Windowed


@dataclasses.dataclass(frozen=True)
class ConvSettings(Windowed):
    groups: int = 1
    transposed: bool = False  # Then it takes no explicit padding.
    winograd: bool = True
    is_trainable: bool = True  # It changes no result, only the order of the backward passes.

    def output_shape(self, shape: Shape, kernel: Shape) -> Shape:
        if not self.transposed:
            return shape[0], *self.output_sizes(shape, kernel), kernel[-1]
        sizes = []
        for size, taps, window in zip(shape[1:-1], kernel, self.windows.values()):
            span = (taps - 1) * window.dilation + 1
            overhang = 0 if self.same else max(span - window.stride, 0)
            sizes.append(None if size is None else size * window.stride + overhang)
        return shape[0], *sizes, kernel[-2]

    @property
    def saves(self) -> Names:
        # A rectifier's gate shows in its output, which the next layer keeps anyway.
        kind, parameter = self.after.activation
        reads_y = self.after.norm is None and kind in ("relu", "leaky_relu") and parameter > 0
        return tuple("y" if reads_y and name == "convolved" else name for name in super().saves)
