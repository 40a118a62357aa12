"""The op. Its inputs are the convolutions of the input, `x`, and of h, `recurrent`; and `c`."""

import dataclasses

from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.lstm_gates import formulas, kernel


@dataclasses.dataclass(frozen=True)
class LstmGates(Op):
    kernel, formulas, name, derived = kernel, formulas, "lstm_gates", False
    outputs, saves, overwritten = ("y", "next_c"), ("gates",), ("c",)
