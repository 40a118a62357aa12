"""The op's constants, which its formulas and its kernel both read."""

import dataclasses

from keras_fusednorm.engines.base import Op


@dataclasses.dataclass(frozen=True)
class RowSettings(Op):
    kind: str  # layer, rms, or scaled: x over its deviation, but not centered.
    first_axis: int  # A row is this axis and all after it.
    epsilon: float
    has_pre_add: bool = False
    return_sum: bool = False
    rate: float = 0.0  # Of the dropout on `pre_add`, whose choice is in `kept`.
