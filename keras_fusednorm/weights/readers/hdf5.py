"""The tensors of HDF5 files, by key."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import ml_dtypes
import numpy as np

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import Stored
from keras_fusednorm.weights.readers.damage import as_damage

_MAX_COMPRESSION = 1100  # A little more than gzip can reach.


def tensors(files: Sequence[h5py.File]) -> dict[str, Stored]:
    """`files` are the shards of one set of weights; most often there is one."""
    return {key: tensor for file in files for key, tensor in _tensors(file)}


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
    with as_damage(f"The file is damaged: {dataset.name!r} is unreadable"):
        values = np.asarray(dataset[()])
    return values.view(ml_dtypes.bfloat16) if bfloat16 else values


def text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
