"""PyTorch's state dicts: in memory, from `torch.save`, or from safetensors."""

import collections
import contextlib
import functools
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import pytorch
from keras_fusednorm.weights.contents import (
    Contents,
    Order,
    SavedLayer,
    Stored,
    derive,
    natural_order,
    without_numbers,
)
from keras_fusednorm.weights.readers.damage import as_damage

_WRAPPERS = ("module", "_orig_mod")  # Of DataParallel and torch.compile.
_RECURRENT = re.compile(r"((?:weight|bias)_(?:ih|hh|hr))(?:_l(\d+))?(_reverse)?")


def read_mapping(saved: Any) -> Contents:
    found = dict(_state_dicts(saved, ""))
    if not found:
        raise CheckpointError("It holds no state dict. Save `module.state_dict()`.")
    tensors = {
        name: Stored((name,), tuple(value.shape), functools.partial(_to_numpy, name, value))
        for wrapper, state in found.items()
        for key, value in state.items()
        for name in [f"{wrapper * (len(found) > 1)}{key}"]
    }
    return _contents(tensors, "creation")


def read_pickles(files: list[Path]) -> Contents:
    with _needs("torch"):
        import torch
    try:
        loaded = [torch.load(file, map_location="cpu", weights_only=True) for file in files]
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "It is damaged, or holds objects other than tensors, which only running its code could "
            "open. Where you trust it, load it in PyTorch and save `module.state_dict()`."
        ) from error
    return read_mapping(collections.ChainMap(*loaded[::-1]) if len(loaded) > 1 else loaded[0])


def read_safetensors(files: list[Path], stack: contextlib.ExitStack) -> Contents:
    with _needs("safetensors"):
        import safetensors
    tensors = {}
    for file in files:
        opened = stack.enter_context(safetensors.safe_open(file, framework="numpy"))
        for key in opened.keys():  # noqa: SIM118
            shape = tuple(opened.get_slice(key).get_shape())
            tensors[key] = Stored((key,), shape, functools.partial(_get_tensor, opened, key))
    return _contents({key: tensors[key] for key in sorted(tensors, key=natural_order)}, "numbers")


@contextlib.contextmanager
def _needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This file needs {extra}: `pip install "keras-fusednorm[{extra}]"`', name=extra
        ) from error


def _state_dicts(saved: Any, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """A training checkpoint has them under names of its own, beside the epoch and the optimizer."""
    if not isinstance(saved, Mapping) or "param_groups" in saved or prefix.count(".") > 3:
        return
    tensors = {k: v for k, v in saved.items() if isinstance(k, str) and hasattr(v, "shape")}
    inner = [found for k, v in saved.items() for found in _state_dicts(v, f"{prefix}{k}.")]
    if tensors and (not inner or any("." in key for key in tensors)):
        yield prefix, tensors
    yield from inner


def _to_numpy(key: str, value: Any) -> np.ndarray:
    with as_damage(f"{key!r} cannot be read", "It must be a dense tensor that has values"):
        if not hasattr(value, "detach"):
            return np.asarray(value)
        if not hasattr(ml_dtypes, str(value.dtype).removeprefix("torch.")):
            return value.numpy(force=True)
        return value.float().numpy(force=True)


def _get_tensor(file: Any, key: str) -> np.ndarray:
    with as_damage(f"The file is damaged: {key!r} is unreadable"):
        return file.get_tensor(key)


def _contents(tensors: dict[str, Stored], order: Order) -> Contents:
    modules: dict[tuple[str, ...], dict[str, Stored]] = collections.defaultdict(dict)
    for key, stored in tensors.items():
        *parts, role = key.split(".")
        if role != "num_batches_tracked":
            modules[tuple(name for name in parts if name not in _WRAPPERS)][role] = stored
    layers = []
    for names, weights in modules.items():
        path = "/".join(names)
        layer = functools.partial(
            SavedLayer,
            scope="/".join(names[:-1]),
            names=names,
            series=without_numbers(path) if order == "numbers" else "",
            order="model" if all(name.isdigit() for name in names) else order,
            dialect="pytorch",
        )
        cells: dict[tuple[int, bool], dict[str, Stored]] = collections.defaultdict(dict)
        for role in list(weights):
            if match := _RECURRENT.fullmatch(role):
                cells[int(match[2] or 0), bool(match[3])][match[1]] = weights.pop(role)
        for (level, backward), cell in sorted(cells.items()):
            place = f"{path}/l{level}{'_reverse' * backward}".lstrip("/")
            layers.append(
                layer(place, scope=path, recurrent=True, backward=backward, **_cell(cell))
            )
        if weights:
            layers.append(layer(path, weights=weights))
    return Contents("pytorch", layers, list(tensors))


def _cell(held: dict[str, Stored]) -> dict[str, Any]:
    if "weight_hr" in held:
        return {"weights": held, "problem": "it has a projection, which no Keras layer computes"}
    matrices = [held.get("weight_ih"), held.get("weight_hh")]
    biases = [held[role] for role in ("bias_ih", "bias_hh") if role in held]
    if len(biases) == 1 or any(matrix is None or len(matrix.shape) != 2 for matrix in matrices):
        return {"weights": held, "problem": "some of its tensors are missing"}
    width, units = held["weight_hh"].shape
    if any(bias.shape != (width,) for bias in biases):
        return {"weights": held, "problem": "its biases do not fit its matrices"}
    gru = width == 3 * units
    gates = pytorch.swap_gru_gates if gru else np.asarray
    weights = {
        role: derive(held[name].shape[::-1], lambda matrix: gates(matrix.T), held[name])
        for role, name in (("kernel", "weight_ih"), ("recurrent_kernel", "weight_hh"))
    }
    if biases and gru:
        weights["bias"] = derive((2, width), lambda *both: gates(np.stack(both)), *biases)
    elif biases:
        weights["bias"] = derive((width,), lambda a, b: np.add(a, b, dtype="float64"), *biases)
    how = "gates reordered" if gru else "the two biases added"
    return {
        "weights": weights,
        "conversion": f"matrices transposed, {how}" if biases or gru else "matrices transposed",
        "settings": {"reset_after": True} if gru else {},
    }
