"""Tells a file's format by what is in it, and hands it to a reader."""

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import limits
from keras_fusednorm.weights.contents import Contents
from keras_fusednorm.weights.pytorch import running
from keras_fusednorm.weights.readers import keras2, keras3, paths, state_tree, torch_files
from keras_fusednorm.weights.readers.damage import as_damage

_EXPECTED = (
    "Expected a TensorFlow checkpoint, a SavedModel, a .h5, .weights.h5 or .keras file, an Orbax "
    "folder, or a file from torch.save or safetensors"
)
_LEGACY_TORCH = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # The magic number, as a pickle has it.
# Archives that hold a program, by a file that each has.
_PROGRAMS = {
    "constants.pkl": ("TorchScript", "torch.jit.load(path).state_dict()"),
    "archive_format": ("an exported PyTorch program", "torch.export.load(path).state_dict"),
}


@contextlib.contextmanager
def open_contents(
    source: str | os.PathLike[str] | Mapping[str, Any], forget_bias: float | None = None
) -> Iterator[Contents]:
    """Its values can be read inside the block, where any `CheckpointError` gets the file's name."""
    if running.is_module(source):
        yield _within_limits(torch_files.read_module(source))
        return
    if isinstance(source, Mapping):
        read = state_tree.read if state_tree.is_one(source) else torch_files.read_mapping
        yield _within_limits(read(source))
        return
    location = paths.locate(source)
    try:
        with contextlib.ExitStack() as stack:
            with as_damage("The file is truncated or damaged"):
                contents = _read(location, forget_bias, stack)
            yield _within_limits(contents)
    except CheckpointError as error:
        raise CheckpointError(f"{location}: {error}") from error.__cause__


def _within_limits(contents: Contents) -> Contents:
    limits.check("too many layers", len(contents.layers), limits.LAYERS)
    return contents


def _read(location: Path, forget_bias: float | None, stack: contextlib.ExitStack) -> Contents:
    if paths.is_tensorflows(location):
        from keras_fusednorm.weights.readers import bundle  # The one reader that needs TensorFlow.

        return bundle.read(location, forget_bias, stack)
    if paths.is_orbax(location):
        return state_tree.read_orbax(location)
    shards = paths.shards_of(location)
    files = list(shards)
    with files[0].open("rb") as stream:
        start = stream.read(32)
    if start[8:9] == b"{":
        return torch_files.read_safetensors(shards, stack)
    if _LEGACY_TORCH in start:
        return torch_files.read_pickles(shards)
    if h5py.is_hdf5(files[0]):
        opened = [stack.enter_context(h5py.File(file, "r")) for file in files]
        return keras2.read(opened[0]) or keras3.read(opened)
    if start.startswith(b"PK") or zipfile.is_zipfile(files[0]):
        return _read_zip(shards, stack)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError("It is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    raise CheckpointError(f"It is {'not a checkpoint' if start else 'empty'}. {_EXPECTED}.")


def _read_zip(shards: paths.Shards, stack: contextlib.ExitStack) -> Contents:
    archive = stack.enter_context(zipfile.ZipFile(next(iter(shards))))
    names = archive.namelist()
    if keras3.WEIGHTS in names:
        weights = stack.enter_context(h5py.File(keras3.member(archive, keras3.WEIGHTS)))
        return keras3.read_archive(archive, weights)
    inside = {name.partition("/")[2] for name in names}
    for mark, (kind, cure) in _PROGRAMS.items():
        if mark in inside:
            raise CheckpointError(
                f"It is {kind}, which holds code and so is not opened. Where you trust it, pass "
                f"`{cure}` in its place."
            )
    if "data.pkl" in inside:
        return torch_files.read_pickles(shards)
    raise CheckpointError(f"It is a zip file, but not a checkpoint. {_EXPECTED}.")
