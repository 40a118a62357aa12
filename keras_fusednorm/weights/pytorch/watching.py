"""Runs a Keras model on an example, and notes what each of its layers takes and gives."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.weights.targets import ATTENTION, Target

# These are watched as a whole. Their parts run in loops, or have no counterpart in PyTorch.
_WHOLE = (
    *ATTENTION, layers.RNN, layers.Bidirectional, layers.TimeDistributed,
    layers.SpectralNormalization,
)  # fmt: skip


class Value(NamedTuple):
    array: np.ndarray
    mask: np.ndarray | None = None  # Where it is false, the value means nothing.
    key: str = ""  # For an output of a model that gives a dict.


@dataclasses.dataclass(eq=False)
class Record:
    """One call of a layer."""

    layer: keras.Layer
    inputs: list[Value]
    outputs: list[Value]


class Watched(NamedTuple):
    records: list[Record]  # In the order in which they ended.
    outputs: list[Value]


def layer_of(target: Target) -> keras.Layer:
    """The layer whose records show this one's work."""
    return next((layer for layer in target.around if isinstance(layer, _WHOLE)), target.layer)


def run(model: keras.Layer, example: Any) -> Watched:
    records: list[Record] = []
    with contextlib.ExitStack() as undo:
        for layer in {id(layer): layer for layer in _watchable(model)}.values():
            undo.enter_context(_recording(layer, records))
        given = keras.tree.map_structure(keras.ops.convert_to_tensor, example)
        # A model takes its inputs as one argument, and a layer such as attention as several.
        is_spread = isinstance(given, list | tuple) and not isinstance(model, keras.Model)
        outputs = model(*given, training=False) if is_spread else model(given, training=False)
    if isinstance(outputs, dict):
        values = [v._replace(key=key) for key, item in outputs.items() for v in _values(item)]
        return Watched(records, values)
    return Watched(records, _values(outputs))


def unchanged(first: Watched, second: Watched) -> Watched:
    """What two runs of one model have in common."""

    def are_same(ours: list[Value], others: list[Value]) -> bool:
        return all(np.array_equal(a.array, b.array) for a, b in zip(ours, others))

    records = [
        ours
        for ours, other in zip(first.records, second.records)
        if are_same(ours.inputs + ours.outputs, other.inputs + other.outputs)
    ]
    outputs = [a for a, b in zip(first.outputs, second.outputs) if are_same([a], [b])]
    return Watched(records, outputs)


def _watchable(layer: keras.Layer) -> Iterator[keras.Layer]:
    inner = [] if isinstance(layer, _WHOLE) else internals.sublayers(layer)
    if not inner or internals.own_weights(layer):
        yield layer
    for each in inner:
        yield from _watchable(each)


@contextlib.contextmanager
def _recording(layer: keras.Layer, records: list[Record]) -> Iterator[None]:
    call, was_replaced = layer.call, "call" in vars(layer)

    @functools.wraps(call)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        inputs = _values(args)
        result = call(*args, **kwargs)
        # Keras attaches the masks later. As a rule, an output has that of the first input.
        mask = inputs[0].mask if inputs else None
        outputs = [
            value._replace(mask=mask) if _covers(mask, value.array) else value
            for value in _values(result)
        ]
        records.append(Record(layer, inputs, outputs))
        return result

    internals.set_untracked(layer, call=recorded)
    try:
        yield
    finally:
        del vars(layer)["call"]
        if was_replaced:
            internals.set_untracked(layer, call=call)


def _values(structure: Any) -> list[Value]:
    values = []
    for tensor in filter(keras.ops.is_tensor, keras.tree.flatten(structure)):
        with contextlib.suppress(Exception):  # Inside a compiled loop it has no value.
            array, mask = _array(tensor), internals.mask_of(tensor)
            mask = None if mask is None else _array(mask) != 0
            values.append(Value(array, mask if _covers(mask, array) else None))
    return values


def _array(tensor: Any) -> np.ndarray:
    return np.array(keras.ops.convert_to_numpy(tensor), "float32")


def _covers(mask: np.ndarray | None, array: np.ndarray) -> bool:
    return (
        mask is not None and 1 < mask.ndim < array.ndim and array.shape[: mask.ndim] == mask.shape
    )
