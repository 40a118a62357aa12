"""Turns the arguments of a call into what a rule is given."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_fusednorm.chains.pending import Value


def split(
    operation: Any, method: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Value], dict[str, Any]]:
    """The inputs, and the other arguments by name. No inputs, if one of them is no `Value`."""
    inputs: list[Any]
    if isinstance(operation, keras.Layer):
        names = parameters(getattr(type(operation), method))
        options = dict(zip(names, args)) | kwargs
        first = options.pop(names[0], None) if len(args) <= len(names) > 0 else None
        inputs = list(first) if isinstance(first, list | tuple) else [first]
        if len(inputs) > 1 and not isinstance(operation, keras.layers.Add | keras.layers.Multiply):
            inputs = []
    else:
        inputs, options = [*args, *kwargs.values()], {}
    return inputs if all(isinstance(x, Value) for x in inputs) else [], options


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Through plain lists, tuples and dicts. One in which nothing changes stays the same object."""
    if type(value) in (list, tuple):
        items = [mapped(function, item) for item in value]
        return value if all(a is b for a, b in zip(items, value)) else type(value)(items)
    if type(value) is dict:
        items = [mapped(function, item) for item in value.values()]
        return (
            value if all(a is b for a, b in zip(items, value.values())) else dict(zip(value, items))
        )
    return function(value)


def finished(value: Any) -> Any:
    """With each `Value` as its tensor."""
    return mapped(lambda item: item.tensor() if isinstance(item, Value) else item, value)


@functools.lru_cache(maxsize=1024)
def parameters(method: Callable[..., Any]) -> list[str]:
    found = list(inspect.signature(method).parameters.values())[1:]
    return [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
