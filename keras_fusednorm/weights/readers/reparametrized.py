"""Works out the weights that PyTorch computes at each call from other tensors."""

import dataclasses
import functools
import re
from collections.abc import Callable

import numpy as np

from keras_fusednorm.weights.contents import Stored, derive

_OLD = r"(?P<module>(?:.*\.)?)(?P<role>(?:weight|bias)\w*?)_"
_NEW = r"(?P<module>(?:.*\.)?)parametrizations\.(?P<role>\w+)\."


def resolve(tensors: dict[str, Stored]) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors under their plain keys, in the same order; and how each such one was made."""
    made: dict[str, tuple[str, Stored]] = {}
    used, conversions = set(), {}
    for start, ends, combine, how in _KINDS:
        pattern = re.compile(f"({start}){ends[0]}")
        for match in filter(None, map(pattern.fullmatch, tensors)):
            keys, plain = [match[1] + end for end in ends], match["module"] + match["role"]
            if plain in tensors or plain in conversions or not all(key in tensors for key in keys):
                continue
            if stored := combine(*(tensors[key] for key in keys)):
                made[match[0]], conversions[plain] = (plain, stored), how
                used.update(keys)
    kept = (key for key in tensors if key in made or key not in used)
    return dict(made.get(key, (key, tensors[key])) for key in kept), conversions


def _weight_norm(length: Stored, direction: Stored) -> Stored | None:
    sizes = length.shape or (1,) * len(direction.shape)
    if len(sizes) != len(direction.shape) or any(
        n not in (1, m) for n, m in zip(sizes, direction.shape)
    ):
        return None
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)

    def combine(g: np.ndarray, v: np.ndarray) -> np.ndarray:
        v = v.astype("float64")
        return g.astype("float64") * v / np.sqrt(np.square(v).sum(axes, keepdims=True))

    return derive(direction.shape, combine, length, direction)


def _spectral_norm(weight: Stored, left: Stored, right: Stored) -> Stored | None:
    """As in evaluation, with the singular vectors as they were saved."""

    def combine(axis: int, w: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        w, u, v = (array.astype("float64") for array in (w, u, v))
        return w / (u @ np.moveaxis(w, axis, 0).reshape(len(u), -1) @ v)

    found = [
        derive(weight.shape, functools.partial(combine, axis), weight, left, right)
        for axis, size in enumerate(weight.shape[:2])
        if left.shape == (size,) and right.shape == (np.prod(weight.shape) // max(size, 1),)
    ]
    # The matrix has a row for each output, and a transposed convolution has those second.
    return dataclasses.replace(found[0], if_transposed=found[-1]) if found else None


def _pruned(weight: Stored, mask: Stored) -> Stored | None:
    return derive(weight.shape, np.multiply, weight, mask) if weight.shape == mask.shape else None


_KINDS: list[tuple[str, tuple[str, ...], Callable[..., Stored | None], str]] = [
    (_OLD, ("g", "v"), _weight_norm, "weight_norm applied"),
    (_NEW, ("original0", "original1"), _weight_norm, "weight_norm applied"),
    (_OLD, ("orig", "u", "v"), _spectral_norm, "spectral_norm applied"),
    (_NEW, ("original", "0._u", "0._v"), _spectral_norm, "spectral_norm applied"),
    (_OLD, ("orig", "mask"), _pruned, "the pruning mask applied"),
]
