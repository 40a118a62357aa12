"""Copies of layers that hold the very variables of their originals, and keep in step with them."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals

_FAMILY = "_copies"
# What a fused layer and a stock one each have their own way.
_PARTICULAR = frozenset({"activation", "engine", "autocast", "built", "name", "_called"})


def link(copy: keras.Layer, original: keras.Layer) -> keras.Layer:
    """From now on, freezing either freezes both, and so for any other setting."""
    family = vars(original).setdefault(_FAMILY, weakref.WeakSet())
    for layer in (original, copy):
        family.add(layer)
        hook = types.MethodType(_set_on_copies, layer)
        internals.set_untracked(layer, **{_FAMILY: family, internals.SET_ATTRIBUTE_HOOK: hook})
    return copy


def _set_on_copies(layer: keras.Layer, name: str, value: Any) -> tuple[str, Any]:
    name, value = getattr(type(layer), internals.SET_ATTRIBUTE_HOOK)(layer, name, value)
    own = name in _PARTICULAR or name in internals.IDENTITY or name.startswith("_self_")
    if own or isinstance(getattr(type(layer), name, None), property) or _holds(value, keras.Layer):
        return name, value
    for copy in vars(layer)[_FAMILY]:
        # A model is compiled and trained apart from its copies, and a placeholder has no settings.
        alike = not isinstance(layer, keras.Model) and (
            type(copy) is type(layer) or name in vars(copy)
        )
        if copy is not layer and (alike or name == internals.TRAINABLE):
            vars(copy)[name] = value
    return name, value


def build_on(new: keras.Layer, old: keras.Layer) -> keras.Layer:
    """Builds a normalization layer on the variables of another, with the other's settings."""
    if not old.built:
        return new
    variables = {weight.name: weight for weight in internals.own_weights(old)}

    def existing(*args: Any, name: str, **kwargs: Any) -> keras.Variable:
        internals.track_variable(new, variables[name], like=old)
        return variables[name]

    vars(new)["add_weight"] = existing
    try:
        new.build(_built_shape(old))
    finally:
        del vars(new)["add_weight"]
    internals.copy_settings(new, old)
    theirs = {k: v for k, v in vars(old).items() if k not in vars(new) and not k.startswith("_")}
    internals.set_untracked(
        new, **{k: v for k, v in theirs.items() if k not in OUR_ATTRIBUTES | internals.IDENTITY}
    )
    return new


OUR_ARGUMENTS = frozenset(
    {"activation", "engine", "swish_scale", "lock_gamma_beta", "broadcast_residual"}
)
OUR_ATTRIBUTES = OUR_ARGUMENTS | {"took_residual", "took_pre_add"}


def inherit(new: keras.Layer, old: keras.Layer, replace: Callable[[Any], Any]) -> None:
    """Gives `new` what `old` holds, with `replace(item)` for each layer, variable and tensor."""
    internals.inherit(new, old, lambda value: _replace_within(value, replace), (_FAMILY,))


_REPLACED = (keras.Layer, keras.Variable, keras.KerasTensor)


def _replace_within(value: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, _REPLACED):
        return replace(value)
    if not _holds(value, _REPLACED):
        return value
    if isinstance(value, dict):
        return {key: _replace_within(item, replace) for key, item in value.items()}
    items = [_replace_within(item, replace) for item in value]
    return (
        getattr(value, "_make", tuple)(items)
        if isinstance(value, tuple)
        else set(items)
        if isinstance(value, set)
        else items
    )


def _holds(value: Any, kinds: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return any(
            _holds(item, kinds) for item in (value.values() if isinstance(value, dict) else value)
        )
    return isinstance(value, kinds)


def _built_shape(norm: keras.Layer) -> tuple[int | None, ...]:
    if norm.input_spec is None:
        return tuple(norm.get_build_config()["input_shape"])
    shape: list[int | None] = [None] * norm.input_spec.ndim
    for axis, size in norm.input_spec.axes.items():
        shape[axis] = size
    return tuple(shape)
