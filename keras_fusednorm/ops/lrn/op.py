"""The op. Its one input is `x`."""

import dataclasses

from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.lrn import formulas, kernel


@dataclasses.dataclass(frozen=True)
class Lrn(Op):
    """The constants of `x / (k + alpha * window_sum(x^2))^beta`."""

    axis: int
    size: int
    k: float
    alpha: float
    beta: float

    kernel, formulas, name = kernel, formulas, "lrn"
