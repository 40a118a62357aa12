"""Lets a layer go by a stock layer's class name.

`.weights.h5` and `.keras` files derive each layer's path from `type(layer).__name__`. Under any
other name than the stock one, files would not interchange, and a model that mixes both kinds
would swap weights in silence. Configs tell the classes apart by their registered names instead.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras

LayerClass = TypeVar("LayerClass", bound=type)

PACKAGE = "keras_fusednorm"


def saved_as(stock_name: str) -> Callable[[LayerClass], LayerClass]:
    """Registers one of this package's classes under its own name, then gives it the stock one."""

    def rename(cls: LayerClass) -> LayerClass:
        keras.saving.register_keras_serializable(PACKAGE)(cls)
        cls.__name__ = stock_name
        return cls

    return rename


class StockNamed:
    """A layer whose subclasses keep the stock name in files, and their own name in configs."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Unregistered, a subclass would be written into a config as the stock layer.
        if "_alias_of" not in vars(cls) and not cls.__module__.startswith(f"{PACKAGE}."):
            keras.saving.register_keras_serializable()(cls)

    def __reduce__(self) -> Any:
        """Keras binds its loader to the layer's class, and pickle cannot name an alias."""
        reduced: Any = super().__reduce__()
        loader, arguments = reduced[:2]
        return getattr(keras.Layer, loader.__name__), arguments

    def _go_by(self, stock_name: str) -> None:
        cls = type(self)
        if cls.__name__ != stock_name:
            original = vars(cls).get("_alias_of", cls)
            object.__setattr__(self, "__class__", _alias(original, stock_name))


@functools.cache
def _alias(cls: type, name: str) -> type:
    """A subclass that differs in `__name__` alone."""
    namespace = {"__module__": cls.__module__, "__doc__": cls.__doc__, "_alias_of": cls}
    alias = type(cls)(name, (cls,), {**namespace, "__qualname__": cls.__qualname__})
    package, _, registered = keras.saving.get_registered_name(cls).rpartition(">")
    for target in (alias, cls):  # The one registered last is the one that a config builds.
        keras.saving.register_keras_serializable(package or "Custom", registered)(target)
    return alias
