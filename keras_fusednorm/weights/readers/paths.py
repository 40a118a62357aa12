"""Finds the checkpoint that a path means."""

import collections
import json
import os
import re
from pathlib import Path

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import natural_order

_PART_OF_BUNDLE = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_V1_SHARD = re.compile(r"-[\d?]{5}-of-\d{5}$")
_V1_FOOTER = bytes.fromhex("57fb808b247547db")
_SINGLE_FILES = (".h5", ".hdf5", ".keras", ".safetensors", ".pt", ".pth")
_SHARD_LISTS = (".weights.json", ".index.json")
Shards = dict[Path, set[str] | None]  # Each file, with the keys that an index looks for in it.


def locate(path: str | os.PathLike[str]) -> Path:
    """The file, or the checkpoint prefix, that a path stands for."""
    given = Path(path).expanduser()
    if Path(f"{given}.index").is_file():
        return given
    if given.is_dir():
        return _locate_in(given)
    prefix = given.with_name(_V1_SHARD.sub("", _PART_OF_BUNDLE.sub("", given.name)))
    if v1_files(prefix):
        return prefix
    if not given.exists():
        nearby = _checkpoints_in(given.parent) if given.parent.is_dir() else []
        hint = f" Its folder has: {', '.join(p.name for p in nearby[:10])}." if nearby else ""
        raise FileNotFoundError(f"No checkpoint at {given}, nor a {given.name}.index.{hint}")
    if given.name in ("saved_model.pb", "keras_metadata.pb") or _latest_named_in(given):
        return _locate_in(given.parent)
    if not _PART_OF_BUNDLE.search(given.name):
        return given
    prefix = given.with_name(_PART_OF_BUNDLE.sub("", given.name))
    if not Path(f"{prefix}.index").is_file() and not prefix.is_file():
        raise CheckpointError(f"{given} is part of a checkpoint, but {prefix}.index is missing.")
    return prefix


def is_tensorflows(prefix: Path) -> bool:
    return Path(f"{prefix}.index").is_file() or bool(v1_files(prefix))


def v1_files(prefix: Path) -> list[Path]:
    """The one file, or the shards, of a checkpoint in TensorFlow's first format."""
    if prefix.is_file() or not prefix.parent.is_dir():
        return [prefix] * _is_v1(prefix)
    shards = (
        file for file in prefix.parent.iterdir() if _V1_SHARD.sub("", file.name) == prefix.name
    )
    return sorted(filter(_is_v1, shards))


def is_orbax(folder: Path) -> bool:
    return (folder / "_CHECKPOINT_METADATA").is_file()


def shards_of(file: Path) -> Shards:
    """The files that a JSON index lists; or else the file itself."""
    if not file.name.endswith(_SHARD_LISTS):
        return {file: None}
    keys = collections.defaultdict(set)
    for key, entry in json.loads(file.read_bytes())["weight_map"].items():
        for name in [entry] if isinstance(entry, str) else entry:
            keys[name].add(key)
    return {file.with_name(Path(name).name): keys[name] for name in sorted(keys)}


def _locate_in(directory: Path) -> Path:
    if (directory / "variables" / "variables.index").is_file():
        return directory / "variables" / "variables"
    if is_orbax(directory):
        return directory
    if steps := [step for step in directory.iterdir() if step.name.isdecimal() and is_orbax(step)]:
        return max(steps, key=lambda step: int(step.name))
    if latest := _V1_SHARD.sub("", _latest_named_in(directory / "checkpoint") or ""):
        # The state file may hold an absolute path from the machine that wrote it.
        for prefix in (directory / Path(latest).name, Path(latest)):
            if is_tensorflows(prefix):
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
    files = [file for file in directory.iterdir() if not file.name.startswith(".")]
    lists = [file for file in files if file.name.endswith(_SHARD_LISTS)]
    stems = "|".join(
        re.escape(file.name.rsplit(".", 2)[0].removesuffix(".safetensors")) for file in lists
    )
    found = set(lists)
    for file in files:
        if file.suffix == ".index":
            found.add(file.with_suffix(""))
        elif file.suffix in _SINGLE_FILES or file.name == "pytorch_model.bin":
            if not (lists and re.match(rf"({stems})[-_]\d{{5}}", file.name)):
                found.add(file)
        elif _is_v1(file):
            found.add(file.with_name(_V1_SHARD.sub("", file.name)))
    return sorted(found, key=lambda file: natural_order(file.name))


def _latest_named_in(state: Path) -> str | None:
    if state.name != "checkpoint" or not state.is_file():
        return None
    with state.open("rb") as file:
        # Weights may be called `checkpoint` too, and need no TensorFlow.
        if b"model_checkpoint_path" not in file.read(1 << 12):
            return None
    import tensorflow as tf

    found = tf.train.get_checkpoint_state(str(state.parent))
    return found.model_checkpoint_path if found else None


def _is_v1(file: Path) -> bool:
    if not file.is_file() or file.suffix == ".index" or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - len(_V1_FOOTER), 0))
        return stream.read() == _V1_FOOTER
