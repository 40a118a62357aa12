"""Wires an old model's layers together again."""

import graphlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
from keras import layers, ops

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import HARD_SIGMOID_RATIO, grouped
from keras_fusednorm.weights.old_models import operations
from keras_fusednorm.weights.old_models.layers import Maker, decode, name
from keras_fusednorm.weights.old_models.spellings import Config, refusal
from keras_fusednorm.weights.readers import configs

Step = Callable[..., Any]  # A layer, or a function of tensors.
_CONSTANT = "_CONSTANT_VALUE"


def rebuild(config: Config, keras_version: int, custom_objects: Mapping[str, Any]) -> keras.Model:
    if configs.members(config) is None:
        raise CheckpointError(f"Its model is a {config['class_name']}, whose code it does not hold.")
    model = _Builder(keras_version, custom_objects).model(decode(config))
    if not model.built:
        raise CheckpointError("It does not record the shape of its model's input.")
    return model


class _Builder:
    def __init__(self, keras_version: int, custom_objects: Mapping[str, Any]) -> None:
        self._maker, self._custom = Maker(keras_version, custom_objects, self._wrapped), custom_objects

    def model(self, entry: Config) -> keras.Model:
        members = configs.members(entry) or []
        config = entry["config"] if isinstance(entry["config"], dict) else {}
        title = name(configs.name_of(entry)) or None
        if "input_layers" in config:
            return self._functional(members, config, title)
        return self._sequential(members, config.get("build_input_shape"), title)

    def _sequential(self, members: list[Config], shape: Any, title: str | None) -> keras.Model:
        first = members[0]
        while inner := first["class_name"] == "Sequential" and configs.members(first):
            first = inner[0]
        steps = [s for e in members if e["class_name"] != "InputLayer" for s in self._steps(e)]
        if members[0]["class_name"] == "Merge":  # Keras 1 joined whole models so.
            branches = [self.model(branch) for branch in members[0]["config"]["layers"]]
            inputs = x = [keras.Input(batch_shape=branch.input_shape) for branch in branches]
            x = [branch(each) for branch, each in zip(branches, inputs)]
        else:
            holder = first["config"].get("layer", first)["config"] | first["config"]
            shape = holder.get("batch_input_shape") or shape
            shape = shape or (isinstance(steps[0], keras.Model) and getattr(steps[0], "input_shape", None))
            is_input = first["class_name"] == "InputLayer"
            inputs = x = _input(holder if is_input else {"batch_input_shape": shape}) if shape else None
            if all(isinstance(step, keras.Layer) for step in steps):
                return keras.Sequential([inputs] * bool(shape) + steps, name=title)
        for step in steps:
            x = step(x)
        return keras.Model(inputs, x, name=title)

    def _functional(self, members: list[Config], config: Config, title: str | None) -> keras.Model:
        entries = {entry.get("name") or entry["config"]["name"]: entry for entry in members}
        nodes = {(key, i): node for key, e in entries.items() for i, node in enumerate(e["inbound_nodes"])}
        # Some releases count a nested model's own graph as its first call.
        used = grouped(_references([*nodes.values(), config["output_layers"]], entries), lambda r: r[0])
        skipped = {key: min(reference[1] for reference in found) for key, found in used.items()}
        values: dict[tuple[str, int], list[Any]] = {
            (key, 0): [_input(entry["config"])]
            for key, entry in entries.items()
            if entry["class_name"] == "InputLayer"
        }

        def node_of(reference: list[Any]) -> tuple[str, int]:
            return reference[0], reference[1] - skipped.get(reference[0], 0)

        def resolve(value: Any) -> Any:
            if _is_reference(value, entries):
                if value[0] == _CONSTANT:
                    return value[2]
                return values[node_of(value)][value[2]]
            if isinstance(value, dict):
                return {key: resolve(item) for key, item in value.items()}
            return type(value)(map(resolve, value)) if isinstance(value, list | tuple) else value

        steps = {key: self._steps(e) for key, e in entries.items() if e["class_name"] != "InputLayer"}
        needs = {key: [node_of(r) for r in _references(node, entries)] for key, node in nodes.items()}
        for key in graphlib.TopologicalSorter(needs).static_order():
            if key in nodes:
                x, options = _unwrapped(resolve(nodes[key])), resolve(_options(nodes[key], entries))
                for step in steps[key[0]]:
                    x, options = _call(step, x, options), {}
                is_shape = isinstance(x, tuple) and not any(map(keras.backend.is_keras_tensor, x))
                values[key] = [x] if is_shape or x is None else keras.tree.flatten(x)
        ends = (_unwrapped(resolve(config[side])) for side in ("input_layers", "output_layers"))
        return keras.Model(*ends, name=title)

    def _steps(self, entry: Config) -> list[Step]:
        kind, config = entry["class_name"], entry["config"]
        if kind != "Merge" and configs.members(entry) is not None:
            return [self.model(entry)]
        if kind in operations.KINDS:
            return [self._custom.get(config["name"]) or operations.make(kind, config)]
        recurrent = config.get("layer", entry)["config"] if kind == "Bidirectional" else config
        if recurrent.get("time_major"):
            return [_time_major(self._steps(_batch_major(entry))[0], recurrent["return_sequences"])]
        if config.get("causal"):
            attention = self._maker.layer(kind, {**config, "causal": False})
            return [lambda x, **options: attention(x, **{**options, "use_causal_mask": True})]
        layer = self._maker.layer(kind, config)
        if isinstance(layer, layers.Activation) and layer.activation is keras.activations.hard_sigmoid:
            scaling = layers.Rescaling(HARD_SIGMOID_RATIO, name=f"{layer.name}_slope", dtype=layer.dtype_policy)
            return [scaling, layer]
        return [layer]

    def _wrapped(self, entry: Config) -> keras.Layer:
        steps = self._steps(entry)
        if not all(isinstance(step, keras.Layer) for step in steps):
            raise refusal(entry["class_name"], entry["config"], "is no layer in Keras 3, so none can wrap it")
        return steps[0] if len(steps) == 1 else keras.Sequential(steps)


