"""The tensors of a TensorFlow checkpoint, by key."""

import contextlib
import functools
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import limits
from keras_fusednorm.weights.contents import Contents, Stored
from keras_fusednorm.weights.readers import object_graph, paths, tf1_names
from keras_fusednorm.weights.readers.damage import as_damage

_DAMAGED = "The checkpoint is truncated or damaged"
_CURE = "Copy its .index and all its .data-* files again"


def read(prefix: Path, forget_bias: float | None, stack: contextlib.ExitStack) -> Contents:
    index = Path(f"{prefix}.index")
    data = [
        file for file in prefix.parent.iterdir() if file.name.startswith(f"{prefix.name}.data-")
    ]
    files = [index, *data] if index.exists() else paths.v1_files(prefix)
    pattern = _literal(prefix, files, stack)
    if prefix not in files and not index.exists():
        pattern += f"-?????-of-{files[0].name[-5:]}"
        if len(files) != int(files[0].name[-5:]):
            raise CheckpointError(f"{_DAMAGED}: its folder has {len(files)} of its shards.")
    with as_damage(_DAMAGED, _CURE):
        reader = tf.train.load_checkpoint(pattern)
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()

    numeric = [key for key, t in dtypes.items() if t.is_floating or t.is_integer or t.is_bool]
    declared = sum(math.prod(shapes[key]) * dtypes[key].size for key in numeric)
    if index.exists() and declared > (present := sum(file.stat().st_size for file in data)):
        raise CheckpointError(
            f"{_DAMAGED}: it lists {declared:,} bytes, but its data files have {present:,}. "
            f"{_CURE}."
        )
    limits.check_tensors({key: tuple(shapes[key]) for key in numeric})
    tensors = {
        key: Stored(
            (key,),
            tuple(shapes[key]),
            functools.partial(_read, reader, key),
            dtypes[key].is_floating,
        )
        for key in sorted(numeric)
    }
    if shapes.get(object_graph.KEY) != []:
        return tf1_names.read(tensors, forget_bias)
    folder = prefix.parent.parent
    saved_model = folder if (folder / "saved_model.pb").is_file() else None
    return object_graph.read(
        tensors, lambda key: bytes(_read(reader, key)), forget_bias, saved_model
    )


def is_beyond_tensorflow(path: Path) -> bool:
    """It takes a path for a pattern. On Windows it does not, but opens only ASCII ones."""
    if sys.platform == "win32":
        return not str(path.resolve()).isascii()
    return bool(set(str(path)) & set("[]*?\\"))


def plain_prefix(stack: contextlib.ExitStack) -> Path:
    """One in a temporary folder, which TensorFlow can open."""
    folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    if is_beyond_tensorflow(Path(folder)):
        raise CheckpointError(
            "TensorFlow can open neither this path nor the temporary folder. Move the checkpoint, "
            "or set TMPDIR, to a folder whose path has only ASCII letters and digits."
        )
    return Path(folder, "checkpoint")


def _literal(prefix: Path, files: list[Path], stack: contextlib.ExitStack) -> str:
    if not is_beyond_tensorflow(prefix):
        return str(prefix)
    alias = plain_prefix(stack)
    # Windows lets only some users make links.
    place = shutil.copyfile if sys.platform == "win32" else os.symlink
    for file in files:
        place(file.resolve(), f"{alias}{file.name.removeprefix(prefix.name)}")
    return str(alias)


def _read(reader: Any, key: str) -> np.ndarray:
    with as_damage(f"{_DAMAGED}: {key!r} cannot be read", _CURE):
        return reader.get_tensor(key)
