"""The cells in Keras's own ops, which the framework differentiates.

With a = x @ kernel + bias and b = h @ recurrent_kernel, each cut into its gates:

    LSTM  i, f, g, o = a + b;  c = sig(f) * c + sig(i) * tanh(g);  h = sig(o) * tanh(c)
    GRU   z = sig(a_z + b_z);  n = tanh(a_n + sig(a_r + b_r) * b_n);  h = z * h + (1 - z) * n
    RNN   h = tanh(a + b), or relu(a + b)

A GRU has a second bias, which is part of b.
"""

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.arguments import as_tensor, dtype_of
from keras_fusednorm.ops.recurrent.settings import RecurrenceSettings


def forward(op: RecurrenceSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    given = dtype_of(tensors["x"])
    t = {n: v if n == "mask" else as_tensor(v, style.dtype(given)) for n, v in tensors.items()}
    kernel, recurrent_kernel = (
        ops.transpose(t[name]) if op.cudnn_layout else t[name]
        for name in ("kernel", "recurrent_kernel")
    )
    bias = t.get("bias")
    bias_a, bias_b = (
        (0.0, 0.0) if bias is None else (bias[0], bias[1]) if op.mode == "gru" else (bias, 0.0)
    )

    def cell(a: Tensor, h: Tensor, c: Tensor = None) -> list[Tensor]:
        b = h @ recurrent_kernel
        if op.mode == "lstm":
            return lstm_cell(a + b, c)
        if op.mode == "gru":
            (*a_gates, a_n), (*b_gates, b_n) = ops.split(a, 3, 1), ops.split(b + bias_b, 3, 1)
            gates = [ops.sigmoid(first + second) for first, second in zip(a_gates, b_gates)]
            z, r = gates[::-1] if op.cudnn_layout else gates
            return [z * h + (1 - z) * ops.tanh(a_n + r * b_n)]
        return [ops.relu(a + b) if op.mode == "rnn_relu" else ops.tanh(a + b)]

    def step(states: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        updated = cell(slices[0], *states)
        if len(slices) == 1:
            return updated
        return [ops.where(slices[1], new, old) for new, old in zip(updated, states)]

    xs = [t["x"] @ kernel + bias_a] + ([t["mask"][:, :, None]] if "mask" in t else [])
    xs = [ops.transpose(ops.flip(x, 1) if op.reverse else x, (1, 0, 2)) for x in xs]
    y, states = backend.scan(step, first_states(op, t, t["x"]), xs)
    y = ops.transpose(y, (1, 0, 2))
    results = {"y": ops.flip(y, 1) if op.reverse else y, **dict(zip(op.states, states))}
    return {name: as_tensor(result, given) for name, result in results.items()}


def lstm_cell(gates: Tensor, c: Tensor) -> list[Tensor]:
    i, f, g, o = ops.split(gates, 4, -1)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return [ops.sigmoid(o) * ops.tanh(c), c]


def first_states(op: RecurrenceSettings, tensors: Tensors, x: Tensor) -> list[Tensor]:
    return [
        tensors[f"{name}0"]
        if "h0" in tensors
        else ops.zeros((ops.shape(x)[0], op.units), dtype_of(x))
        for name in op.states
    ]
