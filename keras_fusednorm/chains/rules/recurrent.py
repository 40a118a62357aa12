"""The kernels take the place of a recurrent layer's loop. The layer keeps its states as ever."""

import keras
from keras import layers, ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.chains import binding, report
from keras_fusednorm.chains.known import Known, is_number, one_of
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule
from keras_fusednorm.layers import calls
from keras_fusednorm.ops.recurrent import recurrent
from keras_fusednorm.ops.recurrent.op import Recurrence

_OPS = {layers.LSTMCell: "lstm", layers.GRUCell: "gru"}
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


class Recurrent(Rule):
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
    is_derived = False

    def covers(self, layer: keras.Layer) -> bool:
        return not hasattr(layer.cell, "kernel_size")  # A convolutional LSTM is an RNN too.

    def op_of(self, layer: keras.Layer) -> str:
        return next((op for kind, op in _OPS.items() if isinstance(layer.cell, kind)), "rnn")

    def why_stock(self, layer: keras.Layer) -> str | None:
        if why := super().why_stock(layer):
            return why
        if why := _CELL.why_not(layer.cell) or calls.why_no_recurrent_kernel(layer.cell):
            return why
        is_looked_at = internals.is_more_than_its_call(layer.cell)
        return "its cell's own outputs are looked at" if is_looked_at else None

    def apply(self, call: Call) -> Result:
        layer, cell, x = call.operation, call.operation.cell, call.x.tensor()
        states = binding.finished(keras.tree.flatten(call.options["initial_state"]))
        mask = binding.finished(keras.tree.flatten(call.options.get("mask"))[0])
        engine = call.engine(self.op_of(layer), derived=False)
        if engine is None or len(x.shape) != 3:
            return Declined()
        if mask is not None and layer.unroll and layer.go_backwards and layer.zero_output_for_mask:
            return Declined("unrolled and read backwards, Keras zeroes other steps than the masked")
        if x.shape[0] == 1 and any(state.shape[0] not in (1, None) for state in states):
            return Declined("its input broadcasts against its states")
        if call.training and cell.dropout:
            x = x * ops.expand_dims(cell.get_dropout_mask(x[:, 0, :]), 1)
        op = Recurrence(
            calls.recurrent_mode(cell),
            cell.units,
            bool(layer.go_backwards),
            bool(layer.return_sequences),
        )
        report.ran([Part(layer, op.name.upper(), leads=True)], engine.name)
        last, y, states = recurrent(
            engine, op, x, [cell.kernel, cell.recurrent_kernel, cell.bias], states,
            mask, zero_output_for_mask=layer.zero_output_for_mask,
            unrolled=layer.unroll,
        )  # fmt: skip
        return last, last if y is None else ops.flip(y, 1) if layer.go_backwards else y, states
