"""Puts a method of ours on one layer, and tells it whether the call is an accelerated model's.

Layers may belong to several models. So a hook acts only under a model that was accelerated, or
where the call came in through a part of one. Anywhere else it hands over to the layer's own code.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals

MARK = "_accelerated"
_inside = threading.local()


class Mark:
    """What `accelerate` leaves on a layer. Keras neither tracks it nor saves it."""

    def __init__(self) -> None:
        self.owners: dict[
            object, str
        ] = {}  # The engine, by the `token` of each model it is part of.
        self.engine = "auto"  # The latest of those.
        self.own_engine: str | None = None  # If this layer is one that was accelerated.
        self.token = object()
        self.hooks: dict[str, Any] = {}
        self.why_stock: str | None = None
        self.schedule: Any = None
        self.looks_left = 0  # For layers that are yet to be made or built.


def mark_of(layer: Any) -> Mark | None:
    return vars(layer).get(MARK) if isinstance(layer, keras.Layer) else None


def own(layer: keras.Layer, owner: Mark, engine: str) -> Mark:
    mark = vars(layer).setdefault(MARK, Mark())
    mark.owners[owner.token] = mark.engine = engine
    return mark


def disown(layer: keras.Layer, owner: Mark) -> None:
    """With its last owner gone, a layer is as it was before the first."""
    if mark := mark_of(layer):
        mark.owners.pop(owner.token, None)
        if mark.owners:
            mark.engine = list(mark.owners.values())[-1]
            return
        for name, hook in mark.hooks.items():
            if vars(layer).get(name) is hook:
                del vars(layer)[name]
        del vars(layer)[MARK]


def install(layer: keras.Layer, name: str, compute: Callable[..., Any]) -> None:
    """`compute(engine, layer, stock method, *args, **kwargs)` takes the place of a method."""
    mark = vars(layer)[MARK]
    if name in mark.hooks:
        return
    if name in vars(layer):
        mark.why_stock = f"its `{name}` has been replaced"
        return
    stock = getattr(layer, name)

    @functools.wraps(stock)
    def hook(*args: Any, **kwargs: Any) -> Any:
        outer = getattr(_inside, "engine", None)
        engine = mark.own_engine or outer or _engine_at_entry(layer, mark)
        if engine is None or not mark.owners:
            return stock(*args, **kwargs)
        _inside.engine = engine
        try:
            return compute(engine, layer, stock, *args, **kwargs)
        finally:
            _inside.engine = outer

    mark.hooks[name] = vars(layer)[name] = hook


def has_foreign_call(operation: Any) -> bool:
    mark = mark_of(operation)
    if mark is None:
        return "call" in vars(operation)
    return bool(mark.why_stock) or vars(operation).get("call") is not mark.hooks.get("call")


def _engine_at_entry(layer: keras.Layer, mark: Mark) -> str | None:
    entry = internals.outermost_layer()
    # A backward pass recomputes a layer outside any model, and has to find it as it was.
    if entry is None or internals.is_rematerialized(layer):
        return mark.engine
    at_entry = mark_of(entry)
    return at_entry.engine if at_entry else None
