"""Dropout whose values are chosen, and which a kernel may apply as it reads."""

from typing import NamedTuple

from keras import ops

from keras_fusednorm.backend import Tensor
from keras_fusednorm.ops.arguments import as_tensor, dtype_of


class Dropout(NamedTuple):
    kept: Tensor  # Booleans, from `backend.kept`.
    rate: float

    def apply(self, x: Tensor) -> Tensor:
        return ops.where(self.kept, x * (1 / (1 - self.rate)), as_tensor(0, dtype_of(x)))
