"""The op's constants, which its formulas and its kernel both read."""

import dataclasses

from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Op

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}  # In the order of the kernel's modes.


@dataclasses.dataclass(frozen=True)
class RecurrenceSettings(Op):
    mode: str
    units: int
    reverse: bool = False  # It reads from the end. `y` stays in x's order of time.
    sequences: bool = True  # Whether `y` is wanted beside the last states.
    cudnn_layout: bool = False  # The matrices are transposed, and a GRU's gates go r, z, n.

    @property
    def name(self) -> str:
        return self.mode.partition("_")[0]

    @property
    def word(self) -> str:
        return self.name.upper()

    @property
    def code(self) -> int:
        return list(GATES).index(self.mode)

    @property
    def gates(self) -> int:
        return GATES[self.mode]

    @property
    def states(self) -> Names:
        return ("h", "c") if self.mode == "lstm" else ("h",)

    @property
    def outputs(self) -> Names:
        return ("y", *self.states) if self.sequences else self.states

    @property
    def saves(self) -> Names:
        return ("gates", *(f"{state}_before" for state in self.states))
