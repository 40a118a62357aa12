"""Makes layers from their configs. A name is looked up in Keras or the caller's objects, only."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import keras
from keras import layers

from keras_fusednorm.weights import old_spellings
from keras_fusednorm.weights.old_spellings import Config, refusal

# These would run or read something that the file names.
_NEVER = {
    "Layer",
    "Wrapper",
    "TFSMLayer",
    "TorchModuleWrapper",
    "JaxLayer",
    "FlaxLayer",
    "Pipeline",
}
_MODULES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}
_OLD_NAMES = {"WeightRegularizer": "L1L2", "ActivityRegularizer": "L1L2", "L1L2Regularizer": "L1L2"}


@dataclasses.dataclass
class Maker:
    custom_objects: Mapping[str, Any]
    # Makes a layer that another one wraps, which may be a model.
    inner: Callable[[Config], keras.Layer]

    def own(self, kind: str, config: Config) -> keras.Layer:
        """A layer whose code the caller has to give."""
        config = {**_with_plain_dtype(config), "name": name(config.get("name"))}
        if custom := self.custom(kind):
            return custom.from_config({k: v for k, v in config.items() if k != "batch_input_shape"})
        return self._lambda(config)

    def stock(self, kind: str, config: Config) -> keras.Layer:
        """From a config in Keras 3's words."""
        config = _with_plain_dtype(config)
        if kind == "Merge":
            raise refusal(kind, config, "merges by code of its own, which is not run")
        if kind == "BatchNormalization" and isinstance(axes := config.get("axis"), list | tuple):
            raise refusal(kind, config, f"has axis={list(axes)}, and Keras 3 takes one axis")
        stock: Any = getattr(layers, kind, None)
        if kind in _NEVER or keras.Layer not in getattr(stock, "__mro__", ()):
            cure = f"Write it for Keras 3, and pass it as `custom_objects={{{kind!r}: ...}}`"
            raise refusal(kind, config, f"has no stock layer in Keras 3. {cure}")
        if isinstance(config.get("vocabulary"), str) or config.get("vocabulary", True) is None:
            raise refusal(kind, config, "keeps its vocabulary outside its config")
        arguments = {}
        for key, value in config.items():
            if key in _arguments_of(stock):
                arguments[key] = self._value(key, value, kind, config)
            elif key not in old_spellings.WITHOUT_EFFECT and value not in (
                None,
                old_spellings.DEFAULTS.get(key),
            ):
                raise refusal(kind, config, f"has {key}={value!r}, which Keras 3 lacks")
        if arguments.get("activation") == "hard_sigmoid" and "LSTM" in kind:
            raise refusal(
                kind, config, "applies the old hard_sigmoid to its carry, which Keras 3 cannot"
            )
        # The constructor refuses this except on TensorFlow. On one device it changes nothing.
        if keras.backend.backend() != "tensorflow":
            arguments.pop("synchronized", None)
        return stock(**arguments)

    def custom(self, key: Any) -> Any:
        if not isinstance(key, str):
            return None
        given = self.custom_objects
        return (
            given.get(key)
            or given.get(key.rpartition(">")[2])
            or keras.saving.get_registered_object(key)
        )

    def _lambda(self, config: Config) -> keras.Layer:
        by_name = config.get("function_type") == "function" and self.custom(config["function"])
        if not (given := self.custom(config["name"]) or by_name):
            cure = f"Pass its function as `custom_objects={{{config['name']!r}: ...}}`"
            raise refusal("Lambda", config, f"holds code, which is never run. {cure}")
        if isinstance(given, keras.Layer):
            return given
        return layers.Lambda(given, arguments=config.get("arguments"), name=config["name"])

    def _value(self, key: str, value: Any, kind: str, config: Config) -> Any:
        module = _MODULES.get(key.rpartition("_")[2])
        if value is None:
            return None
        if key == "cells":
            return [self.inner(cell) for cell in value]
        if key in ("layer", "backward_layer", "cell"):
            return self.inner(value)
        if key.endswith("activation"):
            if isinstance(value, dict) and value["class_name"] == "function":
                value = value["config"]
            if isinstance(value, dict):
                return self.inner(value)
            if custom := self.custom(value):
                return custom
            if not inspect.isfunction(getattr(keras.activations, value.removesuffix("_v2"), None)):
                cure = f"Pass it as `custom_objects={{{value!r}: ...}}`"
                raise refusal(
                    kind, config, f"has an activation {value!r} that Keras 3 lacks. {cure}"
                )
            return value.removesuffix("_v2")
        if module:
            return self._helper(module, value, kind, config)
        if isinstance(value, dict) and "class_name" in value:
            raise refusal(kind, config, f"has a {value['class_name']} as its {key}")
        return value

    def _helper(self, module: ModuleType, value: Any, kind: str, config: Config) -> Any:
        """An initializer, a regularizer or a constraint."""
        if isinstance(value, str):
            value = {"class_name": value, "config": {}}
        given, options = value.get("class_name", value.get("name")), value.get("config", value)
        if custom := self.custom(given):
            return custom if inspect.isfunction(custom) else custom.from_config(options)
        stock: Any = getattr(module, _OLD_NAMES.get(given, given), None)
        if hasattr(stock, "from_config"):
            options = {"max_value" if key == "m" else key: v for key, v in options.items()}
            return stock(**{key: v for key, v in options.items() if key in _arguments_of(stock)})
        if module is keras.initializers:  # The file has the weights, so none is needed.
            return "zeros"
        cure = f"Pass it as `custom_objects={{{given!r}: ...}}`"
        raise refusal(kind, config, f"has a {given}, which Keras 3 lacks. {cure}")


def name(old: str | None) -> str | None:
    """Keras 3 takes no slash in a name."""
    return old and old.replace("/", "_")


def _with_plain_dtype(config: Config) -> Config:
    dtype = config.get("dtype")
    return config | {"dtype": dtype["config"]["name"]} if isinstance(dtype, dict) else config


@functools.cache
def _arguments_of(kind: type) -> frozenset[str]:
    """A layer hands on what it does not name, but only to `Layer` itself or to `RNN`."""
    own = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    bases = [
        base for base in (keras.Layer, layers.RNN) if issubclass(kind, base) and "kwargs" in own
    ]
    found = {name for base in bases for name in inspect.signature(base.__init__).parameters}
    return frozenset({*own, *found} - {"self", "kwargs"})