def _input(config: Config) -> keras.KerasTensor:
    return keras.Input(
        batch_shape=tuple(config["batch_input_shape"]),
        dtype=config.get("input_dtype") or config.get("dtype"),
        sparse=config.get("sparse"),
        name=name(config.get("name")),
    )


def _call(step: Step, x: Any, options: Config) -> Any:
    if isinstance(step, layers.RNN | layers.Bidirectional) and isinstance(x, list):
        x, options = x[0], {**options, "initial_state": x[1:]}
    return step(x, **options)


def _time_major(layer: Step, sequences: bool) -> Step:
    def call(x: Any, **options: Any) -> Any:
        first, *states = x if isinstance(x, list) else [x]
        first = ops.swapaxes(first, 0, 1)
        y, *states = keras.tree.flatten(_call(layer, [first, *states] if states else first, options))
        y = ops.swapaxes(y, 0, 1) if sequences else y
        return [y, *states] if states else y

    return call


def _batch_major(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: key != "time_major" and _batch_major(item) for key, item in value.items()}


def _is_reference(value: Any, entries: Mapping[str, Any]) -> bool:
    """[layer, call, output], and perhaps the keyword arguments of the call that takes it."""
    if not isinstance(value, list) or len(value) not in (3, 4) or not isinstance(value[0], str):
        return False
    return (value[0] in entries or value[0] == _CONSTANT) and isinstance(value[1], int)


def _references(value: Any, entries: Mapping[str, Any], constants: bool = False) -> Iterator[list[Any]]:
    if _is_reference(value, entries):
        yield from [value] * (constants or value[0] != _CONSTANT)
        value = value[3:]
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item, entries, constants)


def _options(node: Any, entries: Mapping[str, Any]) -> Config:
    first = next(_references(node, entries, constants=True))
    return first[3] if len(first) == 4 and first[3] else {}


def _unwrapped(value: Any) -> Any:
    is_one = isinstance(value, list) and len(value) == 1 and keras.backend.is_keras_tensor(value[0])
    return value[0] if is_one else value
