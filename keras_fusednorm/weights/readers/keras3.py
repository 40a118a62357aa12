"""Keras 3's `.weights.h5`, alone, in shards or inside a `.keras` file."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import h5py

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import (
    Contents,
    Names,
    SavedLayer,
    SavedOptimizer,
    Stored,
    leaf,
    natural_order,
    parent,
    without_numbers,
)
from keras_fusednorm.weights.readers import configs
from keras_fusednorm.weights.readers.hdf5 import text

_CELL = re.compile(r"((/|^)((forward|backward)_layer|cell|cells/[^/]+))+$")
_NOT_A_LAYER = re.compile(r"(^|/)(optimizer|_?metrics|_compile_metrics|_loss_tracker)(/|$)")


def read(files: Sequence[h5py.File], tensors: dict[str, Stored], config: Any) -> Contents:
    groups: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
    for key in sorted(tensors, key=lambda k: natural_order(k.replace("forward_", "a_"))):
        if leaf(parent(key)) == "vars":
            groups[parent(parent(key))][leaf(key)] = tensors[key]
    if "vars" not in files[0] and not groups:
        raise CheckpointError("It is an HDF5 file, but holds no Keras weights.")

    def name_of(path: str) -> str:
        found = (file.get(f"{path}/vars".lstrip("/")) for file in files)
        return next(
            (text(g.attrs["name"]) for g in found if g is not None and "name" in g.attrs), ""
        )

    def names_of(path: str) -> Names:
        outer = names_of(parent(path)) if parent(path) else ()
        return (*outer, name) if (name := name_of(path)) else outer

    entries = dict(configs.layers_of(config or {}))
    counts: dict[Names, Iterator[int]] = collections.defaultdict(itertools.count)
    contents = Contents("keras3-h5", [], list(tensors), model_config=config, keras_version=3)
    for path, weights in groups.items():
        if path == "optimizer":
            contents.optimizers.append(SavedOptimizer(list(weights.values()), name_of(path)))
        if _NOT_A_LAYER.search(path):
            continue
        owner, backward = _CELL.sub("", path), "backward_layer" in path.split("/")
        scope = parent(parent(owner)) if leaf(parent(owner)) == "layers" else owner
        names, series = names_of(owner), without_numbers(path)
        settings = (
            configs.settings_of(entries[names], backward, next(counts[names]), 3)
            if names in entries
            else {}
        )
        contents.layers.append(
            SavedLayer(
                path, scope, weights, names, series, owner != path, backward, settings=settings
            )
        )
    return contents
