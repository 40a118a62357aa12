"""Finds the checkpoint that a path means, tells its format, and hands it to a reader."""

import contextlib
import json
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import Contents, natural_order
from keras_fusednorm.weights.readers import hdf5, object_graph, tf1_names
from keras_fusednorm.weights.readers.bundle import Bundle

_PART_OF_BUNDLE = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_SINGLE_FILES = (".h5", ".hdf5", ".keras")
_V1_TABLE_FOOTER = bytes.fromhex("57fb808b247547db")


@contextlib.contextmanager
def open_contents(
    path: str | os.PathLike[str], forget_bias: float | None = None
) -> Iterator[Contents]:
    """The contents of a file of any supported format. Its values can be read inside the block."""
    location = locate(path)
    with contextlib.ExitStack() as stack:
        if Path(f"{location}.index").is_file() or _ends_with(location, _V1_TABLE_FOOTER):
            yield _read_bundle(location, forget_bias)
            return
        try:
            contents = hdf5.read(_open_hdf5(location, stack))
        except (OSError, KeyError, RuntimeError, zipfile.BadZipFile, json.JSONDecodeError) as error:
            raise CheckpointError(
                f"{location} is truncated, damaged, or not a checkpoint: {error}. Expected a "
                "TensorFlow checkpoint, a SavedModel, or a .h5, .weights.h5 or .keras file."
            ) from error
        yield contents


def locate(path: str | os.PathLike[str]) -> Path:
    """The file, or the checkpoint prefix, that a path stands for."""
    given = Path(path).expanduser()
    if Path(f"{given}.index").is_file():
        return given
    if given.is_dir():
        return _locate_in(given)
    if not given.exists():
        nearby = _checkpoints_in(given.parent) if given.parent.is_dir() else []
        hint = f" Its folder has: {', '.join(p.name for p in nearby[:10])}." if nearby else ""
        raise FileNotFoundError(f"No checkpoint at {given}, nor a {given.name}.index.{hint}")
    if given.name in ("saved_model.pb", "keras_metadata.pb") or _latest_named_in(given):
        return _locate_in(given.parent)
    prefix = given.with_name(_PART_OF_BUNDLE.sub("", given.name))
    if prefix != given and not Path(f"{prefix}.index").is_file() and not prefix.is_file():
        raise CheckpointError(f"{given} is part of a checkpoint, but {prefix}.index is missing.")
    return prefix


def _locate_in(directory: Path) -> Path:
    if (directory / "variables" / "variables.index").is_file():
        return directory / "variables" / "variables"
    if latest := _latest_named_in(directory / "checkpoint"):
        # The state file may hold an absolute path from the machine that wrote it.
        for prefix in (directory / Path(latest).name, directory / latest):
            if Path(f"{prefix}.index").is_file():
                return prefix
    found = _checkpoints_in(directory)
    if len(found) == 1:
        return found[0]
    if not found:
        raise FileNotFoundError(f"The folder {directory} holds no checkpoint.")
    raise CheckpointError(
        f"The folder {directory} holds several checkpoints, and no `checkpoint` file that names "
        f"the latest. Pass one of: {', '.join(prefix.name for prefix in found)}."
    )


def _checkpoints_in(directory: Path) -> list[Path]:
    files = sorted(directory.iterdir(), key=lambda file: natural_order(file.name))
    return [
        file.with_suffix("") if file.suffix == ".index" else file
        for file in files
        if file.suffix in (".index", *_SINGLE_FILES) and not file.name.startswith(".")
    ]


def _latest_named_in(state: Path) -> str | None:
    if state.name != "checkpoint" or not state.is_file():
        return None
    with state.open("rb") as file:
        match = re.search(rb'^model_checkpoint_path: "(.*)"', file.read(1 << 16), re.MULTILINE)
    if not match:
        return None
    # Protocol buffers spell bytes beyond ASCII as octal escapes.
    return os.fsdecode(match[1].decode("unicode_escape", "replace").encode("latin-1", "replace"))


def _ends_with(file: Path, footer: bytes) -> bool:
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - len(footer), 0))
        return stream.read() == footer


def _read_bundle(prefix: Path, forget_bias: float | None) -> Contents:
    bundle = Bundle(prefix)
    if bundle.object_graph is None:
        return tf1_names.read(bundle.tensors, forget_bias)
    saved_model = (prefix.parent.parent / "saved_model.pb").is_file()
    return object_graph.read(bundle.tensors, bundle.object_graph, forget_bias, saved_model)


def _open_hdf5(file: Path, stack: contextlib.ExitStack) -> list[h5py.File]:
    sources: list[object] = [file]
    if file.name.endswith(".weights.json"):  # The index of a sharded file.
        listed = json.loads(file.read_bytes())["weight_map"].values()
        names = {
            name for entry in listed for name in ([entry] if isinstance(entry, str) else entry)
        }
        sources = [file.with_name(Path(name).name) for name in sorted(names)]
    elif not h5py.is_hdf5(file) and zipfile.is_zipfile(file):
        archive = stack.enter_context(zipfile.ZipFile(file))
        sources = [stack.enter_context(archive.open("model.weights.h5"))]
    return [stack.enter_context(h5py.File(source, "r")) for source in sources]
