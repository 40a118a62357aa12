"""Name-based checkpoints, as `tf.train.Saver` writes them."""

import collections
import dataclasses
import math
import re

from keras_fusednorm.weights.contents import (
    Contents,
    SavedLayer,
    Stored,
    grouped,
    leaf,
    natural_order,
    parent,
    split,
    without_numbers,
)
from keras_fusednorm.weights.readers import cells

_CELL = re.compile(
    r"(?P<path>(?P<place>(?:.*/)?)(?P<cell>[^/]*(?:lstm|gru|rnn)_cell[^/]*))"
    r"/(?P<role>(?:gates/|candidate/(?:\w+_projection/)?)?(?:kernel|bias|weights|biases))"
)
# What the RNN helpers put between the user's scope and the cell.
_WRAPPER = re.compile(r"(stack_bidirectional_rnn|multi_rnn_cell|cell_\d+|fw|bw)")
_LOOP = re.compile(r"(bidirectional_)?rnn")
_COUNTERS = re.compile(r"((.*/)?(global_step|beta[12]_power|learning_rate)|total|count)(_\d+)?")
_KERAS_OPTIMIZER = re.compile(
    r"(training(_\d+)?/)?(Adam|Adamax|Nadam|SGD|RMSprop|Adagrad|Adadelta|Ftrl)(_\d+)?/"
)
_ROLES = {"weights": "kernel", "biases": "bias", "depthwise_weights": "depthwise_kernel"}
_TF0 = {
    "RNN": "rnn",
    "BiRNN": "bidirectional_rnn",
    "BiRNN_FW": "bidirectional_rnn/fw",
    "BiRNN_BW": "bidirectional_rnn/bw",
    "FW": "fw",
    "BW": "bw",
    "MultiRNNCell": "multi_rnn_cell",
    r"Cell(\d+)": r"cell_\1",
    "BasicLSTMCell": "basic_lstm_cell",
    "LSTMCell": "lstm_cell",
    "GRUCell": "gru_cell",
    "BasicRNNCell": "basic_rnn_cell",
    "Gates": "gates",
    "Candidate": "candidate",
    "Linear/Matrix|W_0": "kernel",
    "Linear/Bias|B": "bias",
    "W_P_0": "projection/kernel",
}
_SLOTS = re.compile(
    r"(Adam|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|ExponentialMovingAverage)(_\d+)?"
)


def read(tensors: dict[str, Stored], forget_bias: float | None) -> Contents:
    slots = {key for key in tensors if parent(key) in tensors or _SLOTS.fullmatch(leaf(key))}
    slots |= set(filter(_KERAS_OPTIMIZER.match, tensors))
    keras_cells = {parent(key) for key in tensors if leaf(key) == "recurrent_kernel"}
    groups: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
    matches = {}
    for key, tensor in tensors.items():
        if key in slots or _COUNTERS.fullmatch(key):
            continue
        if parent(key) not in keras_cells and (match := _CELL.fullmatch(_modern(key))):
            path, role = match["path"], match["role"]
            matches[path] = match
        else:
            path, role = parent(_modern(key)), leaf(_modern(key))
        groups[path][re.sub(r"\w+$", lambda m: _ROLES.get(m[0], m[0]), role)] = tensor

    # A cell with a projection or a layer norm keeps those in scopes of their own.
    extended = {parent(path): leaf(path) for path in groups}
    layers = []
    for path in sorted(groups, key=_model_order):
        weights = groups[path]
        if buffer := weights.pop("opaque_kernel", None):
            layers.append(SavedLayer(path, path, {"opaque_kernel": buffer}, split(path), path))
        match = matches.get(path)
        if match and path in extended:
            problem = f"it has {extended[path]!r} too, which no Keras layer computes"
            layers.append(
                dataclasses.replace(_cell(path, match["place"], weights, ""), problem=problem)
            )
        elif match and (converted := cells.from_tf1(weights, match["cell"], forget_bias)):
            layers.append(_cell(path, match["place"], *converted))
        elif path in keras_cells:
            layer = cells.by_name_scope(path, weights)
            layers.append(dataclasses.replace(layer, series=without_numbers(path), order="numbers"))
        elif weights:
            series = without_numbers(path)
            layers.append(
                SavedLayer(path, parent(path), weights, split(path), series, order="numbers")
            )

    stacks = grouped((layer for layer in layers if layer.cell()), lambda layer: layer.scope)
    layers = [layer for layer in layers if not _repeats_cells(layer, stacks)]
    only_buffers = bool(layers) and all(layer.opaque for layer in layers)
    kind = "tf1-opaque" if only_buffers else "tf1-name"
    for layer in layers:
        layer.is_old = True
    contents = Contents(kind, layers, list(tensors), has_old_optimizer=bool(slots))
    if any("_cell" not in leaf(path) for path in keras_cells):
        # Keras's cells got name scopes of their own only in TensorFlow 2.2.
        contents.keras_version, contents.is_tf_keras = (2, 2, 4), True
    return contents


def _modern(key: str) -> str:
    """A cell's key from TensorFlow 0, as TensorFlow 1 would spell it."""
    if not re.search(r"(LSTM|GRU|RNN)Cell/", key):
        return key
    for old, new in _TF0.items():
        key = re.sub(rf"(?<![^/])(?:{old})(?![^/])", new, key)
    return key


def _model_order(path: str) -> list[list[object]]:
    return natural_order(re.sub(r"(^|/)(fw/|forward_)", r"\1a\2", path))  # Forward comes first.


def _cell(path: str, place: str, weights: dict[str, Stored], conversion: str) -> SavedLayer:
    parts = place.split("/")[:-1]
    backward = False
    while parts and (_WRAPPER.fullmatch(parts[-1]) or (parts[-2:-1] and _is_inner_loop(parts))):
        backward |= parts.pop() == "bw"
    if parts and _LOOP.fullmatch(parts[-1]):
        parts.pop()
    scope = "/".join(parts)
    series = without_numbers(path)
    layer = SavedLayer(
        path, scope, weights, split(scope), series, True, backward, conversion, order="numbers"
    )
    return cells.of_tf1(layer)


def _is_inner_loop(parts: list[str]) -> bool:
    return parts[-1] == "bidirectional_rnn" and bool(_WRAPPER.fullmatch(parts[-2]))


def _repeats_cells(layer: SavedLayer, stacks: dict[str, list[SavedLayer]]) -> bool:
    """A default `Saver` stores a cuDNN layer twice: as its buffer, and as canonical cells."""
    if not layer.opaque:
        return False
    size = math.prod(layer.weights["opaque_kernel"].shape)
    for scope in (layer.scope, parent(layer.scope)):  # The latter if `build()` was called by hand.
        stack = [cell.weights for cell in stacks.get(scope, ())]
        shapes = [(cell["kernel"].shape, cell["recurrent_kernel"].shape) for cell in stack]
        if size == sum((inputs + units + 2) * width for (inputs, width), (units, _) in shapes):
            return True
    return False
