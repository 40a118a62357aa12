"""Writes files whole, or not at all."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft of the same name. If all goes well, what was written beside it takes its place.

    A file that is replaced keeps its mode, and a link keeps pointing to it.
    """
    made = [folder for folder in path.parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.resolve().parent) as drafts:
            yield Path(drafts) / path.name
            # A checkpoint exists once its index does: the old one goes first, and the new one last.
            written = sorted(Path(drafts).iterdir(), key=lambda file: file.suffix == ".index")
            places = {file: (path.parent / file.name).resolve() for file in written}
            for file, place in places.items():
                if place.exists():
                    shutil.copymode(place, file)
                if file.suffix == ".index":
                    place.unlink(missing_ok=True)
            for file, place in places.items():
                _move(file, place)
    except BaseException:
        for folder in made:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _move(file: Path, place: Path) -> None:
    """On Windows `shutil.move` would copy over a file that exists, and could leave half of it."""
    if file.stat().st_dev == place.parent.stat().st_dev:
        file.replace(place)
    else:  # A link leads to another disk.
        shutil.move(file, place)
