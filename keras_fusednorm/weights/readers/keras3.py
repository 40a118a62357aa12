"""The `.weights.h5` of Keras 3 and of late Keras 2: alone, in shards or inside a `.keras` file."""

import collections
import functools
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import keras

from keras_fusednorm import _keras_internals as internals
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
    version_of,
    without_numbers,
)
from keras_fusednorm.weights.readers import configs, hdf5
from keras_fusednorm.weights.wiring import WRAPPERS

WEIGHTS = "model.weights.h5"  # In a `.keras` file.
_CELL = re.compile(r"((/|^)((forward|backward)_layer|cell|cells/[^/]+))+$")
_NOT_A_LAYER = re.compile(
    r"(^|/)(optimizer|_?metrics|_compile_metrics|_loss_tracker|_lookup_layer)(/|$)"
)
_VOCABULARY = re.compile(r"assets/(.+)/vocabulary\.txt")
_OLD_LAYERS = "_layer_checkpoint_dependencies"  # What Keras 2.12 and 2.13 called `layers`.
_PROJECTIONS = {
    "query_dense": "query",
    "key_dense": "key",
    "value_dense": "value",
    "output_dense": "attention_output",
}


def read_archive(archive: zipfile.ZipFile, weights: h5py.File) -> Contents:
    metadata = limits.parse_config(member(archive, "metadata.json", limits.CONFIG_BYTES).read())
    config = limits.parse_config(member(archive, "config.json", limits.CONFIG_BYTES).read())
    contents = read([weights], config, version_of(metadata["keras_version"]))
    for match in filter(None, map(_VOCABULARY.fullmatch, archive.namelist())):
        contents.vocabularies[_modern(match[1])] = member(archive, match[0]).read()
    return contents


def member(archive: zipfile.ZipFile, name: str, limit: int | None = None) -> io.BytesIO:
    """In memory, since each step back in a zip's member would read it again from its start."""
    info = archive.getinfo(name)
    limit = limit or info.compress_size * limits.COMPRESSION
    limits.check(f"too many bytes in {name!r}", info.file_size, limit)
    return io.BytesIO(archive.read(info))


def read(files: Sequence[h5py.File], config: Any = None, version: tuple[int, ...] = ()) -> Contents:
    tensors = hdf5.tensors(files)
    groups: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
    for key in sorted(tensors, key=lambda k: natural_order(_modern(k).replace("forward_", "a_"))):
        if leaf(parent(path := _modern(key))) == "vars":
            groups[parent(parent(path))][leaf(path)] = tensors[key]
    if "vars" not in files[0] and not groups:
        raise CheckpointError("It is an HDF5 file, but holds no Keras weights.")

    # Only Keras 3 records names beside the weights, and its first releases did not.
    recorded = {_modern(path): name for file in files for path, name in _recorded_names(file)}
    if not version and (recorded or any(_OLD_LAYERS in key for key in tensors)):
        version = (3,) if recorded else (2, 12)
    own_names = recorded or dict(_names_by_class(config or {}, "", _children(files[0])))
    is_old = (0,) < version < (3,)
    contents = Contents(
        "keras2-archive" if is_old else "keras3-h5",
        [],
        list(tensors),
        has_old_optimizer=is_old and "optimizer" in groups,
        model_config=config,
        keras_version=version,
    )

    def names_of(path: str) -> Names:
        outer = names_of(parent(path)) if parent(path) else ()
        name = own_names.get(path) or _PROJECTIONS.get(leaf(path))
        return (*outer, name) if name else outer

    catalog = configs.Catalog(config, version)
    for path, weights in groups.items():
        if path == "optimizer" and not is_old:
            contents.optimizers.append(
                SavedOptimizer(list(weights.values()), recorded.get(path, ""))
            )
        if _NOT_A_LAYER.search(path):
            continue
        owner = _CELL.sub("", path)
        layer = _layer(path, owner, weights, names_of(owner), is_old)
        ends = (layer.names[:end] for end in range(len(layer.names), 0, -1))
        if entry := next(filter(None, map(catalog.by_names.get, ends)), None):
            is_part = entry.names != layer.names or not own_names.get(owner)
            catalog.annotate(layer, entry, is_part)
        contents.layers.append(layer)
    return contents


def _layer(
    path: str, owner: str, weights: dict[str, Stored], names: Names, is_old: bool
) -> SavedLayer:
    is_listed = leaf(parent(owner)) == "layers"
    return SavedLayer(
        path,
        parent(parent(owner)) if is_listed else owner,
        weights,
        names,
        series=without_numbers(path),
        recurrent=owner != path,
        backward="backward_layer" in path.split("/"),
        is_old=is_old,
        kind=_stock_classes().get(re.sub(r"_\d+$", "", leaf(owner)), "") if is_listed else "",
        holder=None if is_listed else parent(owner),
    )


@functools.cache
def _stock_classes() -> dict[str, str]:
    return {internals.snake_case(name): name for name in vars(keras.layers) if name[0].isupper()}


def _modern(path: str) -> str:
    """As today's Keras spells it. Keras 2 on Windows joined the parts with backslashes."""
    path = path.replace("\\", "/").replace(_OLD_LAYERS, "layers")
    return re.sub(rf"(^|/)_({'|'.join(_PROJECTIONS)})", r"\1\2", path)


def _recorded_names(file: h5py.File) -> Iterator[tuple[str, str]]:
    for key in hdf5.keys(file):
        if leaf(key) == "vars" and (name := file[key].attrs.get("name")) is not None:
            yield parent(key), hdf5.text(name)


def _children(file: h5py.File) -> dict[str, list[str]]:
    paths = (parent(key) for key in map(_modern, hdf5.keys(file)) if leaf(key) == "vars")
    return grouped(sorted(paths, key=natural_order), parent)


def _names_by_class(
    model: Any, path: str, children: dict[str, list[str]]
) -> Iterator[tuple[str, str]]:
    """A layer's group is called after its class, and numbered in the order of the config."""
    folder = f"{path}/layers".lstrip("/")
    present = grouped(children.get(folder, ()), lambda child: re.sub(r"_\d+$", "", leaf(child)))
    by_class = grouped(
        configs.members(model) or (),
        lambda entry: internals.snake_case(entry["class_name"].rpartition(">")[2]),
    )
    for kind, entries in by_class.items():
        places = present.get(kind, [])
        if len(places) != len(entries):  # A shared layer is saved only where it comes first.
            places = [f"{folder}/{kind}{f'_{i}' * bool(i)}" for i in range(len(entries))]
        for place, entry in zip(places, entries):
            yield place, configs.name_of(entry)
            while entry["class_name"] in WRAPPERS:
                place, entry = f"{place}/layer", entry["config"]["layer"]
                yield place, configs.name_of(entry)
            yield from _names_by_class(entry, place, children)
