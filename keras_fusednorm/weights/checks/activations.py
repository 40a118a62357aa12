"""Compares what two models apply after a layer: inside it, or as layers of their own."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.weights.contents import HARD_SIGMOID_RATIO, OLD_HARD_SIGMOID
from keras_fusednorm.weights.wiring import NO_EFFECT, OUTPUT, Call

LINEAR, _ADD = "linear", "add"
_OF_A_HEAD = (["softmax"], ["sigmoid"], ["log_softmax"])
_SYNONYMS = {"swish": "silu", "hard_swish": "hard_silu", "leaky_relu": "leaky_relu(0.2)"}
_PROBE = np.linspace(-8, 8, 34, dtype="float32").reshape(1, -1)


class Sequel(NamedTuple):
    """What happens to a layer's result until the next layer that is no activation."""

    own: list[str]
    following: list[str]
    end: Call | None  # None if several layers read it.

    @property
    def steps(self) -> list[str]:
        steps = [*self.own, *self.following]
        while steps[-1:] == [_ADD]:
            steps.pop()
        return steps

    @property
    def is_open(self) -> bool:
        """Whether another activation may follow, out of sight."""
        return (
            self.end is None
            or self.end.kind == "Lambda"
            or not hasattr(keras.layers, self.end.kind)
        )


def sequel(call: Call) -> Sequel:
    own, following = _own_steps(call), []
    seen = {call}  # A config has one entry for all of a layer's calls, so it may loop.
    while len(call.readers) == 1 and (reader := call.readers[0]) not in seen:
        seen.add(reader)
        if reader.residual is call:
            following += _own_steps(reader)
        elif step := _as_step(reader):
            following += [step] * (step != LINEAR)
        else:
            return Sequel(own, following, reader)
        call = reader
    return Sequel(own, following, None)


def differ(theirs: Sequel, ours: Sequel) -> bool:
    if theirs.steps == ours.steps:
        return False
    is_head = theirs.end is not None and theirs.end.kind == OUTPUT
    if is_head and ours.is_open and not ours.steps and theirs.steps in _OF_A_HEAD:
        return False
    # One model may end, or go on in Python code, between two layers of the other.
    shorter, longer = sorted((theirs, ours), key=lambda side: len(side.steps))
    count = len(shorter.steps)
    inside = [step for step in longer.own[count:] if step != _ADD]
    return not shorter.is_open or longer.steps[:count] != shorter.steps or bool(inside)


def is_activation(call: Call) -> bool:
    return _as_step(call) not in (None, _ADD)


def name_of(activation: Any, is_old: bool = False) -> str:
    """One name for each function, whether it is given as a name, a config, a layer or itself."""
    if isinstance(activation, dict):
        kind, config = activation.get("class_name", ""), activation.get("config")
        if kind == "__lambda__":
            return "<lambda>"
        if isinstance(config, dict):
            return _as_step(Call(kind, config=config, is_old=is_old)) or kind
        activation = config
    if isinstance(activation, keras.Layer):
        kind = type(activation).__name__
        return _as_step(Call(kind, activation)) or kind
    if callable(activation):
        return _name_of_function(activation)
    name = str(activation or LINEAR).rpartition(">")[2].removesuffix("_v2")
    return OLD_HARD_SIGMOID if is_old and name == "hard_sigmoid" else _SYNONYMS.get(name, name)


def _own_steps(call: Call) -> list[str]:
    name = name_of(call.get("activation"), call.is_old)
    if (scale := call.get("swish_scale", 1)) != 1:
        name = f"{name}({scale:g})"
    return [_ADD] * (call.residual is not None) + [name] * (name != LINEAR)


def _as_step(call: Call) -> str | None:
    """None for a layer that is no activation and no sum."""
    kind = call.kind
    if kind in NO_EFFECT:
        return LINEAR
    if kind == "Activation":
        return name_of(call.get("activation"), call.is_old)
    if kind in ("ReLU", "ThresholdedReLU", "LeakyReLU", "LeakyRelu"):
        return _rectifier(call)
    if kind in ("ELU", "Elu"):
        return "elu" if (alpha := call.get("alpha", 1)) == 1 else f"elu({alpha:g})"
    if kind == "Gelu":
        return "gelu(approximate)" if call.get("approximate") else "gelu"
    if kind == "PReLU":
        return kind
    name = (
        call.get("function", "").rpartition(".")[2]
        if kind == "TFOpLambda"
        else internals.snake_case(kind)
    )
    return name_of(name) if name == _ADD or name in _stock() else None


def _rectifier(call: Call) -> str:
    slope = float(call.get("negative_slope", call.get("alpha")) or 0)
    threshold = float(call.get("threshold", call.get("theta")) or 0)
    ceiling = call.get("max_value")
    if threshold or (slope and ceiling is not None) or ceiling not in (None, 6):
        top = "" if ceiling is None else f", max_value={float(ceiling):g}"
        return f"relu(negative_slope={slope:g}, threshold={threshold:g}{top})"
    if slope:
        return f"leaky_relu({slope:g})"
    return "relu" if ceiling is None else "relu6"


def _name_of_function(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if function is _stock().get(name):
        return name_of(name)
    # Any other function goes by what it computes, if that is something known.
    try:
        values = _on_probe(function)
    except Exception:  # It may need a shape or a dtype of its own.
        return name
    return next((known for known, expected in _known_values() if _agree(values, expected)), name)


@functools.cache
def _stock() -> dict[str, Callable[..., Any]]:
    functions = dict(inspect.getmembers(keras.activations, inspect.isfunction))
    return {
        name: function
        for name, function in functions.items()
        if name not in ("get", "serialize", "deserialize", "threshold")
    }


def _known_values() -> Iterator[tuple[str, np.ndarray]]:
    yield OLD_HARD_SIGMOID, _on_probe(lambda x: ops.hard_sigmoid(x * HARD_SIGMOID_RATIO))
    yield "gelu(approximate)", _on_probe(ops.gelu)
    for name, function in _stock().items():
        yield name_of(name), _on_probe(function)


def _on_probe(function: Callable[..., Any]) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(function(ops.convert_to_tensor(_PROBE))))


def _agree(values: np.ndarray, expected: np.ndarray) -> bool:
    return values.shape == expected.shape and np.allclose(values, expected, 1e-5, 1e-6)
