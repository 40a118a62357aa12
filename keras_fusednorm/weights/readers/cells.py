"""Recurrent cells of TensorFlow 1 and Keras 2, converted to Keras 3's weights.

docs/formats.md describes each source. A `from_` function returns None for weights that are not of
its kind.
"""

import dataclasses
import functools
import re

import numpy as np

from keras_fusednorm.weights.contents import Names, SavedLayer, Stored, derive

Weights = dict[str, Stored]
Converted = tuple[Weights, str] | None

# What each class adds to its forget gate at every step, and does not save.
FORGET_BIAS = {"cudnn_compatible_lstm_cell": 0.0, "basic_lstm_cell": 1.0, "lstm_cell": 1.0}

STANDARD_GATES = {"activation": "tanh", "recurrent_activation": "sigmoid"}  # cuDNN has no others.
ASSUMED = "assumed, since the file does not name the cell"

_CUDNN_GRU = tuple(
    f"{part}/{role}"
    for part in ("gates", "candidate/input_projection", "candidate/hidden_projection")
    for role in ("kernel", "bias")
)
_PLAIN_GRU = ("gates/kernel", "gates/bias", "candidate/kernel", "candidate/bias")


def from_tf1(weights: Weights, cell: str, forget_bias: float | None) -> Converted:
    """`cell` is the name of the cell's scope, such as "basic_lstm_cell"; empty if unknown."""
    if set(weights) in (set(_CUDNN_GRU), set(_PLAIN_GRU)):
        return _tf1_gru(weights)
    if set(weights) != {"kernel", "bias"}:
        return None
    if "rnn_cell" in cell:
        return _tf1_stacked_kernel(weights, (0,), 0.0, "a TF1 RNN cell: kernel split")
    if forget_bias is not None:
        why = "as given"
    elif known := next((name for name in FORGET_BIAS if name in cell), None):
        forget_bias, why = FORGET_BIAS[known], f"the default of {known}"
    else:
        forget_bias, why = 0.0, ASSUMED
    note = f"a TF1 LSTM cell: kernel split, gates reordered, forget_bias={forget_bias} ({why})"
    return _tf1_stacked_kernel(weights, (0, 2, 1, 3), forget_bias, note)


def from_keras2(weights: Weights) -> Converted:
    """`CuDNNLSTM` and `CuDNNGRU`, which the bias's shape tells from the ordinary layers."""
    if set(weights) != {"kernel", "recurrent_kernel", "bias"}:
        return None
    kernel, recurrent, bias = (weights[role] for role in ("kernel", "recurrent_kernel", "bias"))
    if len(kernel.shape) != 2 or len(recurrent.shape) != 2:
        return None
    units, width = recurrent.shape
    if bias.shape != (2 * width,) or width not in (3 * units, 4 * units) or not units:
        return None
    gates = width // units

    def untangle(matrix: np.ndarray) -> np.ndarray:
        return np.hstack([block.reshape(units, -1).T for block in np.hsplit(matrix, gates)])

    converted = {
        "kernel": derive(kernel.shape, untangle, kernel),
        "recurrent_kernel": derive(recurrent.shape, untangle, recurrent),
    }
    if gates == 4:
        converted["bias"] = derive((width,), lambda b: b[:width] + b[width:], bias)
        return converted, "CuDNNLSTM: matrices rearranged, the two biases added"
    converted["bias"] = derive((2, width), lambda b: b.reshape(2, width), bias)
    return converted, "CuDNNGRU: matrices rearranged"


def layer_names(scope: str, recurrent: bool) -> Names:
    """From a variable's name scope. A cell goes by the name of the recurrent layer around it."""
    inner = r"(/(forward|backward)_[^/]+)?(/[^/]*_cells?[^/]*)*$"
    return tuple(filter(None, (re.sub(inner, "", scope) if recurrent else scope).split("/")))


