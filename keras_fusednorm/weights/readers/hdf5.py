"""HDF5 files: Keras 2's `.h5`, and Keras 3's `.weights.h5`."""

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import ml_dtypes
import numpy as np

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import (
    Contents,
    SavedLayer,
    SavedOptimizer,
    Stored,
    leaf,
    natural_order,
    parent,
    without_numbers,
)
from keras_fusednorm.weights.readers import cells

_MAX_COMPRESSION = 1100  # A little more than gzip can reach.
_KERAS3_CELL = re.compile(r"((/|^)((forward|backward)_layer|cell|cells/[^/]+))+$")


def read(files: Sequence[h5py.File]) -> Contents:
    """`files` are the shards of one set of weights; most often there is one."""
    tensors = {key: tensor for file in files for key, tensor in _tensors(file)}
    root = files[0]
    for prefix, group in (("", root), ("model_weights/", root.get("model_weights"))):
        if group is not None and {"layer_names", "layer_names0"} & set(group.attrs):
            return Contents(
                "keras2-h5",
                list(_keras2_layers(group, prefix, tensors)),
                list(tensors),
                has_old_optimizer="optimizer_weights" in root,
                model_config=_text(root.attrs["model_config"])
                if "model_config" in root.attrs
                else None,
            )
    if "vars" not in root and not any(leaf(parent(key)) == "vars" for key in tensors):
        raise CheckpointError(f"{root.filename} is an HDF5 file, but holds no Keras weights.")
    return _keras3(files, tensors)


def _tensors(file: h5py.File) -> Iterator[tuple[str, Stored]]:
    """Every dataset. Nothing that points outside the file is followed."""
    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda key, link: links.append((key, link)))
    for key, link in links:
        if not isinstance(link, h5py.HardLink):
            raise CheckpointError(f"{key!r} is a link. Keras writes none, so it is not followed.")
    for key, _ in links:
        dataset = file[key]
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            continue
        if dataset.external or dataset.is_virtual:
            raise CheckpointError(f"{key!r} keeps its values in another file, which is not read.")
        bfloat16 = dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2
        if dataset.dtype.kind not in "fiub" and not bfloat16:
            continue
        stored = dataset.id.get_storage_size()
        if dataset.nbytes > stored * (_MAX_COMPRESSION if dataset.compression else 1):
            raise CheckpointError(
                f"The file is damaged: {key!r} declares shape {dataset.shape}, which takes "
                f"{dataset.nbytes:,} bytes, but holds {stored:,}."
            )
        yield key, Stored((key,), dataset.shape, functools.partial(_read, dataset, bfloat16))


def _read(dataset: h5py.Dataset, bfloat16: bool) -> np.ndarray:
    try:
        values = np.asarray(dataset[()])
    except OSError as error:
        raise CheckpointError(f"The file is damaged: {dataset.name!r} is unreadable.") from error
    return values.view(ml_dtypes.bfloat16) if bfloat16 else values


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _names(group: h5py.Group, attribute: str) -> list[str]:
    """A list that Keras 2 cut into numbered attributes if it was long."""
    parts = sorted(
        (a for a in group.attrs if re.fullmatch(rf"{attribute}\d*", a)), key=natural_order
    )
    return [_text(name) for part in parts for name in np.atleast_1d(group.attrs[part])]


def _keras2_layers(
    root: h5py.Group, prefix: str, tensors: dict[str, Stored]
) -> Iterator[SavedLayer]:
    # HDF5 lists alphabetically, so the order has to come from the attributes.
    for name in dict.fromkeys(
        [*_names(root, "layer_names"), *{"top_level_model_weights"} & set(root)]
    ):
        if name not in root:
            raise CheckpointError(f"The file is damaged: it lists a layer {name!r} that it lacks.")
        owners: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
        for weight in _names(root[name], "weight_names"):
            if (key := f"{prefix}{name}/{weight}") not in tensors:
                raise CheckpointError(f"The file is damaged: it lists {key!r}, but lacks it.")
            owner, role = parent(weight), leaf(weight).partition(":")[0]
            while role in owners[owner]:  # Sublayers without name scopes.
                owner += "_"
            owners[owner][role] = tensors[key]
        parts = {owner: _split_direction(owner) for owner in owners}
        nested = len({layer for layer, _ in parts.values()}) > 1
        for owner, weights in owners.items():
            (inner, backward), recurrent = parts[owner], "recurrent_kernel" in weights
            weights, conversion = cells.from_keras2(weights) or (weights, "")
            path = name if len(owners) == 1 else f"{name}/{owner.removeprefix(name + '/')}"
            scope, short = (name, leaf(inner)) if nested else ("", name)
            yield SavedLayer(
                path, scope, weights, short, "", recurrent, recurrent and backward, conversion
            )


def _split_direction(owner: str) -> tuple[str, bool]:
    """The layer that a weight's name scope belongs to, and whether it is its backward half."""
    layer = re.sub(r"/[^/]*(lstm|gru|rnn)_cell[^/]*$", "", owner)
    half = re.search(r"/(forward|backward)_[^/]+$", layer)
    return (layer[: half.start()], half[1] == "backward") if half else (layer, False)


def _keras3(files: Sequence[h5py.File], tensors: dict[str, Stored]) -> Contents:
    groups: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
    for key in sorted(tensors, key=lambda k: natural_order(k.replace("forward_", "a_"))):
        if leaf(parent(key)) == "vars":
            groups[parent(parent(key))][leaf(key)] = tensors[key]

    def name_of(path: str) -> str:
        found = (file.get(f"{path}/vars".lstrip("/")) for file in files)
        return next(
            (_text(group.attrs.get("name", "")) for group in found if group is not None), ""
        )

    layers, optimizers = [], []
    for path, weights in groups.items():
        if path == "optimizer":
            optimizers.append(SavedOptimizer(list(weights.values()), name_of(path)))
        if re.search(r"(^|/)(optimizer|_?metrics|_compile_metrics|_loss_tracker)(/|$)", path):
            continue
        owner = _KERAS3_CELL.sub("", path)
        scope = parent(parent(owner)) if leaf(parent(owner)) == "layers" else owner
        recurrent, backward = owner != path, "backward_layer" in path.split("/")
        series = without_numbers(path)
        layers.append(SavedLayer(path, scope, weights, name_of(owner), series, recurrent, backward))
    return Contents("keras3-h5", layers, list(tensors), optimizers)
