"""The `.h5` files of Keras 1 and Keras 2, with or without their model."""

import collections
import re
from collections.abc import Iterator

import h5py
import numpy as np

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import limits
from keras_fusednorm.weights.contents import (
    Contents,
    Names,
    SavedLayer,
    Stored,
    grouped,
    leaf,
    natural_order,
    parent,
    version_of,
)
from keras_fusednorm.weights.readers import cells, configs, hdf5, keras1
from keras_fusednorm.weights.readers.hdf5 import text

_LISTS = {"layer_names", "layer_names0"}
_NUMBERED_ROLE = re.compile(r"(kernel|recurrent_kernel|bias)_(\d+)")


def read(file: h5py.File) -> Contents | None:
    """None if the file is of another format."""
    if "model_weights" not in list(file) and not _LISTS & set(file.attrs):
        return None
    tensors = hdf5.tensors([file])
    prefix = "model_weights/" * ("model_weights" in file)
    root = file[prefix or "/"]
    if not _LISTS & set(root.attrs):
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
    stated = facts.get("keras_version", "1" if any(map(keras1.split_name, weights)) else "2")
    version = version_of(stated)
    config = limits.parse_config(facts["model_config"]) if "model_config" in facts else None
    # TensorFlow ends the name of each variable in ":0", and Theano never does.
    has_suffix = any(":" in weight for weight in weights)
    backend = facts.get("backend", "tensorflow" if has_suffix or version >= (2,) else "theano")
    contents = Contents(
        "keras1-h5" if version < (2,) else "keras2-h5",
        [],
        list(tensors),
        has_old_optimizer="optimizer_weights" in file,
        model_config=config,
        keras_version=version,
        is_tf_keras=stated.endswith("-tf"),
        in_theano=backend == "theano",
    )
    catalog = configs.Catalog(config, version)
    entries = grouped(
        (entry for entry in catalog.entries if entry.names), lambda entry: entry.names[0]
    )
    for name, group in groups.items():
        contents.layers += _layers(name, group, catalog, entries.get(name, []), version)
    for layer in contents.layers:
        layer.flipped, layer.is_old = contents.in_theano, version < (3,)
    if (
        "backend" not in facts
        and version < (2,)
        and any(len(t.shape) > 2 for t in tensors.values())
    ):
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
    name: str,
    group: dict[str, Stored],
    catalog: configs.Catalog,
    entries: list[configs.Entry],
    version: tuple[int, ...],
) -> list[SavedLayer]:
    """The layers in one group. A nested model is one group, with its frozen weights last."""
    is_keras1 = version < (2,) and all(map(keras1.split_name, group))
    owners = _by_owner(group, is_keras1)
    nested = len({_split_direction(owner)[0] for owner in owners}) > 1
    by_name = grouped(entries, lambda entry: entry.names[-1])
    for level in (2, 3):  # Weights go by a wrapper's name, where it has made them.
        by_name = grouped(entries, lambda entry, n=level: entry.names[-n:][0]) | by_name  # type: ignore[misc]
    layers = []
    for owner, weights in owners.items():
        from_cudnn = None if is_keras1 else cells.from_keras2(weights)
        weights, conversion = keras1.convert(weights) if is_keras1 else from_cudnn or (weights, "")
        (inner, backward), recurrent = _split_direction(owner), "recurrent_kernel" in weights
        inner = "" if f"/{name}".endswith(f"/{inner}") else inner.removeprefix(f"{name}/")
        entry, parts = _entry(inner, by_name, entries)
        names = (*entry.names, *parts) if entry else (name, inner)
        if entry and "vector_u" in weights:  # They are the wrapper's.
            names = names[:-1]
        layer = SavedLayer(
            name if len(owners) == 1 else f"{name}/{owner.removeprefix(name + '/')}",
            name if nested else "",
            weights,
            tuple(filter(None, names)) if nested or entry else (name,),
            recurrent=recurrent,
            backward=recurrent and backward,
            conversion=conversion,
            dialect="keras1" if is_keras1 else "",
            settings=dict(cells.STANDARD_GATES) if from_cudnn else {},
        )
        if entry:
            # A name scope may have more parts than the layer has sublayers.
            is_part = "vector_u" in weights or (bool(parts) and not recurrent and nested)
            catalog.annotate(layer, entry, is_part)
        layers.append(layer)
    if all(layer.position is not None for layer in layers):
        return sorted(layers, key=lambda layer: layer.position or 0)
    for layer in layers if nested else ():
        layer.order = "trainable"
    return layers


def _entry(
    owner: str, by_name: dict[str, list[configs.Entry]], entries: list[configs.Entry]
) -> tuple[configs.Entry | None, Names]:
    """The layer whose weights have this name scope, and the parts of the scope inside it."""
    parts = owner.split("/") if owner else []
    if len(entries) == 1:
        return entries[0], tuple(part for part in parts if part not in entries[0].names)
    for end in range(len(parts), 0, -1):
        for start in range(end):
            found = by_name.get("/".join(parts[start:end]), [])
            if len(found) > 1:
                found = [entry for entry in found if set(parts[:start]) & set(entry.names)]
            if len(found) == 1:
                return found[0], tuple(part for part in parts[end:] if part not in found[0].names)
    return None, ()


def _by_owner(group: dict[str, Stored], is_keras1: bool) -> dict[str, dict[str, Stored]]:
    owners: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
    for name, stored in group.items():
        old = keras1.split_name(name) if is_keras1 else None
        owner, role = old or (parent(name), leaf(name).partition(":")[0])
        # The cells of a stack share one name scope, and so have `kernel_1` after `kernel`.
        repeated = _NUMBERED_ROLE.fullmatch(role)
        if repeated and "recurrent_kernel" in owners.get(owner, ()):
            owner, role = f"{owner}/rnn_cell_{repeated[2]}", repeated[1]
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
