"""The `.h5` files of Keras 1 and Keras 2, with or without their model."""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import (
    Contents,
    Names,
    SavedLayer,
    Stored,
    grouped,
    leaf,
    natural_order,
    parent,
)
from keras_fusednorm.weights.readers import cells, configs, keras1
from keras_fusednorm.weights.readers.hdf5 import text

_Entries = list[tuple[Names, dict[str, Any]]]


def read(file: h5py.File, tensors: dict[str, Stored]) -> Contents | None:
    """None if the file is of another format."""
    prefix = "model_weights/" * ("model_weights" in file)
    root = file[prefix or "/"]
    if not {"layer_names", "layer_names0"} & set(root.attrs):
        return None
    # HDF5 lists alphabetically, so the order has to come from the attributes.
    groups = {}
    for name in (
        *_listed(root, "layer_names"),
        *["top_level_model_weights"] * ("top_level_model_weights" in root),
    ):
        if name not in root:
            raise CheckpointError(f"The file is damaged: it lists a layer {name!r} that it lacks.")
        keys = {
            weight: f"{prefix}{name}/{weight}" for weight in _listed(root[name], "weight_names")
        }
        if absent := [key for key in keys.values() if key not in tensors]:
            raise CheckpointError(f"The file is damaged: it lists {absent[0]!r}, but lacks it.")
        groups[name] = {weight: tensors[key] for weight, key in keys.items()}

    facts = {key: text(value) for key, value in (*file.attrs.items(), *root.attrs.items())}
    weights = [weight for group in groups.values() for weight in group]
    version = int(
        facts.get("keras_version", "1" if any(map(keras1.split_name, weights)) else "2")[0]
    )
    config = json.loads(facts["model_config"]) if "model_config" in facts else None
    contents = Contents(
        "keras1-h5" if version < 2 else "keras2-h5",
        [],
        list(tensors),
        has_old_optimizer="optimizer_weights" in file,
        model_config=config,
        keras_version=version,
    )
    entries = grouped(configs.layers_of(config or {}), lambda item: item[0][0])
    for name, group in groups.items():
        contents.layers += _layers(name, group, entries.get(name, []), version)

    has_suffix = any(":" in weight for weight in weights)
    backend = facts.get("backend", "tensorflow" if has_suffix or version > 1 else "theano")
    for layer in contents.layers:
        layer.flipped = backend == "theano"
    if "backend" not in facts and version < 2 and any(len(t.shape) > 2 for t in tensors.values()):
        contents.notes.append(
            "The file does not name its back end, and Theano's convolution kernels need a flip. "
            + ('Its names end in ":0", so it was taken for TensorFlow\'s.' if has_suffix else
               'Its names lack ":0", so it was taken for Theano\'s.')
        )  # fmt: skip
    return contents


def _listed(group: h5py.Group, attribute: str) -> list[str]:
    """A list that Keras 2 cut into numbered attributes if it was long."""
    parts = sorted(
        (a for a in group.attrs if re.fullmatch(rf"{attribute}\d*", a)), key=natural_order
    )
    return [text(name) for part in parts for name in np.atleast_1d(group.attrs[part])]


def _layers(
    name: str, group: dict[str, Stored], entries: _Entries, version: int
) -> list[SavedLayer]:
    """The layers in one group. A nested model is one group, with its frozen weights last."""
    is_keras1 = version < 2 and all(map(keras1.split_name, group))
    owners = _by_owner(group, is_keras1)
    nested = len({_split_direction(owner)[0] for owner in owners}) > 1
    by_name = grouped(enumerate(entries), lambda item: item[1][0][-1])
    for level in (2, 3):  # Weights go by a wrapper's name, where it has made them.
        by_name = grouped(enumerate(entries), lambda item, n=level: item[1][0][-n:][0]) | by_name  # type: ignore[misc]
    layers, places = [], {}
    counts: dict[int | None, Iterator[int]] = collections.defaultdict(itertools.count)
    for owner, weights in owners.items():
        weights, conversion = (
            keras1.convert(weights) if is_keras1 else cells.from_keras2(weights) or (weights, "")
        )
        (inner, backward), recurrent = _split_direction(owner), "recurrent_kernel" in weights
        inner = "" if f"/{name}".endswith(f"/{inner}") else inner.removeprefix(f"{name}/")
        place, names, entry = _entry(inner, by_name, entries) or (None, (name, inner), None)
        if entry and "vector_u" in weights:  # They are the wrapper's.
            names = names[:-1]
        path = name if len(owners) == 1 else f"{name}/{owner.removeprefix(name + '/')}"
        layer = SavedLayer(
            path,
            name if nested else "",
            weights,
            tuple(filter(None, names)) if nested or entry else (name,),
            recurrent=recurrent,
            backward=recurrent and backward,
            conversion=conversion,
            dialect="keras1" if is_keras1 else "",
            settings=configs.settings_of(entry, backward, next(counts[place]), version)
            if entry
            else {},
        )
        layers.append(layer)
        places[layer] = place
    if None not in places.values():
        return sorted(layers, key=lambda layer: places[layer] or 0)
    for layer in layers if nested else ():
        layer.order = "trainable"
    return layers


def _entry(owner: str, by_name: dict[str, Any], entries: _Entries) -> tuple[int, Names, Any] | None:
    """The place, the names and the config of the layer whose weights have this name scope."""
    parts = owner.split("/") if owner else []
    if len(entries) == 1:
        names, entry = entries[0]
        return 0, (*names, *(part for part in parts if part not in names)), entry
    for end in range(len(parts), 0, -1):
        for start in range(end):
            found = by_name.get("/".join(parts[start:end]), [])
            if len(found) > 1:
                found = [item for item in found if set(parts[:start]) & set(item[1][0])]
            if len(found) == 1:
                place, (names, entry) = found[0]
                return place, (*names, *(part for part in parts[end:] if part not in names)), entry
    return None


def _by_owner(group: dict[str, Stored], is_keras1: bool) -> dict[str, dict[str, Stored]]:
    owners: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
    for name, stored in group.items():
        old = keras1.split_name(name) if is_keras1 else None
        owner, role = old or (parent(name), leaf(name).partition(":")[0])
        while role in owners[owner]:  # Sublayers without name scopes.
            owner += "_"
        owners[owner][role] = stored
    return dict(part for item in owners.items() for part in _without_wrapper(*item))


def _without_wrapper(
    owner: str, weights: dict[str, Stored]
) -> Iterator[tuple[str, dict[str, Stored]]]:
    """In Keras 3, spectral normalization holds the kernel, and the layer inside it the rest."""
    if "vector_u" in weights and "bias" in weights:
        yield f"{owner}_", {"bias": weights.pop("bias")}
    yield owner, weights


def _split_direction(owner: str) -> tuple[str, bool]:
    """The layer that a weight's name scope belongs to, and whether it is its backward half."""
    layer = re.sub(r"(/[^/]*(lstm|gru|rnn)_cell[^/]*)+$", "", owner)
    half = re.search(r"(^|/)(forward|backward)_[^/]+$", layer)
    return (layer[: half.start()], half[2] == "backward") if half else (layer, False)
