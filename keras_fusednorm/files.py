"""Writes files whole, or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft of the same name. If all goes well, what was written beside it takes its place."""
    made = [folder for folder in path.parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as drafts:
            yield Path(drafts) / path.name
            # A checkpoint exists once its index does: the old one goes first, and the new one last.
            written = sorted(Path(drafts).iterdir(), key=lambda file: file.suffix == ".index")
            for index in (file for file in written if file.suffix == ".index"):
                (path.parent / index.name).unlink(missing_ok=True)
            for file in written:
                file.replace(path.parent / file.name)
    except BaseException:
        for folder in made:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
