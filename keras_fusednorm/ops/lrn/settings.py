"""The op's constants, which its formulas and its kernel both read."""

import dataclasses

from keras_fusednorm.engines.base import Op


@dataclasses.dataclass(frozen=True)
class LrnSettings(Op):
    """The constants of `x / (k + alpha * window_sum(x^2))^beta`."""

    axis: int
    size: int
    k: float
    alpha: float
    beta: float
