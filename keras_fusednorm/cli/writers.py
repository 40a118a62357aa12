"""Writes a model in the format that a name asks for: whole, or not at all."""

import contextlib
import difflib
import io
import os
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import files
from keras_fusednorm.weights.contents import listed

_Writer = Callable[[Any, Path], None]
# Formats that are not written. A checkpoint under one of these names would only mislead.
_OTHERS = frozenset({
    ".h5", ".hdf5", ".index", ".json", ".onnx", ".pt", ".pth", ".pt2", ".bin", ".pb", ".tflite",
    ".npz", ".npy", ".pkl", ".zip", ".gguf", ".msgpack", ".keras", ".safetensors", ".weights",
    ".st", ".sft",
})  # fmt: skip


def check(destination: Path, force: bool) -> None:
    is_prefix = _writer(destination) is _checkpoint
    ending = destination.suffix.lower()
    is_near_miss = difflib.get_close_matches(
        ending, [".keras", ".safetensors", ".weights", ".h5"], cutoff=0.75
    )
    if is_prefix and (ending in _OTHERS or is_near_miss):
        raise ValueError(
            f"DST must end in .keras, .weights.h5 or .safetensors, or be a prefix: {destination}"
        )
    if is_prefix and keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"{destination} would be a tf.train.Checkpoint, which needs KERAS_BACKEND=tensorflow. "
            "Or let DST end in .keras, .weights.h5 or .safetensors."
        )
    if destination.is_dir():
        raise IsADirectoryError(f"DST is a folder: {destination}. Name a file or a prefix in it.")
    taken = Path(f"{destination}.index") if is_prefix else destination
    if os.path.lexists(taken) and not force:
        raise FileExistsError(f"{taken} exists. Pass --force to overwrite it.")


def write(model: keras.Model | dict[str, np.ndarray], destination: Path, force: bool) -> None:
    """For NAME.safetensors it takes a state dict."""
    try:
        with files.replacing(destination) as draft:
            _writer(destination)(model, draft)
            check(destination, force)
    except OSError as error:
        raise OSError(f"{destination} was not written: {error.strerror or error}") from error


def _writer(destination: Path) -> _Writer:
    writers = {".keras": _model, ".weights.h5": _weights, ".safetensors": _safetensors}
    return next((w for end, w in writers.items() if destination.name.endswith(end)), _checkpoint)


def _in_memory(model: keras.Model) -> io.BytesIO:
    """HDF5 crashes the process if the disk fills up under it, so it never sees the disk."""
    internals.save_model(model, archive := io.BytesIO())
    return archive


def _model(model: keras.Model, path: Path) -> None:
    path.write_bytes(_in_memory(model).getbuffer())


def _weights(model: keras.Model, path: Path) -> None:
    path.write_bytes(zipfile.ZipFile(_in_memory(model)).read("model.weights.h5"))


def _safetensors(state: dict[str, np.ndarray], path: Path) -> None:
    import safetensors.numpy

    path.write_bytes(safetensors.numpy.save(state, {"format": "pt"}))


def _checkpoint(model: keras.Model, path: Path) -> None:
    import tensorflow as tf

    from keras_fusednorm.weights.readers import bundle

    checkpoint = tf.train.Checkpoint(model=model)
    checkpoint.save_counter.assign(1)  # `restore` expects one, as `save` would write.
    reached = {id(found) for found in tf.train.TrackableView(checkpoint).descendants()}
    if lost := [w.path for w in model.weights if not {id(w), id(w.value)} & reached]:
        raise NotImplementedError(
            f"Keras leaves {listed(lost)} out of a tf.train.Checkpoint. Convert to NAME.weights.h5."
        )
    try:
        with contextlib.ExitStack() as stack:
            prefix = bundle.plain_prefix(stack) if bundle.is_beyond_tensorflow(path) else path
            checkpoint.write(str(prefix))
            for file in list(prefix.parent.iterdir()) if prefix != path else ():
                shutil.move(file, f"{path}{file.name.removeprefix(prefix.name)}")
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
