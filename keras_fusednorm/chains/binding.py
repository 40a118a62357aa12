"""Turns the arguments of a call into what a rule is given, and back again."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_fusednorm._private import about_a_class
from keras_fusednorm.chains.rule import Value
from keras_fusednorm.plans.plan import Slot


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
        is_same = all(a is b for a, b in zip(items, value.values()))
        return value if is_same else dict(zip(value, items))
    return function(value)


def deferred(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Slot]]:
    """A function of tensors that makes this call, with one tensor for each `Value`; their slots."""
    slots: list[Slot] = []

    def as_slot(item: Any) -> Any:
        if isinstance(item, Value):
            slots.append(item := item.slot())
        return item

    args, kwargs = mapped(as_slot, (args, kwargs))
    if len(args) == len(slots) and all(isinstance(item, Slot) for item in args):
        return functools.partial(function, **kwargs), slots

    def call(*tensors: Any) -> Any:
        given = iter(tensors)
        filled = mapped(
            lambda item: next(given) if isinstance(item, Slot) else item, (args, kwargs)
        )
        return function(*filled[0], **filled[1])

    return call, slots


@about_a_class
def parameters(method: Callable[..., Any]) -> tuple[str, ...]:
    found = list(inspect.signature(method).parameters.values())[1:]
    return tuple(p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
