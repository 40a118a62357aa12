"""Writes files whole, or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft of the same name. If all goes well, whatever was written beside it moves into place."""
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as folder:
        yield Path(folder) / path.name
        # A TensorFlow checkpoint exists once its index does.
        for file in sorted(Path(folder).iterdir(), key=lambda file: file.suffix == ".index"):
            file.replace(path.parent / file.name)
