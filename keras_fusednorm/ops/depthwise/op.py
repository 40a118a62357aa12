"""The op: a depthwise convolution, with a batch norm and an activation on either side of it.

Its inputs are `x` of shape (images, rows, columns, channels), `kernel`, and perhaps `bias`. The
norm before it has its inputs and results under the prefix `in_`, and the one after under `out_`.
"""

import dataclasses

from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.depthwise import formulas, kernel
from keras_fusednorm.ops.depthwise.settings import MOMENTS, DepthwiseSettings
from keras_fusednorm.ops.norm.op import Norm


@dataclasses.dataclass(frozen=True)
class Depthwise(DepthwiseSettings):
    kernel, formulas, name, derived = kernel, formulas, "depthwise_conv", False
    overwritten = tuple(p + n for p in ("in_", "out_") for n in Norm.overwritten)

    @property
    def constants(self) -> Names:
        stages = (self.before, self.after)
        return tuple(s.prefix + name for s in stages if s.norm for name in s.norm.constants)

    @property
    def reports(self) -> Names:
        moving = [s for s in (self.before, self.after) if s.norm and s.norm.momentum is not None]
        names = tuple(s.prefix + name for s in moving for name in ("next_mean", "next_variance"))
        return names + MOMENTS * self.measures

    @property
    def splits(self) -> bool:
        return not (self.before.measured or self.after.measured or self.measures)

    def batch_axis(self, name: str) -> int | None:
        return 0 if name in ("x", "y", "dx", "dy", "convolved") else None

    @property
    def saves(self) -> Names:
        statistics = tuple(f"{s.prefix}statistics" for s in (self.before, self.after) if s.norm)
        return (*statistics, "convolved") if self.after.exists else statistics
