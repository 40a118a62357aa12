"""Sorts the tensors of a PyTorch state dict into layers."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_fusednorm.weights import limits
from keras_fusednorm.weights.contents import (
    Contents,
    Names,
    Order,
    SavedLayer,
    Stored,
    derive,
    grouped,
    shared_start,
    without_numbers,
)
from keras_fusednorm.weights.pytorch import forms
from keras_fusednorm.weights.readers import reparametrized

# What DDP, `torch.compile`, activation checkpointing and FSDP put into a key.
_WRAPPERS = (
    "module",
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_fpw_module",
)
_RECURRENT = re.compile(r"((?:weight|bias)_(?:ih|hh|hr))(?:_l(\d+))?(_reverse)?")
_SQUARE = (
    "other matrices in the file are (in, out), and a square one does not show its order. It was "
    "taken for an `nn.Linear`'s, (out, in). Pass the module itself, with `example=`."
)
_UNKNOWN = (
    "the file does not name its parametrization: call `remove_parametrizations` and save again"
)


def read(
    tensors: dict[str, Stored], order: Order, kinds: Mapping[str, str] | None = None
) -> Contents:
    limits.check_tensors({key: stored.shape for key, stored in tensors.items()}, ".")
    plain, conversions = reparametrized.resolve(tensors)
    modules: dict[Names, dict[str, Stored]] = collections.defaultdict(dict)
    notes: dict[Names, str] = {}
    for key, stored in plain.items():
        *parts, role = key.split(".")
        if not _is_bookkeeping(role, stored):
            modules[tuple(parts)][role] = stored
        if key in conversions:
            notes[tuple(parts)] = conversions[key]

    layers, unwrapped = [], _unwrapped(modules)
    for module, weights in modules.items():
        is_alias = all(stored.is_alias for stored in weights.values())
        for layer in _layers(unwrapped[module], weights, order):
            layer.conversion = "; ".join(filter(None, (notes.get(module), layer.conversion)))
            layer.is_alias = is_alias
            if kinds is not None and (name := ".".join(module)) in kinds:
                layer.module, layer.kind = name, kinds[name]
            layers.append(layer)
    return Contents(
        "pytorch", _as_linear(layers), [key for key in tensors if not tensors[key].is_alias]
    )


def _is_bookkeeping(role: str, stored: Stored) -> bool:
    """A batch norm's count, or the causal mask that GPT-2's attention keeps as a buffer."""
    is_mask = (
        role == "bias"
        and len(stored.shape) == 4
        and stored.shape[:2] == (1, 1)
        and stored.shape[2] == stored.shape[3] > 1
    )
    return is_mask or role in ("num_batches_tracked", "masked_bias")


def _unwrapped(modules: Iterable[Names]) -> dict[Names, Names]:
    """Modules whose names would become one keep the wrappers that tell them apart."""

    def bare(names: Names) -> Names:
        return tuple(name for name in names if name not in _WRAPPERS)

    found: dict[Names, Names] = {}
    for group in grouped(modules, bare).values():
        shared = len(shared_start(group))
        found |= {names: (*bare(names[:shared]), *names[shared:]) for names in group}
    return found


def _layers(names: Names, weights: dict[str, Stored], order: Order) -> Iterator[SavedLayer]:
    path, scope = "/".join(names), "/".join(names[:-1])
    layer = functools.partial(
        SavedLayer,
        names=names,
        series=without_numbers(path) if order == "numbers" else "",
        order=order,
        dialect="pytorch",
    )
    cells: dict[tuple[int, bool], dict[str, Stored]] = collections.defaultdict(dict)
    for role in list(weights):
        if match := _RECURRENT.fullmatch(role):
            cells[int(match[2] or 0), bool(match[3])][match[1]] = weights.pop(role)
    for (level, backward), cell in sorted(cells.items()):
        place = f"{path}/l{level}{'_reverse' * backward}".lstrip("/")
        yield layer(place, path, recurrent=True, backward=backward, holder=scope, **_cell(cell))
    if weights:
        yield layer(path, scope, weights, problem=_UNKNOWN * ("parametrizations" in names))


def _as_linear(layers: list[SavedLayer]) -> list[SavedLayer]:
    """Some modules keep their matrices as (in, out). The bias shows it, but for a square one."""

    def shape_of(layer: SavedLayer, role: str) -> tuple[int, ...]:
        return layer.weights[role].shape if role in layer.weights else ()

    def bias_tells(layer: SavedLayer) -> bool:
        matrix, bias = shape_of(layer, "weight"), shape_of(layer, "bias")
        return len(matrix) == 2 and matrix[1:] == bias != matrix[:1]

    def transposed(layer: SavedLayer) -> SavedLayer:
        matrix = derive(shape_of(layer, "weight")[::-1], np.transpose, layer.weights["weight"])
        return dataclasses.replace(
            layer, weights=layer.weights | {"weight": matrix}, transposed=True
        )

    shown = [layer for layer in layers if bias_tells(layer)]
    scopes, kinds = {layer.scope for layer in shown}, {layer.kind for layer in shown}

    def oriented(layer: SavedLayer) -> SavedLayer:
        matrix = shape_of(layer, "weight")
        if len(matrix) != 2:
            return layer
        is_gpt2s = layer.scope in scopes and layer.name in ("c_proj", "q_attn")
        if bias_tells(layer) or (layer.kind in kinds if layer.kind else is_gpt2s):
            return transposed(layer)
        is_open = shown and matrix[0] == matrix[1] > 1 and layer.kind not in ("Linear", "Embedding")
        return dataclasses.replace(layer, guess=_SQUARE) if is_open else layer

    return [oriented(layer) for layer in layers]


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
    gates = forms.swap_gru_gates if gru else np.asarray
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
