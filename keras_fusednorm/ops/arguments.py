"""Checks and conversions that the ops share."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import keras

from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names

Pass = Callable[[Any, Tensors, Names], Tensors]

FLOATS = ("float16", "bfloat16", "float32", "float64")


def dtype_of(tensor: Tensor) -> str:
    return backend.dtype_name(tensor.dtype)


def at_least_float32(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def as_tensor(value: Any, dtype: str | None = None) -> Tensor:
    """A backend tensor. A variable is read, so that no custom gradient sees it."""
    if isinstance(value, keras.Variable):
        value = value.value
    if not backend.is_dense(value):
        if dtype is not None and not keras.ops.is_tensor(value):
            return keras.ops.convert_to_tensor(value, dtype)
        value = backend.as_tensor(value)
    return value if dtype is None or dtype == dtype_of(value) else keras.ops.cast(value, dtype)


def floats(name: str, value: Any) -> Tensor:
    """A floating-point tensor of known rank."""
    if value is None:
        raise ValueError(f"`{name}` must be a tensor. Received: None.")
    tensor = as_tensor(value)
    if dtype_of(tensor) not in FLOATS:
        raise TypeError(
            f"`{name}` must have one of the dtypes {', '.join(FLOATS)}. "
            f"Received: {dtype_of(tensor)}. Cast it first."
        )
    if getattr(tensor.shape, "rank", 0) is None:
        raise ValueError(f"`{name}` must have a known rank. Give it one with `tf.ensure_shape`.")
    return tensor


def check_axis(axis: int, shape: Any, lowest: int = 0) -> int:
    """The channel axis, counted from the front."""
    shape, rank = tuple(shape), len(shape)
    if not isinstance(axis, numbers.Integral) or not -rank <= axis < rank or axis % rank < lowest:
        rule = "one axis of the input" + (", other than the batch axis" if lowest else "")
        raise ValueError(f"`axis` must name {rule}. Received: axis={axis!r}, input shape {shape}.")
    if not shape[axis]:
        raise ValueError(
            "The channel axis must have a known size of at least 1. "
            f"Received: axis={axis}, input shape {shape}. Check that `axis` points at the channels."
        )
    return int(axis % rank)


def check_number(name: str, value: float, lowest: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or value < lowest:
        bound = f" of at least {lowest:g}" if math.isfinite(lowest) else ""
        raise ValueError(f"`{name}` must be a finite number{bound}. Received: {name}={value!r}.")
    return float(value)


def check_groups(groups: int, channels: int) -> int:
    """The number of groups; -1 asks for one per channel."""
    if groups == -1:
        return channels
    if not isinstance(groups, numbers.Integral) or groups < 1:
        raise ValueError(
            f"`groups` must be a positive integer, or -1. Received: groups={groups!r}."
        )
    if channels % groups:
        raise ValueError(
            f"`groups` must divide the channel count. Received: groups={groups}, "
            f"channels={channels}. Try groups={math.gcd(groups, channels)}, or check that `axis` "
            "points at the channels."
        )
    return int(groups)


def check_shape(name: str, shape: Any, expected: Any, meaning: str) -> None:
    shape, expected = tuple(shape), tuple(expected)
    if shape == expected:
        return
    known = [(a, b) for a, b in zip(shape, expected) if a is not None and b is not None]
    if len(shape) != len(expected) or any(a != b for a, b in known):
        raise ValueError(f"`{name}` must have shape {expected}: {meaning}. Received: {shape}.")


def like(name: str, value: Any, x: Tensor) -> Tensor:
    """A tensor of x's shape, in x's dtype."""
    if value is None:
        raise ValueError(f"`{name}` must be a tensor. Received: None.")
    tensor = as_tensor(value, dtype_of(x))
    check_shape(name, tensor.shape, x.shape, "the input's own, since it is not broadcast")
    return tensor


def tensors(given: dict[str, Any], dtype: str) -> Tensors:
    """Those that are not None."""
    return {name: as_tensor(value, dtype) for name, value in given.items() if value is not None}


def per_channel(x: Tensor, axis: int, dtype: str | None = None, **given: Any) -> Tensors:
    """Those that are not None, by default in at least float32."""
    found = tensors(given, dtype or at_least_float32(dtype_of(x)))
    for name, tensor in found.items():
        check_shape(name, tensor.shape, [x.shape[axis]], "one value per channel")
    return found


def only(tensors: Tensors, *names: str) -> Tensors:
    """Those of these names that are there."""
    return {name: tensors[name] for name in names if name in tensors}


def in_full_precision(*names: str) -> Callable[[Pass], Pass]:
    """For a kernel that takes these tensors, and their gradients, in no half precision."""
    names += tuple(f"d{name}" for name in names)

    def cast(found: Tensors, dtype: str) -> Tensors:
        return found | tensors(only(found, *names), dtype)

    def decorate(run: Pass) -> Pass:
        @functools.wraps(run)
        def widened(op: Any, inputs: Tensors, wanted: Names) -> Tensors:
            dtype = dtype_of(inputs[names[0]])
            if dtype in ("float32", "float64"):
                return run(op, inputs, wanted)
            return cast(run(op, cast(inputs, "float32"), wanted), dtype)

        return widened

    return decorate
