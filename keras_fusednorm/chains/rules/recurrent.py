"""The kernels take the place of a recurrent layer's loop. The layer keeps its states as ever."""

from typing import Any

import keras
from keras import layers, ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor
from keras_fusednorm.chains import binding
from keras_fusednorm.chains.known import Known, is_number, one_of
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain
from keras_fusednorm.layers import calls
from keras_fusednorm.ops.recurrent import recurrent
from keras_fusednorm.ops.recurrent.op import Recurrence

# `why_no_recurrent_kernel` tells which of their values a kernel computes.
_CELL_OPTIONS = (
    "units", "activation", "recurrent_activation", "unit_forget_bias", "dropout",
    "recurrent_dropout", "reset_after", "implementation",
)  # fmt: skip
_CELL = Known(
    (layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell),
    methods=("call", "_compute_carry_and_output", "_compute_carry_and_output_fused"),
    settings={"dropout": is_number, "recurrent_dropout": is_number},
    options=_CELL_OPTIONS,
    weights={"use_bias": "bias"},
)


class RecurrentRule(Rule):
    known = Known(
        (layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN),
        methods=("inner_loop",),
        settings={"use_cudnn": one_of("auto", False)},
        options=(
            "cell", "return_sequences", "return_state", "go_backwards", "stateful", "unroll",
            "zero_output_for_mask", "use_bias", *_CELL_OPTIONS,
        ),
    )  # fmt: skip
    method = "inner_loop"

    def covers(self, layer: keras.Layer) -> bool:
        return not hasattr(layer.cell, "kernel_size")  # A convolutional LSTM is an RNN too.

    def why_stock(self, layer: keras.Layer) -> str | None:
        if why := super().why_stock(layer):
            return why
        if why := _CELL.why_not(layer.cell) or calls.why_no_recurrent_kernel(layer.cell):
            return why
        is_looked_at = internals.is_more_than_its_call(layer.cell)
        return "its cell's own outputs are looked at" if is_looked_at else None

    def apply(self, call: Call) -> Chain:
        layer, cell, shape = call.operation, call.operation.cell, call.x.shape
        states = keras.tree.flatten(call.options["initial_state"])
        mask = keras.tree.flatten(call.options.get("mask"))[0]
        is_backward, gives_all = bool(layer.go_backwards), bool(layer.return_sequences)
        op = Recurrence(calls.recurrent_mode(cell), cell.units, is_backward, gives_all)
        engine = call.engine(op)
        require(len(shape) == 3, "its input is no batch of sequences")
        zeroes_others = (
            mask is not None and layer.unroll and is_backward and layer.zero_output_for_mask
        )
        require(
            not zeroes_others,
            "unrolled and read backwards, Keras zeroes other steps than the masked",
        )
        fits = shape[0] != 1 or all(state.shape[:1] in ((1,), (None,), ()) for state in states)
        require(fits, "its input broadcasts against its states")
        drops = bool(call.training and cell.dropout)

        def compute(x: Tensor, states: list[Tensor], mask: Tensor | None) -> Any:
            if drops:
                x = x * ops.expand_dims(cell.get_dropout_mask(x[:, 0, :]), 1)
            last, y, states = recurrent(
                engine, op, x, [cell.kernel, cell.recurrent_kernel, cell.bias], states, mask,
                zero_output_for_mask=layer.zero_output_for_mask, unrolled=layer.unroll,
            )  # fmt: skip
            return last, last if y is None else ops.flip(y, 1) if is_backward else y, states

        return call.by_function(
            *binding.deferred(compute, (call.x, states, mask), {}), engine, op.word
        )