def by_name_scope(path: str, weights: Weights) -> SavedLayer:
    """A Keras layer of which only its variables' name scope is known."""
    recurrent = "recurrent_kernel" in weights
    names = layer_names(path, recurrent)
    backward = recurrent and "/backward_" in f"/{path}"
    return without_cudnn(
        SavedLayer(path, "/".join(names[:-1]), weights, names, "", recurrent, backward)
    )


def without_cudnn(layer: SavedLayer) -> SavedLayer:
    if not (converted := from_keras2(layer.weights)):
        return layer
    return dataclasses.replace(
        layer, weights=converted[0], conversion=converted[1], settings=dict(STANDARD_GATES)
    )


def of_tf1(layer: SavedLayer) -> SavedLayer:
    """Adds what holds for any cell that `from_tf1` has converted."""
    if (cell := layer.cell()) and cell.kind != "SimpleRNN":
        layer.settings["recurrent_activation"] = "sigmoid"
    if ASSUMED in layer.conversion:
        layer.guess = (
            "the file does not name its cell, so forget_bias=0 is assumed. Pass `forget_bias`."
        )
    return layer


def _reorder(order: tuple[int, ...], array: np.ndarray) -> np.ndarray:
    blocks = np.split(array, len(order), axis=-1)
    return np.concatenate([blocks[i] for i in order], axis=-1)


def _tf1_stacked_kernel(
    weights: Weights, order: tuple[int, ...], forget_bias: float, note: str
) -> Converted:
    """One kernel, with the input's rows on top of the state's."""
    kernel, bias = weights["kernel"], weights["bias"]
    if len(kernel.shape) != 2 or bias.shape != kernel.shape[1:] or bias.shape[0] % len(order):
        return None
    rows, width = kernel.shape
    units = width // len(order)
    inputs, reorder = rows - units, functools.partial(_reorder, order)
    if inputs < 1 or units < 1:
        return None

    def add_forget_bias(b: np.ndarray) -> np.ndarray:
        b = reorder(b)
        b[units : 2 * units] += forget_bias
        return b

    return {
        "kernel": derive((inputs, width), lambda k: reorder(k[:inputs]), kernel),
        "recurrent_kernel": derive((units, width), lambda k: reorder(k[inputs:]), kernel),
        "bias": derive((width,), add_forget_bias, bias),
    }, note


def _tf1_gru(weights: Weights) -> Converted:
    gates, gates_bias = weights["gates/kernel"], weights["gates/bias"]
    if len(gates.shape) != 2:
        return None
    units = gates.shape[1] // 2
    inputs, width, plain = gates.shape[0] - units, 3 * units, "candidate/kernel" in weights
    rows = [inputs + units] if plain else [inputs, units]
    expected = [(inputs + units, 2 * units), (2 * units,)]
    expected += [shape for count in rows for shape in ((count, units), (units,))]
    sources = [weights[role] for role in (_PLAIN_GRU if plain else _CUDNN_GRU)]
    if inputs < 1 or [source.shape for source in sources] != expected:
        return None
    kernels, biases = sources[2::2], sources[3::2]

    def join(r_and_z: np.ndarray, *candidate: np.ndarray) -> np.ndarray:
        return np.concatenate([_reorder((1, 0), r_and_z), np.concatenate(candidate)], axis=-1)

    def two_biases(r_and_z: np.ndarray, outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        return np.stack([join(r_and_z / 2, outer), join(r_and_z / 2, inner)])

    converted = {
        "kernel": derive((inputs, width), lambda *k: join(*k)[:inputs], gates, *kernels),
        "recurrent_kernel": derive((units, width), lambda *k: join(*k)[inputs:], gates, *kernels),
        "bias": derive((width,), join, gates_bias, *biases)
        if plain
        else derive((2, width), two_biases, gates_bias, *biases),
    }
    return converted, f"a TF1 GRU cell: kernels joined, gates reordered, reset_after={not plain}"
