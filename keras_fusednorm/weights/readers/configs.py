"""What the config in a file says of its layers: their order, their wiring and their settings."""

import collections
import dataclasses
import itertools
from collections.abc import Container, Iterator
from typing import Any

from keras_fusednorm.weights import old_spellings
from keras_fusednorm.weights.contents import Names, SavedLayer
from keras_fusednorm.weights.old_spellings import Config
from keras_fusednorm.weights.wiring import CODE, OUTPUT, WRAPPERS, Call

_Ends = tuple[Call, Call]  # The call that takes a layer's input, and the one that gives its output.


def members(model: Any) -> list[Config] | None:
    """The entries of a model's layers, or None if this is no model. Early ones are a bare list."""
    config = model.get("config")
    found = config.get("layers") if isinstance(config, dict) else config
    is_entries = isinstance(found, list) and all(
        isinstance(e, dict) and "config" in e for e in found
    )
    return found if is_entries else None


def name_of(entry: Any) -> str:
    config = entry.get("config")
    return str((isinstance(config, dict) and config.get("name")) or entry.get("name") or "")


def key_of(entry: Config) -> str:
    """The name by which a graph refers to a layer."""
    return entry.get("name") or name_of(entry)


def is_reference(value: Any, keys: Container[str]) -> bool:
    """[layer, call, output], and perhaps the keyword arguments of the call that takes it."""
    if not isinstance(value, list) or len(value) not in (3, 4) or not isinstance(value[0], str):
        return False
    return value[0] in keys and isinstance(value[1], int)


def references(value: Any, keys: Container[str]) -> Iterator[list[Any]]:
    if is_reference(value, keys):
        yield value
        value = value[3:]
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from references(item, keys)


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One of a config's innermost layers."""

    names: Names
    position: int
    call: Call

    @property
    def is_packed(self) -> bool:
        """Whether it is one of this package's recurrent layers, alone or in a `Bidirectional`."""
        inner = self.call.get("layer")
        return _is_packed(inner["config"] if isinstance(inner, dict) else self.call.config)


def _is_packed(config: Container[str]) -> bool:
    """Such a layer goes by its twin's class name, but has a config of its own."""
    return all(key in config for key in ("units", "num_layers", "bidirectional", "engine"))


class Catalog:
    """The innermost layers of a config, in the model's order. A lone layer has no names."""

    def __init__(self, config: Any, keras_version: tuple[int, ...]) -> None:
        self.entries: list[Entry] = []
        self._version = keras_version
        self._cells: collections.Counter[tuple[Entry, bool]] = collections.Counter()
        if config:
            self._add(old_spellings.decode(config), (), is_outermost=True)
        self.by_names = {entry.names: entry for entry in self.entries}

    def annotate(self, layer: SavedLayer, entry: Entry, is_part: bool = False) -> None:
        """Tells a saved layer what the entry says of it. It has no settings for a sublayer."""
        layer.position, layer.was_trainable = entry.position, entry.call.get("trainable")
        if is_part and not (layer.recurrent and entry.is_packed):
            return
        if layer.recurrent:
            level = self._cells[entry, layer.backward]
            self._cells[entry, layer.backward] += 1
            layer.kind, recorded = self._of_cell(entry.call, layer.backward, level)
        else:
            layer.kind, layer.call, recorded = entry.call.kind, entry.call, dict(entry.call.config)
        # Shapes are surer than a config about the kind of a GRU.
        told = {key: value for key, value in layer.settings.items() if key == "reset_after"}
        layer.settings = layer.settings | recorded | told

    def _modern(self, entry: Config) -> tuple[str, Config]:
        kind, config = str(entry.get("class_name")), entry.get("config")
        config = config if isinstance(config, dict) else {}
        kind = kind.rpartition(">")[2]
        return (
            old_spellings.modern(kind, config, self._version)
            if self._version < (3,)
            else (kind, config)
        )

    def _of_cell(self, call: Call, backward: bool, level: int) -> tuple[str, Config]:
        kind, config, own_half = call.kind, dict(call.config), None
        settings = {"merge_mode": config.get("merge_mode", "concat")} if backward else {}
        if kind == "Bidirectional" and not _is_packed(config):
            own_half = backward and config.get("backward_layer")
            kind, config = self._modern(own_half or config["layer"])
        if "go_backwards" in config:
            settings["reverses"] = bool(config["go_backwards"]) != bool(own_half)
        if isinstance(config.get("cell"), dict):
            kind, config = self._modern(config["cell"])
        if kind == "StackedRNNCells":
            kind, config = self._modern(config["cells"][level % len(config["cells"])])
            settings |= {"reverses": False} if level else {}
        return kind, config | settings

    def _add(self, entry: Config, names: Names, is_outermost: bool = False) -> _Ends:
        while entry.get("class_name") in WRAPPERS:
            entry = entry["config"]["layer"]
            names = (*names, name_of(entry))
        if (inner := members(entry)) is None:
            kind, config = self._modern(entry)
            kind = "Identity" if kind == "InputLayer" else kind
            call = Call(kind, config=config, is_old=self._version < (3,))
            self.entries.append(Entry(names, len(self.entries), call))
            return call, call
        ends = [self._add(each, (*names, name_of(each))) for each in inner]
        if "input_layers" in entry["config"]:
            inputs, outputs = _wire(entry["config"], dict(zip(map(key_of, inner), ends)))
        elif entry.get("class_name") == "Sequential" and ends:
            for (_, before), (after, _) in itertools.pairwise(ends):
                after.read(before)
            inputs, outputs = [ends[0][0]], [ends[-1][1]]
        else:
            inputs, outputs = [], []
        tail = Call(OUTPUT if is_outermost else "Identity" if len(outputs) == 1 else CODE)
        for output in outputs:
            tail.read(output)
        return inputs[0] if len(inputs) == 1 else Call(CODE), tail


def _wire(config: Config, ends: dict[str, _Ends]) -> tuple[list[Call], list[Call]]:
    """Connects a graph's layers, and gives its inputs and its outputs."""

    def calls_in(value: Any) -> list[Call]:
        return [ends[reference[0]][1] for reference in references(value, ends)]

    for entry in config["layers"]:
        reader, nodes = ends[key_of(entry)][0], entry.get("inbound_nodes") or []
        for source in calls_in(nodes):
            reader.read(source)
        if nodes and isinstance(nodes[0], dict):
            reader.residual = next(iter(calls_in(nodes[0].get("kwargs", {}).get("residual"))), None)
    return calls_in(config["input_layers"]), calls_in(config["output_layers"])
