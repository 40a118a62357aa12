"""How a model may differ from the one that was saved, though every weight is in its place."""

import math
from collections.abc import Iterator
from typing import Any

import keras
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.weights import pytorch
from keras_fusednorm.weights.contents import OLD_HARD_SIGMOID, grouped, listed
from keras_fusednorm.weights.pairing import Pair

_ELEMENTWISE = (layers.Dropout, layers.Activation, layers.ReLU, layers.Identity)


def of(model: keras.Layer, pairs: list[Pair]) -> list[str]:
    found = [(pair.target.label, caveat) for pair in pairs for caveat in _of_layer(pair)]
    if any(pair.saved.dialect == "pytorch" or pair.saved.flipped for pair in pairs):
        found += _paddings(model, set())
    return [
        f"{listed(dict.fromkeys(label for label, _ in group))}: {caveat}"
        for caveat, group in grouped(found, lambda item: item[1]).items()
    ]


def _of_layer(pair: Pair) -> Iterator[str]:
    layer, settings = pair.target.layer, pair.saved.settings
    for name in ("activation", "recurrent_activation"):
        if isinstance(theirs := settings.get(name), str) and (ours := _activation(layer, name)):
            # Whatever enters the old hard_sigmoid was scaled, but for an LSTM's carry.
            scaled = (theirs, ours) == (OLD_HARD_SIGMOID, "hard_sigmoid") and not (
                name == "activation" and isinstance(layer, layers.LSTMCell)
            )
            if not scaled and ours != {"swish": "silu", "hard_swish": "hard_silu"}.get(
                theirs, theirs
            ):
                yield f"the file's {name} is {theirs}, and the model's is {ours}."
    epsilon = getattr(layer, "epsilon", None)
    recorded = settings.get("epsilon")
    if (
        epsilon
        and isinstance(recorded, float)
        and not math.isclose(epsilon, recorded, rel_tol=1e-2)
    ):
        yield f"the file's epsilon is {recorded:g}, and the model's is {epsilon:g}."
    if pair.saved.dialect != "pytorch":
        return
    if epsilon == 1e-3:
        yield "epsilon is Keras's default, 1e-3. PyTorch's is 1e-5, and its file does not say."
    if "moving_mean" in pair.target.weights and getattr(layer, "momentum", None) == 0.99:
        yield "momentum is Keras's default, 0.99. PyTorch's default of 0.1 is momentum=0.9 here."
    if isinstance(layer, layers.Dense) and _follows_flatten(layer):
        yield (
            "its input is flattened with channels last, and PyTorch flattens with channels first. "
            "Move the channels to the front with `Permute` before `Flatten`."
        )


def _activation(layer: keras.Layer, name: str) -> str | None:
    """Its name, unless it is the user's own function, which may be anything."""
    function = getattr(layer, name, None)
    if isinstance(function, str):
        function = getattr(keras.activations, function, None)
    is_stock = getattr(function, "__module__", "").startswith("keras.")
    return getattr(function, "__name__", None) if is_stock else None


def _follows_flatten(dense: keras.Layer) -> bool:
    before = _source(dense)
    while isinstance(before, _ELEMENTWISE):
        before = _source(before)
    if not isinstance(before, layers.Flatten) or isinstance(_source(before), layers.Permute):
        return False
    return sum(size != 1 for size in internals.first_input(before).shape[1:]) > 1


def _source(layer: keras.Layer) -> Any:
    return internals.maker_of(internals.first_input(layer))


def _paddings(layer: keras.Layer, seen: set[int]) -> Iterator[tuple[str, str]]:
    seen.add(id(layer))
    window = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
    is_same = window and getattr(layer, "padding", None) == "same"
    if is_same and any(size > 1 and step > 1 for size, step in zip(window or (), layer.strides)):
        cure = "Crop the output" if isinstance(layer, pytorch.TRANSPOSED) else "Pad the input"
        why = 'with a stride, padding="same" is uneven. PyTorch and Theano pad both sides alike.'
        yield layer.name, f'{why} {cure} with a layer of its own, and use padding="valid".'
    for child in internals.sublayers(layer):
        if id(child) not in seen:
            yield from _paddings(child, seen)
