"""The op's constants, which its formulas and its kernel both read."""

import dataclasses

from keras_fusednorm.ops.windows.settings import Shape, Windowed


@dataclasses.dataclass(frozen=True)
class PoolSettings(Windowed):
    """It has no stage after it, and takes explicit padding only if it is not `same`."""

    size: tuple[int, ...] = (1, 1)
    is_max: bool = True

    def output_shape(self, shape: Shape, kernel: Shape = ()) -> Shape:
        return shape[0], *self.output_sizes(shape, self.size), shape[-1]
