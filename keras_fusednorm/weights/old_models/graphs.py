"""Wires an old model's layers together again."""

import collections
import functools
import graphlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import layers, ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import Contents, grouped
from keras_fusednorm.weights.doubts import Doubt
from keras_fusednorm.weights.old_models import emulation, operations
from keras_fusednorm.weights.old_models.emulation import Step
from keras_fusednorm.weights.old_models.layers import Maker, name
from keras_fusednorm.weights.old_spellings import Config, decode, refusal
from keras_fusednorm.weights.readers import configs

_CONSTANT = "_CONSTANT_VALUE"
_MASKED_STEPS = "at a masked step it repeated its last output, where Keras 3 gives zeros."


def rebuild(
    contents: Contents, custom_objects: Mapping[str, Any]
) -> tuple[keras.Model, list[Doubt]]:
    config = decode(contents.model_config)
    if configs.members(config) is None:
        raise CheckpointError(
            f"Its model is a {config['class_name']}, whose code it does not hold."
        )
    builder = _Builder(contents, custom_objects, _passes_masks_on(config))
    model = builder.model(config)
    if not model.built:
        raise CheckpointError("It does not record the shape of its model's input.")
    return model, builder.emulator.doubts


class _Builder:
    """With `flat`, it makes one Functional model, whose config says where each mask goes."""

    def __init__(self, contents: Contents, custom_objects: Mapping[str, Any], flat: bool) -> None:
        self.emulator = emulation.Emulator(contents, Maker(custom_objects, self._wrapped))
        self._custom, self._flat = custom_objects, flat
        self._repeats_masked_steps = flat and contents.has_early_semantics

    def model(self, entry: Config) -> keras.Model:
        title = name(configs.name_of(entry)) or None
        if "input_layers" in entry["config"]:
            inputs = _inputs(entry["config"])
            return keras.Model(inputs, self._graph(entry["config"])(inputs), name=title)
        first, steps = (configs.members(entry) or [])[0], self._chain(entry)
        if first["class_name"] == "Merge":  # Keras 1 joined whole models so.
            branches = [self.model(branch) for branch in first["config"]["layers"]]
            inputs = [keras.Input(batch_shape=branch.input_shape) for branch in branches]
            x = [branch(each) for branch, each in zip(branches, inputs)]
        else:
            inputs = x = _first_input(entry)
            if all(isinstance(s, keras.Layer) for s in steps) and (x is None or not self._flat):
                return keras.Sequential([x] * (x is not None) + steps, name=title)
        for step in steps:
            x = _call(step, x, {})
        return keras.Model(inputs, x, name=title)

    def _chain(self, sequential: Config) -> list[Step]:
        members = configs.members(sequential) or []
        return [s for e in members if e["class_name"] != "InputLayer" for s in self._steps(e)]

    def _graph(self, config: Config) -> Step:
        entries = {configs.key_of(entry): entry for entry in config["layers"]}
        nodes = {
            (key, i): node
            for key, e in entries.items()
            for i, node in enumerate(e["inbound_nodes"])
        }
        steps = {
            key: self._steps(e) for key, e in entries.items() if e["class_name"] != "InputLayer"
        }
        # Some releases count a nested model's own graph as its first call.
        used = grouped(
            _references([*nodes.values(), config["output_layers"]], entries), lambda r: r[0]
        )
        skipped = {key: min(reference[1] for reference in found) for key, found in used.items()}
        values: dict[tuple[str, int], list[Any]] = {}

        def node_of(reference: list[Any]) -> tuple[str, int]:
            return reference[0], reference[1] - skipped.get(reference[0], 0)

        def resolve(structure: Any) -> Any:
            return _replace(
                structure,
                entries,
                lambda r: r[2] if r[0] == _CONSTANT else values[node_of(r)][r[2]],
            )

        def run(inputs: Any, **_: Any) -> Any:
            given = keras.tree.flatten(_replace(config["input_layers"], entries, lambda r: r[0]))
            values.update({(key, 0): [x] for key, x in zip(given, keras.tree.flatten(inputs))})
            needs = {key: map(node_of, _references(node, entries)) for key, node in nodes.items()}
            for key in filter(nodes.__contains__, graphlib.TopologicalSorter(needs).static_order()):
                x, options = _unwrapped(resolve(nodes[key])), resolve(_options(nodes[key], entries))
                for step in steps[key[0]]:
                    x, options = _call(step, x, options), {}
                is_shape = isinstance(x, tuple) and not any(map(keras.backend.is_keras_tensor, x))
                values[key] = [x] if is_shape or x is None else keras.tree.flatten(x)
            return _unwrapped(resolve(config["output_layers"]))

        return run

    def _steps(self, entry: Config, is_wrapped: bool = False) -> list[Step]:
        kind, config = entry["class_name"], entry["config"]
        if kind != "Merge" and configs.members(entry) is not None:
            if not self._flat:
                return [self.model(entry)]
            return [self._graph(config)] if "input_layers" in config else self._chain(entry)
        if kind in operations.KINDS:
            return [self._custom.get(config["name"]) or operations.make(kind, config)]
        recurrent = config.get("layer", entry)["config"] if kind == "Bidirectional" else config
        if recurrent.get("time_major"):
            return [_time_major(self._steps(_batch_major(entry))[0], recurrent["return_sequences"])]
        if config.get("causal"):
            attention = self.emulator.steps(kind, {**config, "causal": False})[0]
            return [lambda x, **options: attention(x, **{**options, "use_causal_mask": True})]
        if (
            kind == "Bidirectional"
            and self._repeats_masked_steps
            and recurrent.get("return_sequences")
        ):
            if (
                not is_wrapped
                and not recurrent.get("go_backwards")
                and not recurrent.get("stateful")
            ):
                return [self._masked_bidirectional(config)]
            self.emulator.doubt("setting", config, _MASKED_STEPS)
        registered = entry.get("registered_name")
        return self.emulator.steps(registered if registered and ">" in registered else kind, config)

    def _masked_bidirectional(self, config: Config) -> Step:
        make = functools.cache(
            lambda mode: self.emulator.steps("Bidirectional", config | {"merge_mode": mode})[0]
        )
        mode = config.get("merge_mode", "concat")

        def step(x: Any, **options: Any) -> Any:
            mask = internals.mask_of(x[0] if isinstance(x, list) else x)
            has_state = isinstance(x, list) or options.get("initial_state") is not None
            if mask is not None and has_state:
                self.emulator.doubt("setting", config, _MASKED_STEPS)
            if mask is None or has_state:
                return _call(make(mode), x, options)
            forward, backward, *states = _call(make(None), x, options)
            y = emulation.repeat_masked_steps(forward, backward, mask, mode)
            return [*keras.tree.flatten(y), *states] if states else y

        return step

    def _wrapped(self, entry: Config) -> keras.Layer:
        steps = (
            self._steps(entry, is_wrapped=True)
            if configs.members(entry) is None
            else [self.model(entry)]
        )
        if not all(isinstance(step, keras.Layer) for step in steps):
            raise refusal(
                entry["class_name"], entry["config"], "is no layer in Keras 3, so none can wrap it"
            )
        return steps[0] if len(steps) == 1 else keras.Sequential(steps)


