"""The tensors of a TensorFlow checkpoint, by key."""

import functools
import math
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import Stored

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_FAILURES = (tf.errors.OpError, RuntimeError, ValueError, IndexError)


class Bundle:
    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix
        files = [
            file
            for file in prefix.parent.iterdir()
            if file.name in (prefix.name, f"{prefix.name}.index")
            or file.name.startswith(f"{prefix.name}.data-")
        ]
        try:
            self._reader = tf.train.load_checkpoint(str(self._literal(prefix, files)))
            shapes = self._reader.get_variable_to_shape_map()
            dtypes = self._reader.get_variable_to_dtype_map()
        except _FAILURES as error:
            raise self._damaged(str(error)) from error

        numeric = [key for key, t in dtypes.items() if t.is_floating or t.is_integer or t.is_bool]
        declared = sum(math.prod(shapes[key]) * dtypes[key].size for key in numeric)
        present = sum(f.stat().st_size for f in files if f.name != f"{prefix.name}.index")
        if declared > present and Path(f"{prefix}.index").exists():
            raise self._damaged(f"it lists {declared:,} bytes, but its data files hold {present:,}")
        self.tensors = {
            key: Stored((key,), tuple(shapes[key]), functools.partial(self._read, key))
            for key in sorted(numeric)
        }
        self.object_graph = (
            bytes(self._read(OBJECT_GRAPH)) if shapes.get(OBJECT_GRAPH) == [] else None
        )

    def _literal(self, prefix: Path, files: list[Path]) -> Path:
        """TensorFlow takes a path for a pattern, so one with brackets is reached through links."""
        if not set(str(prefix)) & set("[]*?\\"):
            return prefix
        self._links = tempfile.TemporaryDirectory()
        alias = Path(self._links.name, "checkpoint")
        for file in files:
            Path(f"{alias}{file.name.removeprefix(prefix.name)}").symlink_to(file.resolve())
        return alias

    def _read(self, key: str) -> np.ndarray:
        try:
            return self._reader.get_tensor(key)
        except _FAILURES as error:
            raise self._damaged(f"{key!r} cannot be read ({error})") from error

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint {self._prefix} is truncated or damaged: {cause}. "
            "Copy its .index and all its .data-* files again."
        )
