"""PyTorch's tensors by key: in memory, from `torch.save`, or from safetensors."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import pickle
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import limits
from keras_fusednorm.weights.contents import Contents, Names, Stored, listed, natural_order
from keras_fusednorm.weights.readers import state_dict
from keras_fusednorm.weights.readers.damage import as_damage, needs
from keras_fusednorm.weights.readers.paths import Shards

_FLOAT8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


def read_mapping(saved: Any, kinds: Mapping[str, str] | None = None) -> Contents:
    """`kinds` has the class of each module, where that is known."""
    found = dict(_state_dicts(saved, (), itertools.count()))
    if not found:
        raise CheckpointError("It holds no state dict. Save `module.state_dict()`.")
    tensors = {}
    for wrapper, state in found.items():
        limits.check_state_dict(state)
        for key, value in state.items():
            name = ".".join((*wrapper, key)) if len(found) > 1 else key
            read = functools.partial(_to_numpy, name, value)
            tensors[name] = Stored((name,), tuple(value.shape), read, "float" in str(value.dtype))
    return state_dict.read(tensors, "creation", kinds)


def read_module(module: Any) -> Contents:
    parts = module.named_modules(remove_duplicate=False)
    kinds = {name: type(part).__name__.removeprefix("Parametrized") for name, part in parts}
    return read_mapping(module.state_dict(), kinds)


def read_pickles(shards: Shards) -> Contents:
    with needs("torch"):
        import torch
    try:
        # Training scripts often save their arguments beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            loaded = {
                file: torch.load(file, map_location="cpu", weights_only=True) for file in shards
            }
    except pickle.UnpicklingError as error:
        if not (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise
        raise CheckpointError(
            f"It holds objects other than tensors, such as {found[1]}, which only running its code "
            "could open. Where you trust it, load it in PyTorch and save `module.state_dict()`."
        ) from error
    if None in shards.values():
        return read_mapping(*loaded.values())
    return read_mapping(
        {
            key: part[key]
            for file, part in loaded.items()
            for key in _assigned(part, shards[file], file)
        }
    )


def read_safetensors(shards: Shards, stack: contextlib.ExitStack) -> Contents:
    with needs("safetensors"):
        import safetensors
    tensors, aliases = {}, dict[str, str]()
    for file, wanted in shards.items():
        opened = stack.enter_context(safetensors.safe_open(file, framework="numpy"))
        whole = functools.cache(lambda file=file: dict(safetensors.deserialize(file.read_bytes())))
        limits.check_state_dict(keys := opened.keys())
        aliases |= opened.metadata() or {}
        for key in _assigned(keys, wanted, file):
            view = opened.get_slice(key)
            dtype = view.get_dtype()
            read = functools.partial(_get_tensor, opened, key, dtype)
            if dtype in _FLOAT8:  # The library hands these to NumPy only as bytes.
                read = functools.partial(_get_float8, whole, key)
            tensors[key] = Stored((key,), tuple(view.get_shape()), read, "F" in dtype)
    # Of tied weights, `save_model` writes one, and notes that the others' names stand for it.
    for alias, key in aliases.items():
        if key in tensors and alias not in tensors:
            tensors[alias] = dataclasses.replace(tensors[key], is_alias=True)
    return state_dict.read(
        {key: tensors[key] for key in sorted(tensors, key=natural_order)}, "numbers"
    )


def _assigned(present: Collection[str], wanted: set[str] | None, file: Path) -> list[str]:
    """A shard may have a stale copy of a tensor that the index looks for in another."""
    if wanted is not None and (missing := sorted(wanted.difference(present))):
        raise CheckpointError(
            f"Its index looks for {listed(missing)} in {file.name}, which has no such tensor. "
            "Copy or download all the files again."
        )
    return [key for key in present if wanted is None or key in wanted]


def _state_dicts(
    saved: Any, names: Names, visits: Iterator[int]
) -> Iterator[tuple[Names, dict[str, Any]]]:
    """A training checkpoint has them under names of its own, beside the epoch and the optimizer."""
    if not isinstance(saved, Mapping) or "param_groups" in saved:
        return
    limits.check_nesting(len(names))
    limits.check_count(next(visits))
    tensors = {k: v for k, v in saved.items() if isinstance(k, str) and hasattr(v, "shape")}
    inner = [found for k, v in saved.items() for found in _state_dicts(v, (*names, str(k)), visits)]
    if tensors and (not inner or any("." in key for key in tensors)):
        yield names, tensors
    yield from inner


def _to_numpy(key: str, value: Any) -> np.ndarray:
    with as_damage(f"{key!r} cannot be read", "It must be a dense tensor that has values"):
        if not hasattr(value, "detach"):
            return np.asarray(value)
        if not hasattr(ml_dtypes, str(value.dtype).removeprefix("torch.")):
            return value.numpy(force=True)
        return value.float().numpy(force=True)


def _get_tensor(file: Any, key: str, dtype: str) -> np.ndarray:
    with as_damage(f"{key!r}, of dtype {dtype}, cannot be read", "Save it in a wider dtype"):
        return file.get_tensor(key)


def _get_float8(whole: Callable[[], dict[str, Any]], key: str) -> np.ndarray:
    tensor = whole()[key]
    values = np.frombuffer(tensor["data"], _FLOAT8[tensor["dtype"]])
    return values.reshape(tensor["shape"]).astype("float32")
