"""The op. Its one input is `x`."""

import dataclasses

from keras_fusednorm.ops.lrn import formulas, kernel
from keras_fusednorm.ops.lrn.settings import LrnSettings


@dataclasses.dataclass(frozen=True)
class Lrn(LrnSettings):
    kernel, formulas, name = kernel, formulas, "lrn"

    @property
    def splits(self) -> bool:
        return self.axis > 0
