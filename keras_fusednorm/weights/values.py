"""Takes the values of paired layers out of a file, and puts them into a model."""

import contextlib
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import targets
from keras_fusednorm.weights.contents import Stored
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.targets import Weight


def read(pairs: list[Pair]) -> dict[Weight, np.ndarray]:
    return {w: _read(stored, w) for pair in pairs for w, stored in pair.sources.items()}


def assign(model: keras.Layer, values: Mapping[Weight, np.ndarray]) -> None:
    targets.assign(values)
    _finalize(model)


@contextlib.contextmanager
def on_trial(model: keras.Layer, values: Mapping[Weight, np.ndarray]) -> Iterator[None]:
    """Inside it the model has these values. Its variables never change, whatever it computes."""
    try:
        with keras.StatelessScope():
            assign(model, values)
            yield
    finally:
        _finalize(model)


def _read(stored: Stored, weight: Weight) -> np.ndarray:
    value = np.asarray(stored.read())
    if (value.dtype.name in ("int8", "uint8")) != (weight.dtype in ("int8", "uint8")):
        raise CheckpointError(
            f"{stored.keys[0]!r} is {value.dtype}, and {weight.label} is {weight.dtype}. Quantize "
            "the model before loading only if it was saved quantized."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        cast = value.astype(weight.dtype)
    if value.dtype.kind == "f" and np.isfinite(cast).sum() < np.isfinite(value).sum():
        raise CheckpointError(
            f"{stored.keys[0]!r} has values too large for {weight.label}, which is "
            f"{weight.dtype}. Build the model with wider variables."
        )
    return cast


def _finalize(layer: keras.Layer) -> None:
    """Lets a layer renew what it derives from its weights, as `Normalization` must."""
    if internals.own_weights(layer) and hasattr(layer, "finalize_state"):
        layer.finalize_state()
    for sublayer in internals.sublayers(layer):
        _finalize(sublayer)
