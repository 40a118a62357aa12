"""Finds the weights that belong to what was loaded, but have no place in the model."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_fusednorm.weights.contents import Names, SavedLayer, shared_start, split
from keras_fusednorm.weights.doubts import Doubt
from keras_fusednorm.weights.matching import Matching, family
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.wiring import Wiring

_HELPER = re.compile(r"(^|/)(states|\w*(optimizer|metrics?|tracker))(/|$)")
_OF_A_METRIC = re.compile(r"total|count|total_cm|(true|false)_(positives|negatives)")
_LISTS = ("layers", "_operations", "_functional")  # What stands between a model and its layers.


def doubts(
    matching: Matching, wiring: Wiring, scope_is_given: bool, strict: bool
) -> Iterator[Doubt]:
    loaded = [pair.saved for pair in matching.pairs]
    # PEFT moves a layer's own weights down into `base_layer`, beside its adapters.
    owners = {split(layer.path.removesuffix("/base_layer")) for layer in loaded if _is_plain(layer)}
    owners |= {place for layer in loaded if layer.style for place in _of_attention(layer)}
    is_all_attention = any(layer.style and not _attention_of(layer) for layer in loaded)
    families = {family(layer) for layer in loaded}
    tables = [pair for pair in matching.pairs if "embeddings" in pair.target.weights]
    scope = () if scope_is_given else _loaded_scope(matching.pairs)
    for layer in filter(_computes, matching.spare):
        path = split(layer.path)
        is_extra = is_all_attention and layer.is_parameter and len(path) == 1
        alike = [table for table in tables if _could_be_head(layer, table)]
        if layer.is_alias or any(_repeats(layer, table) for table in alike):
            continue
        if is_extra or any(path[:end] in owners for end in range(len(path) + 1)):
            text = "it is part of a layer that was loaded. If it is an adapter, merge it first."
        elif any(_is_tied(table.target.layer, wiring) for table in alike):
            text = "the model's head is tied to its embedding, and the file's is not. Untie it."
        elif not strict:
            continue
        elif family(layer) in families:
            text = (
                "the file has more layers than the model. Check its depth, or pass `strict=False`."
            )
        elif path[: len(scope)] == scope:
            text = (
                "the model has no place for it. Add the layer, or pass `scope` or `strict=False`."
            )
        else:
            continue
        yield Doubt("left_over", repr(layer.path), text)


def _attention_of(projection: SavedLayer) -> Names:
    return (projection.former_names or projection.names)[:-1]


def _of_attention(projection: SavedLayer) -> list[Names]:
    """Its attention module. If that is the whole file, the modules of its matrices."""
    if place := _attention_of(projection):
        return [place]
    return [module for key in projection.style.weights if (module := split(key)[:-1])]


def _could_be_head(layer: SavedLayer, table: Pair) -> bool:
    matrix = layer.weights.get("weight")
    return matrix is not None and matrix.shape == table.target.weights["embeddings"].shape


def _repeats(head: SavedLayer, table: Pair) -> bool:
    source = table.sources[table.target.weights["embeddings"]]
    return len(head.weights) == 1 and np.array_equal(head.weights["weight"].read(), source.read())


def _is_tied(embedding: Any, wiring: Wiring) -> bool:
    """A head of one's own holds the embedding, which so has a second place in the model."""
    return bool(getattr(embedding, "tie_weights", len(wiring.calls_of(embedding)) > 1))


def _is_plain(layer: SavedLayer) -> bool:
    """A block that has parameters of its own, in contrast, holds other layers by right."""
    return bool({"weight", "kernel", "embeddings"} & layer.weights.keys())


def _computes(layer: SavedLayer) -> bool:
    """Counters, indices, metrics and recurrent states are no part of the function."""
    shapes = {role: weight.shape for role, weight in layer.weights.items()}
    is_metric = all(map(_OF_A_METRIC.fullmatch, shapes)) or shapes == {"0": (), "1": ()}
    if layer.dialect != "pytorch" and (is_metric or _HELPER.search(layer.path)):
        return False
    return any(weight.is_float for weight in layer.weights.values())


def _loaded_scope(pairs: list[Pair]) -> Names:
    """The part of the file that stands for the model."""
    holders = (
        pair.saved.scope if pair.saved.holder is None else pair.saved.holder for pair in pairs
    )
    scope = list(shared_start([split(holder) for holder in holders]))
    # If one layer of the model holds all that was loaded, the model is one level further out.
    for _ in shared_start([pair.target.names[:-1] for pair in pairs]):
        scope = scope[:-1]
        while scope and scope[-1] in _LISTS:
            scope.pop()
    return tuple(scope)
