"""A model's variables by path: from `get_state_tree`, or from Keras's Orbax callback."""

import collections
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import limits
from keras_fusednorm.weights.contents import (
    Contents,
    Names,
    SavedLayer,
    SavedOptimizer,
    Stored,
    grouped,
    leaf,
    natural_order,
    parent,
)
from keras_fusednorm.weights.readers import cells, configs
from keras_fusednorm.weights.readers.damage import as_damage, needs

_WEIGHTS, _OPTIMIZER = ("trainable_variables", "non_trainable_variables"), "optimizer_variables"
_NOT_WEIGHTS = ("seed_generator_state", "rnn_state")
_CELL_ROLES = ("kernel", "recurrent_kernel", "bias")


def is_one(saved: Mapping[str, Any]) -> bool:
    return any(isinstance(saved.get(part), Mapping) for part in _WEIGHTS)


def read(tree: Mapping[str, Any]) -> Contents:
    return _contents("keras3-state-tree", tree, lambda: tree)


def read_orbax(folder: Path) -> Contents:
    with needs("orbax"):
        from orbax.checkpoint import v1 as orbax
    folder = folder.resolve()
    described = orbax.checkpointables_metadata(folder).metadata
    tree = described.get("pytree")
    if not isinstance(tree, Mapping) or not is_one(tree):
        raise CheckpointError("It is an Orbax checkpoint, but not of a Keras model.")

    @functools.cache
    def load() -> Any:
        # Arrays that JAX saved would otherwise ask for the devices that they were on.
        wanted = keras.tree.map_structure(lambda x: np.ndarray if hasattr(x, "shape") else x, tree)
        with as_damage("Its values cannot be read"):
            return orbax.load_checkpointables(folder, {"pytree": wanted})["pytree"]

    contents = _contents("keras3-orbax", tree, load)
    if "model_config" in described:
        text = orbax.load_checkpointables(folder, {"model_config": None})["model_config"]["config"]
        _annotate(contents.layers, configs.Catalog(limits.parse_config(text), (3,)))
    return contents


def _contents(kind: str, described: Mapping[str, Any], load: Callable[[], Any]) -> Contents:
    """The leaves of `described` have the shapes, and `load` gives the same tree with values."""

    def read_one(place: Names) -> np.ndarray:
        value = functools.reduce(operator.getitem, place, load())
        return keras.ops.convert_to_numpy(value) if hasattr(value, "detach") else np.asarray(value)

    parts: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
    for place, value in _leaves(described, ()):
        parts[place[0]]["/".join(place[1:])] = Stored(
            keys=("/".join(place),),
            shape=tuple(getattr(value, "shape", ())),
            read=functools.partial(read_one, place),
            is_float="float" in str(getattr(value, "dtype", type(value))),
        )
    shapes = {stored.keys[0]: stored.shape for part in parts.values() for stored in part.values()}
    limits.check_tensors(shapes)

    weights = {path: stored for part in _WEIGHTS for path, stored in parts[part].items()}
    owners = grouped((path for path in weights if leaf(path) not in _NOT_WEIGHTS), parent)
    layers = []
    for owner in sorted(owners, key=lambda path: natural_order(path.replace("/forward_", "/a_"))):
        own = {leaf(path): weights[path] for path in sorted(owners[owner], key=_place_in_cell)}
        layers.append(layer := cells.by_name_scope(owner, own))
        layer.order = "automatic"
    state = parts[_OPTIMIZER]
    optimizers = [SavedOptimizer(list(state.values()), by_path=state)] if state else []
    return Contents(kind, layers, list(shapes), optimizers, keras_version=(3,))


def _leaves(tree: Any, place: Names) -> Iterator[tuple[Names, Any]]:
    limits.check_nesting(len(place))
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _leaves(value, (*place, key))
    else:
        yield place, tree


def _place_in_cell(path: str) -> int:
    """JAX and Orbax sort a tree's keys, so their order says nothing."""
    return _CELL_ROLES.index(leaf(path)) if leaf(path) in _CELL_ROLES else len(_CELL_ROLES)


def _annotate(layers: list[SavedLayer], catalog: configs.Catalog) -> None:
    """A path has the names of some of the layers around it, and each name is a single layer's."""
    by_name = grouped((entry for entry in catalog.entries if entry.names), lambda e: e.names[-1])
    for layer in layers:
        known = [name for name in layer.names if len(by_name.get(name, ())) == 1]
        if known:
            catalog.annotate(layer, by_name[known[-1]][0], is_part=known[-1] != layer.name)
    # Only among the parts of one custom layer does the config leave the order open.
    places = {(layer.position, layer.name) for layer in layers}
    is_alone = collections.Counter(position for position, _ in places)
    layers.sort(key=lambda layer: layer.position or 0)
    for layer in layers:
        if layer.position is not None and is_alone[layer.position] == 1:
            layer.order = "model"