def _passes_masks_on(config: Config) -> bool:
    """Whether a mask may have to pass a layer that drops it in some releases of Keras 3."""
    text = repr(config)
    has_masks = "'mask_zero': True" in text or "'class_name': 'Masking'" in text
    return has_masks and ("'return_sequences': True" in text or "'TimeDistributed'" in text)


def _inputs(config: Config) -> Any:
    entries = {configs.key_of(entry): entry for entry in config["layers"]}
    return _unwrapped(
        _replace(config["input_layers"], entries, lambda r: _input(entries[r[0]]["config"]))
    )


def _first_input(entry: Config) -> Any:
    """A Sequential model's, which its first layer may have been given. None if none was."""
    config = entry["config"]
    if entry["class_name"] == "InputLayer":
        return _input(config)
    if "input_layers" in config:
        return _inputs(config)
    inner = next(iter(configs.members(entry) or ()), None)
    options = config if isinstance(config, dict) else {}
    if shape := options.get("batch_input_shape"):
        return _input({"batch_input_shape": shape, "dtype": options.get("input_dtype")})
    found = _first_input(inner) if (inner := inner or options.get("layer")) else None
    shape = options.get("build_input_shape") or (entry.get("build_config") or {}).get("input_shape")
    if found is None and shape:
        return _input({"batch_input_shape": shape})
    return found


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
    if isinstance(step, keras.Layer):
        options = _masks(step, x, options) | {k: v for k, v in options.items() if v is not None}
    y = step(x, **{key: value for key, value in options.items() if value is not None})
    keeps_steps = isinstance(step, layers.TimeDistributed) or getattr(
        step, "return_sequences", False
    )
    if keeps_steps and (mask := internals.mask_of(x)) is not None:
        for sequences in keras.tree.flatten(y)[
            : 2 if getattr(step, "merge_mode", "") is None else 1
        ]:
            internals.set_mask(sequences, mask)
    return y


def _masks(layer: keras.Layer, x: Any, options: Config) -> Config:
    """The masks that Keras would pass, as arguments, which a saved model keeps."""
    accepted = list(inspect.signature(layer.call).parameters)
    given = {"mask": x, f"{accepted[0]}_mask": x} | {f"{key}_mask": v for key, v in options.items()}
    masks = {
        key: keras.tree.map_structure(internals.mask_of, v)
        for key, v in given.items()
        if key in accepted
    }
    return {
        key: mask
        for key, mask in masks.items()
        if any(m is not None for m in keras.tree.flatten(mask))
    }


def _time_major(layer: Step, sequences: bool) -> Step:
    def call(x: Any, **options: Any) -> Any:
        first, *states = x if isinstance(x, list) else [x]
        first = ops.swapaxes(first, 0, 1)
        y, *states = keras.tree.flatten(
            _call(layer, [first, *states] if states else first, options)
        )
        y = ops.swapaxes(y, 0, 1) if sequences else y
        return [y, *states] if states else y

    return call


def _batch_major(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: key != "time_major" and _batch_major(item) for key, item in value.items()}


def _references(value: Any, entries: Mapping[str, Any]) -> list[list[Any]]:
    return [found for found in configs.references(value, _keys(entries)) if found[0] != _CONSTANT]


def _keys(entries: Mapping[str, Any]) -> Mapping[str, Any]:
    """A constant stands where a layer's name would."""
    return collections.ChainMap({_CONSTANT: None}, entries)  # type: ignore[arg-type]


def _replace(value: Any, entries: Mapping[str, Any], by: Callable[[list[Any]], Any]) -> Any:
    if configs.is_reference(value, _keys(entries)):
        return by(value)
    if isinstance(value, dict):
        return {key: _replace(item, entries, by) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_replace(item, entries, by) for item in value)
    return value


def _options(node: Any, entries: Mapping[str, Any]) -> Config:
    first = next(configs.references(node, _keys(entries)))
    return first[3] if len(first) == 4 and first[3] else {}


def _unwrapped(value: Any) -> Any:
    is_one = isinstance(value, list) and len(value) == 1 and keras.backend.is_keras_tensor(value[0])
    return value[0] if is_one else value
