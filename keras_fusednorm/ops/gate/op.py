"""The ops. Both take `x`, and `Excite` takes a `scale` of shape (samples, channels)."""

import dataclasses

from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.gate import formulas, kernel


@dataclasses.dataclass(frozen=True)
class Squeeze(Op):
    kernel, formulas, name, derived = kernel, formulas, "gate", False
    outputs = ("y", "sums")


@dataclasses.dataclass(frozen=True)
class Excite(Op):
    kernel, formulas, name, derived = kernel, formulas, "gate", False
