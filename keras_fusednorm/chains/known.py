"""Tells whether a layer is one that a rule knows, and so may compute in the layer's place.

A rule lists what it computes. Anything else, on the layer's class, on the layer itself or in its
config, leaves the layer to its own code.
"""

import dataclasses
import inspect
import numbers
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm._private import about_a_class

Check = Callable[[Any], bool]

# What a subclass may define without changing what the layer's `call` computes.
_HARMLESS_METHODS = ("__init__", "__call__", "get_config", "from_config")
# Keras applies these options around a call, or only when it builds the layer.
_HARMLESS_OPTIONS = ("name", "trainable", "dtype", "seed", "quantization_config", "engine")
_HARMLESS_ENDINGS = ("_initializer", "_regularizer", "_constraint")
_OUR_MODULES = "keras_fusednorm."

# A config is slow to make, and the names in it do not change, so each layer's is read once.
_config_problems: MutableMapping[keras.Layer, str | None] = weakref.WeakKeyDictionary()


def is_number(value: Any) -> bool:
    """A variable or a tensor in its place may change between the calls of one trace."""
    return isinstance(value, numbers.Real)


def is_activation(value: Any) -> bool:
    return value is None or callable(value)


def optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def one_of(*values: Any) -> Check:
    return lambda value: any(type(value) is type(each) and value == each for each in values)


DATA_FORMAT = one_of("channels_last", "channels_first")


@dataclasses.dataclass(frozen=True)
class Known:
    """The layers of one family, as far as a rule computes them.

    Attributes:
        classes: Keras's own. A subclass counts if it changes no method.
        methods: Those whose work the rule does.
        settings: For each attribute that has to be checked, a test of its value.
        options: The other names in a config, for which the rule takes any value.
        weights: For each option that asks for a weight, the attribute that holds that weight.
        is_partial: Whether the layer's other methods still run, so that a subclass may have any.
    """

    classes: tuple[type, ...]
    methods: tuple[str, ...] = ("call",)
    settings: Mapping[str, Check] = dataclasses.field(default_factory=dict)
    options: tuple[str, ...] = ()
    weights: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_partial: bool = False

    def why_not(self, layer: keras.Layer) -> str | None:
        """What there is about this layer that is not listed here."""
        stock = next((kind for kind in type(layer).__mro__ if kind in self.classes), None)
        if stock is None:
            return f"no kernel computes a {type(layer).__name__}"
        return (
            self._why_other_methods(layer, stock)
            or self._why_other_settings(layer)
            or self._why_other_config(layer, stock)
        )

    def _why_other_methods(self, layer: keras.Layer, stock: type) -> str | None:
        changed = {
            "is defined by a subclass": _defined_by_subclasses(type(layer), stock),
            "has been replaced": internals.methods_set_on(layer),
        }
        for how, names in changed.items():
            for name in names:
                if name in self.methods or not (self.is_partial or name in _HARMLESS_METHODS):
                    return f"its `{name}` {how}"
        for name in self.methods:
            if not internals.is_kerases(getattr(stock, name, None)):
                return f"`{stock.__name__}.{name}` has been replaced"
        return None

    def _why_other_settings(self, layer: keras.Layer) -> str | None:
        for name, check in self.settings.items():
            # An older Keras lacks some of the settings.
            if hasattr(layer, name) and not check(value := getattr(layer, name)):
                is_short = isinstance(value, str | numbers.Real | tuple)
                shown = f"`{name}={value!r}`" if is_short else f"its `{name}`"
                return f"no kernel computes {shown}"
        for option, weight in self.weights.items() if layer.built else ():
            if bool(getattr(layer, option)) != (getattr(layer, weight) is not None):
                return f"its `{option}` has changed since it was built"
        return None

    def _why_other_config(self, layer: keras.Layer, stock: type) -> str | None:
        if layer not in _config_problems:
            _config_problems[layer] = self._why_other_options(layer, stock)
        return _config_problems[layer]

    def _why_other_options(self, layer: keras.Layer, stock: Any) -> str | None:
        get_config = (stock if self.is_partial else type(layer)).get_config
        # Keras imports TensorFlow, on any back end, to make a config. Its own configs hold the
        # arguments of the constructors, so those are read instead.
        if internals.is_kerases(get_config) or get_config.__module__.startswith(_OUR_MODULES):
            names = _arguments_of(stock.__init__)
        else:
            try:
                names = tuple(get_config(layer))
            except Exception as error:
                return f"its `get_config` raises {type(error).__name__}"
        listed = (*_HARMLESS_OPTIONS, *self.settings, *self.options, *self.weights)
        for name in names:
            if name not in listed and not name.endswith(_HARMLESS_ENDINGS):
                return f"this package does not know its option `{name}`"
        return None


@about_a_class
def _arguments_of(constructor: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(constructor).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is not each.VAR_KEYWORD)


def _defined_by_subclasses(kind: type, stock: type) -> list[str]:
    """The methods and properties that are neither Keras's nor this package's."""
    if kind is stock:
        return []
    others = (each for each in kind.__mro__ if each not in stock.__mro__)
    return [
        name
        for each in others
        if not each.__module__.startswith(_OUR_MODULES)
        for name, value in vars(each).items()
        if name not in ("__dict__", "__weakref__", "__init_subclass__")
        and (hasattr(value, "__get__") or callable(getattr(stock, name, None)))
    ]
