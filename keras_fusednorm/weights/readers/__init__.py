"""Tells a file's format by what is in it, and hands it to a reader."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import Contents
from keras_fusednorm.weights.readers import hdf5, keras2, keras3, paths, state_dict
from keras_fusednorm.weights.readers.damage import as_damage

_EXPECTED = (
    "Expected a TensorFlow checkpoint, a SavedModel, a .h5, .weights.h5 or .keras file, or one "
    "from torch.save or safetensors"
)
_LEGACY_TORCH = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # The magic number, as a pickle has it.


@contextlib.contextmanager
def open_contents(
    source: str | os.PathLike[str] | Mapping[str, Any], forget_bias: float | None = None
) -> Iterator[Contents]:
    """Its values can be read inside the block, where any `CheckpointError` gets the file's name."""
    if isinstance(source, Mapping):
        yield state_dict.read_mapping(source)
        return
    location = paths.locate(source)
    try:
        with contextlib.ExitStack() as stack:
            with as_damage("The file is truncated, damaged, or not a checkpoint", _EXPECTED):
                contents = _read(location, forget_bias, stack)
            yield contents
    except CheckpointError as error:
        raise CheckpointError(f"{location}: {error}") from error.__cause__


def _read(location: Path, forget_bias: float | None, stack: contextlib.ExitStack) -> Contents:
    if paths.is_tensorflows(location):
        from keras_fusednorm.weights.readers import bundle  # The one reader that needs TensorFlow.

        return bundle.read(location, forget_bias, stack)
    files = paths.shards_of(location)
    with files[0].open("rb") as stream:
        start = stream.read(32)
    if start[8:9] == b"{":
        return state_dict.read_safetensors(files, stack)
    if _LEGACY_TORCH in start:
        return state_dict.read_pickles(files)
    if not h5py.is_hdf5(files[0]) and zipfile.is_zipfile(files[0]):
        archive = stack.enter_context(zipfile.ZipFile(files[0]))
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            return state_dict.read_pickles(files)
        weights = stack.enter_context(
            h5py.File(stack.enter_context(archive.open("model.weights.h5")))
        )
        return keras3.read(
            [weights], hdf5.tensors([weights]), json.loads(archive.read("config.json"))
        )
    opened = [stack.enter_context(h5py.File(file, "r")) for file in files]
    tensors = hdf5.tensors(opened)
    return keras2.read(opened[0], tensors) or keras3.read(opened, tensors, None)
