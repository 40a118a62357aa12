"""The tensors of HDF5 files, by key."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import ml_dtypes
import numpy as np

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import limits
from keras_fusednorm.weights.contents import Stored
from keras_fusednorm.weights.readers.damage import as_damage


def tensors(files: Sequence[h5py.File]) -> dict[str, Stored]:
    """`files` are the shards of one set of weights; most often there is one."""
    return {key: tensor for file in files for key, tensor in _tensors(file)}


def keys(file: h5py.File) -> list[str]:
    """Of every group and dataset. Nothing that points outside the file is followed."""
    links: dict[str, Any] = {}

    def visit(key: str, link: Any) -> bool | None:
        links[key] = link
        # h5py cannot pass an exception on from here, but any result ends its walk.
        return len(links) > limits.ENTRIES or key.count("/") > limits.NESTING or None

    file.visititems_links(visit)
    limits.check_count(len(links))
    for key, link in links.items():
        limits.check_nesting(key.count("/"))
        if not isinstance(link, h5py.HardLink):
            raise CheckpointError(f"{key!r} is a link. Keras writes none, so it is not followed.")
    return list(links)


def _tensors(file: h5py.File) -> Iterator[tuple[str, Stored]]:
    for key in keys(file):
        dataset = file[key]
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            continue
        if dataset.external or dataset.is_virtual:
            raise CheckpointError(f"{key!r} keeps its values in another file, which is not read.")
        bfloat16 = dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2
        if dataset.dtype.kind not in "fiub" and not bfloat16:
            continue
        stored = dataset.id.get_storage_size()
        if dataset.nbytes > stored * (limits.COMPRESSION if dataset.compression else 1):
            raise CheckpointError(
                f"The file is damaged: {key!r} declares shape {dataset.shape}, which takes "
                f"{dataset.nbytes:,} bytes, but holds {stored:,}."
            )
        limits.check_tensors({key: dataset.shape})
        read = functools.partial(_read, dataset, bfloat16)
        yield key, Stored((key,), dataset.shape, read, dataset.dtype.kind in "fV")


def _read(dataset: h5py.Dataset, bfloat16: bool) -> np.ndarray:
    with as_damage(f"The file is damaged: {dataset.name!r} is unreadable"):
        values = np.asarray(dataset[()])
    return values.view(ml_dtypes.bfloat16) if bfloat16 else values


def text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
