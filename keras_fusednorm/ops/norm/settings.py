"""The op's constants, which its formulas and its kernel both read."""

import dataclasses

from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.activations import LINEAR, Activation


@dataclasses.dataclass(frozen=True)
class NormSettings(Op):
    axis: int  # Never negative.
    groups: int  # 0 for batch norm.
    epsilon: float
    activation: Activation = LINEAR
    measured: bool = True  # Whether the statistics are those of x.
    momentum: float | None = None
    has_residual: bool = False
