"""Goes through the layers of a model."""

from collections.abc import Iterator
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals


def walk(layer: keras.Layer, path: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """Each layer in a model, once, with its path of names. The model itself comes first."""
    seen, pending = set(), [(path, layer)]
    while pending:
        path, layer = pending.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            children = [(f"{path}/{c.name}".lstrip("/"), c) for c in internals.sublayers(layer)]
            pending += reversed(children)


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Layer):
        path = isinstance(model, str) or hasattr(model, "__fspath__")
        hint = " Open a file with `keras.saving.load_model` first." if path else ""
        raise TypeError(f"`model` must be a Keras model or layer. Received: {model!r}.{hint}")
