"""The op's constants, which its formulas and its kernel both read."""

import dataclasses
from typing import NamedTuple

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.activations import LINEAR, Activation
from keras_fusednorm.ops.norm.op import Norm

MOMENTS = ("mean", "offset", "variance")


class Window(NamedTuple):
    """One spatial axis. The padding is with zeros, after the stage before."""

    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0


@dataclasses.dataclass(frozen=True)
class Stage:
    """What happens on one side of the convolution."""

    prefix: str
    norm: Norm | None = None
    activation: Activation = LINEAR  # The norm's own, if there is one.

    @property
    def measured(self) -> bool:
        return self.norm is not None and self.norm.measured

    @property
    def exists(self) -> bool:
        return self.norm is not None or self.activation != LINEAR

    def own(self, tensors: Tensors) -> Tensors:
        start = len(self.prefix)
        return {name[start:]: t for name, t in tensors.items() if name.startswith(self.prefix)}

    def named(self, tensors: Tensors) -> Tensors:
        return {self.prefix + name: tensor for name, tensor in tensors.items()}

    def gradients(self, wanted: Names) -> Names:
        return tuple(
            f"d{n[1 + len(self.prefix) :]}" for n in wanted if n.startswith(f"d{self.prefix}")
        )


@dataclasses.dataclass(frozen=True)
class DepthwiseSettings(Op):
    rows: Window
    columns: Window
    same: bool  # Whether Keras's `padding="same"` comes on top of the windows' own.
    before: Stage = Stage("in_")
    after: Stage = Stage("out_")
    measures: bool = False  # Whether it also gives y's moments, for a batch norm that runs later.

    def output_shape(self, shape: Tensor, kernel: Tensor) -> tuple[int | None, ...]:
        sizes = []
        for size, taps, (stride, dilation, *padding) in zip(
            shape[1:3], kernel, (self.rows, self.columns)
        ):
            reach = 0 if self.same else (taps - 1) * dilation
            sizes.append(None if size is None else (size + sum(padding) - reach - 1) // stride + 1)
        return shape[0], *sizes, kernel[2] * kernel[3]
