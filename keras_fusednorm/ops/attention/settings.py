"""The op's constants, which its formulas and its kernel both read."""

import dataclasses

from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Op


@dataclasses.dataclass(frozen=True)
class AttentionSettings(Op):
    scale: float
    is_causal: bool = False
    cap: float = 0.0  # Zero for none.
    rate: float = 0.0  # Of the dropout whose choice is in `kept`.
    averages: bool = True  # Whether a query that sees no key gives the values' mean, or zeros.
    unbatched: Names = ()  # Which of `mask` and `bias` all samples share.
