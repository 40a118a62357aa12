"""The op: a depthwise convolution, with a batch norm and an activation on either side of it.

Its inputs are `x` of shape (images, rows, columns, channels), `kernel`, and perhaps `bias`. The
norm before it has its inputs and results under the prefix `in_`, and the one after under `out_`.
"""

import dataclasses
from typing import NamedTuple

from keras_fusednorm.backend import Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.activations import LINEAR, Activation
from keras_fusednorm.ops.depthwise import formulas, kernel
from keras_fusednorm.ops.norm.op import Norm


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
class Depthwise(Op):
    rows: Window
    columns: Window
    same: bool  # Whether Keras's `padding="same"` comes on top of the windows' own.
    before: Stage = Stage("in_")
    after: Stage = Stage("out_")

    kernel, formulas, name, derived = kernel, formulas, "depthwise_conv", False
    constants = tuple(p + n for p in ("in_", "out_") for n in Norm.constants)
    overwritten = tuple(p + n for p in ("in_", "out_") for n in Norm.overwritten)

    @property
    def reports(self) -> Names:
        moving = [s for s in (self.before, self.after) if s.norm and s.norm.momentum is not None]
        return tuple(s.prefix + name for s in moving for name in ("next_mean", "next_variance"))

    @property
    def saves(self) -> Names:
        statistics = tuple(f"{s.prefix}statistics" for s in (self.before, self.after) if s.norm)
        return (*statistics, "convolved") if self.after.exists else statistics
