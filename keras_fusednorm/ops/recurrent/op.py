"""The op: one direction of one recurrent layer.

Its inputs are `x` of shape (batch, time, features), `kernel`, `recurrent_kernel`, and any of
`bias`, `h0`, `c0` and `mask`. A masked step hands its states on unchanged, so `y` repeats h there.
"""

import dataclasses

from keras import ops

from keras_fusednorm.backend import Tensors, backend
from keras_fusednorm.ops.recurrent import formulas, kernel
from keras_fusednorm.ops.recurrent.settings import RecurrenceSettings


@dataclasses.dataclass(frozen=True)
class Recurrence(RecurrenceSettings):
    kernel, formulas, derived = kernel, formulas, False
    constants, overwritten = ("mask",), ("h0", "c0")
    shared = ("kernel", "recurrent_kernel", "bias")

    def by_vendor(self, tensors: Tensors) -> Tensors | None:
        x = tensors["x"]
        if "mask" in tensors or 0 in tuple(x.shape):
            return None
        weights = [tensors["kernel"], tensors["recurrent_kernel"]]
        if (bias := tensors.get("bias")) is not None:
            weights += [bias[0], bias[1]] if self.mode == "gru" else [bias, ops.zeros_like(bias)]
        if not self.cudnn_layout:
            weights = [ops.transpose(weight) for weight in weights]
            if self.mode == "gru":
                weights = [
                    ops.concatenate([r, z, n]) for z, r, n in (ops.split(w, 3) for w in weights)
                ]
        states = formulas.first_states(self, tensors, x)
        found = backend.vendor.recurrent(
            self.mode, ops.flip(x, 1) if self.reverse else x, states, weights
        )
        if found is None:
            return None
        return {
            "y": ops.flip(found[0], 1) if self.reverse else found[0],
            **dict(zip(self.states, found[1:])),
        }
