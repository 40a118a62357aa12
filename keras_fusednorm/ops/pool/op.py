"""The op: pooling, with a batch norm and an activation before it."""

import dataclasses
import math

from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Use
from keras_fusednorm.ops import processor
from keras_fusednorm.ops.pool import formulas, kernel
from keras_fusednorm.ops.pool.settings import PoolSettings
from keras_fusednorm.ops.windows.settings import Windowed

_LEAST_VALUES = 2_000  # In one image. Below this, the cost of a call decides.
LARGEST_SIDE = 2**11  # As csrc/kernels/pool.inc takes.


@dataclasses.dataclass(frozen=True)
class Pool(PoolSettings):
    kernel, formulas, name = kernel, formulas, "pooling"
    competes = True

    @property
    def reads(self) -> Names:
        return ("batch_norm", "activation") if self.same else Windowed.reads

    def why_slower(self, use: Use) -> str | None:
        shape = use.shape
        if why := processor.why_slower(use):
            return why
        if None not in shape[1:] and math.prod(shape[1:]) < _LEAST_VALUES:
            return "the framework is as fast on one this small"
        if shape[-1] < 8:
            return "the framework is faster on so few channels"
        # Backward finds a maximum again for each tile of the input that its window overlaps.
        if max(self.size) > 5:
            return "the framework is faster on a window this large"
        return None
