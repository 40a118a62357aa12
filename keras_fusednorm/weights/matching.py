"""Decides which of a file's layers fills which of a model's. It reads shapes, never values."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.packing.layout import Layout
from keras_fusednorm.weights.contents import (
    Contents,
    SavedLayer,
    Stored,
    derive,
    natural_order,
    parent,
    without_numbers,
)
from keras_fusednorm.weights.targets import Target, Weight, cudnn_layout

Pairs = list[tuple[Target, SavedLayer]]

# Weights that share a shape with each other, so that only their names tell them apart.
_NAMED_ROLES = {"gamma", "beta", "moving_mean", "moving_variance"}
_SHOWN = 8


def match(contents: Contents, targets: list[Target], scope: str | None, strict: bool) -> Pairs:
    """Pairs the model with the whole file, or else with the one scope of it that fits."""
    layers = contents.layers if scope is None else within(contents.layers, scope)
    try:
        return _match_all(contents, layers, targets, strict=True)
    except CheckpointError as error:
        failure = error

    fits: dict[tuple[str, ...], tuple[str, Pairs]] = {}
    for candidate in _scopes(layers):
        try:
            pairs = _match_all(contents, within(layers, candidate), targets, strict=True)
        except CheckpointError:
            continue
        fits[tuple(saved.path for _, saved in pairs)] = candidate, pairs  # The narrowest wins.
    if len(fits) > 1:
        names = _listed([repr(name) for name, _ in fits.values()])
        raise CheckpointError(
            f"Several scopes fit the model equally: {names}. Pass one as `scope`."
        )
    if fits:
        return next(iter(fits.values()))[1]
    if not strict and (pairs := _match_all(contents, layers, targets, strict=False)):
        return pairs
    raise failure


def within(layers: list[SavedLayer], scope: str) -> list[SavedLayer]:
    scope = scope.strip("/")
    found = [layer for layer in layers if f"{layer.path}/".startswith(f"{scope}/") or not scope]
    found = found or [layer for layer in layers if layer.name == scope]
    if not found:
        choices = _scopes(layers) or [layer.path for layer in layers]
        raise CheckpointError(
            f"The file has no weights under scope={scope!r}. It has: {_listed(map(repr, choices))}."
        )
    return found


def pair_weights(target: Target, saved: SavedLayer) -> dict[Weight, Stored] | None:
    """Each of the target's weights with its source, or None if the two layers do not fit."""
    wanted, held = target.weights, saved.weights
    if len(wanted) != len(held) or (target.recurrent, target.backward) != (
        saved.recurrent,
        saved.backward,
    ):
        return None
    positional = all(role.isdigit() for role in held)
    if not positional and _NAMED_ROLES & (wanted.keys() ^ held.keys()):
        return None
    renamed = iter([stored for role, stored in held.items() if role not in wanted])
    pairs = {weight: held.get(role) or next(renamed) for role, weight in wanted.items()}
    return pairs if all(w.shape == stored.shape for w, stored in pairs.items()) else None


def _match_all(
    contents: Contents, layers: list[SavedLayer], targets: list[Target], strict: bool
) -> Pairs:
    layers = list(_interpret(layers, targets))
    by_path = {layer.path: layer for layer in layers}
    if contents.format == "keras3-h5" and all(t.h5_path in by_path for t in targets):
        pairs = [(target, by_path[target.h5_path or ""]) for target in targets]  # As Keras would.
        pairs = [pair for pair in pairs if pair_weights(*pair)]
    else:
        pairs = []
        for alike in _grouped_by_shape(targets):
            taken = {id(saved) for _, saved in pairs}
            fitting = [s for s in layers if id(s) not in taken and pair_weights(alike[0], s)]
            pairs += _match_alike(
                alike, fitting, strict, in_order=not any(s.series for s in fitting)
            )
        pairs.sort(key=lambda pair: targets.index(pair[0]))
    if strict:
        _check_complete(contents, layers, targets, pairs)
    return pairs


def _grouped_by_shape(targets: list[Target]) -> list[list[Target]]:
    groups = collections.defaultdict(list)
    for target in targets:
        roles = tuple(
            (role in _NAMED_ROLES and role, w.shape) for role, w in target.weights.items()
        )
        groups[target.recurrent, target.backward, roles].append(target)
    return list(groups.values())


def _match_alike(
    targets: list[Target], layers: list[SavedLayer], strict: bool, in_order: bool
) -> Pairs:
    """Pairs layers that all have the same shapes: by name if the names agree, or else by order."""
    if not layers:
        return []
    by_name = [(t, [s for s in layers if _same_name(t, s)]) for t in targets]
    named = [(target, found[0]) for target, found in by_name if len(found) == 1]
    distinct = len({id(saved) for _, saved in named}) == len(named)
    equal = len(targets) == len(layers)
    if distinct and len(named) == min(len(targets), len(layers)) and (equal or not strict):
        return named

    one_series = len({layer.series for layer in layers}) == 1
    one_scope = len({layer.scope for layer in layers}) == 1
    if not one_series or not (one_scope or len(layers) <= len(targets)):
        raise CheckpointError(
            f"Nothing tells which of the file's {_listed(repr(s.path) for s in layers)} goes in "
            f"{_listed(repr(t.label) for t in targets)}: all have {targets[0].describe()}. Pass "
            "`scope`, or name the model's layers as the file does."
        )
    if not in_order and len({without_numbers(t.name) for t in targets}) == 1:
        # The file is numbered in the order its layers were made, and so is the model.
        targets = sorted(targets, key=lambda target: natural_order(target.name))
    return list(zip(targets, layers))


def _same_name(target: Target, saved: SavedLayer) -> bool:
    flat = saved.path.replace("/", "_")
    return target.name == saved.name or (
        "_" in target.name and f"_{flat}".endswith(f"_{target.name}")
    )


def _check_complete(
    contents: Contents, layers: list[SavedLayer], targets: list[Target], pairs: Pairs
) -> None:
    used = {id(saved) for _, saved in pairs}
    spare = [layer for layer in layers if id(layer) not in used]
    filled = {id(target) for target, _ in pairs}
    if missing := [target for target in targets if id(target) not in filled]:
        raise CheckpointError(_explain_missing(contents, missing, spare))

    # A file may hold more than the model, but not a deeper version of it.
    families = {_family(saved) for _, saved in pairs}
    if extra := [layer for layer in spare if _family(layer) in families]:
        raise CheckpointError(
            f"The file has more layers than the model: no place for "
            f"{_listed(f'{s.path!r} ({s.describe()})' for s in extra)}. Check the model's depth, "
            "or pass `scope`, or `strict=False` to load what fits."
        )


def _family(layer: SavedLayer) -> tuple[Any, ...]:
    ranks = [(role, len(stored.shape)) for role, stored in layer.weights.items()]
    return layer.scope, *(["recurrent"] if layer.recurrent else ranks)


def _explain_missing(contents: Contents, missing: list[Target], spare: list[SavedLayer]) -> str:
    first = missing[0]
    similar = [s for s in spare if (s.recurrent or s.opaque) == first.recurrent] or spare
    lines = [f"The {contents.format} file has no weights of the shapes that the model needs for:"]
    lines += [f"  {target.label}: {target.describe()}" for target in missing[:_SHOWN]]
    lines += [f"  and {len(missing) - _SHOWN} more"] * (len(missing) > _SHOWN)
    lines += ["What it has unused:" if similar else "It has no layer left unused."]
    lines += [f"  {layer.path}: {layer.describe()}" for layer in similar[:_SHOWN]]

    def bias_ranks(layers: Sequence[Any]) -> set[int]:
        cells = [list(layer.weights.values()) for layer in layers if layer.recurrent]
        return {
            len(w[2].shape) for w in cells if len(w) == 3 and w[1].shape[-1] == 3 * w[1].shape[0]
        }

    if len(bias_ranks([first]) | bias_ranks(similar)) == 2:
        lines.append(
            "One GRU has reset_after=True (as cuDNN and PackedGRU do) and the other False. They "
            "compute different functions, and no conversion exists: use a stock GRU that matches."
        )
    if contents.format == "keras3-object" and not any(
        s.recurrent == first.recurrent for s in spare
    ):
        lines.append(
            "Keras 3 leaves the weights of RNN(StackedRNNCells(...)), and of layers in a plain "
            "list, out of a tf.train.Checkpoint. Save such a model as .weights.h5 instead."
        )
    lines.append("Check the sizes, `scale`, `center` and `use_bias`; or pass `strict=False`.")
    return "\n".join(lines)


def _interpret(layers: list[SavedLayer], targets: list[Target]) -> Iterator[SavedLayer]:
    """Resolves what only the model can tell: a buffer's architecture, and a nameless cell."""
    cells = [target for target in targets if target.recurrent]
    for layer in layers:
        if layer.opaque:
            yield from _open_buffer(layer, cells)
        elif layer.as_cell and not any(pair_weights(target, layer) for target in targets):
            fits = any(pair_weights(cell, layer.as_cell) for cell in cells)
            yield layer.as_cell if fits else layer
        else:
            yield layer


def _open_buffer(layer: SavedLayer, cells: list[Target]) -> Iterator[SavedLayer]:
    buffer = layer.weights["opaque_kernel"]
    runs = (cudnn_layout(cells[start:], math.prod(buffer.shape)) for start in range(len(cells)))
    layout, run = next(filter(None, runs), (None, ()))
    if layout is None:
        yield layer
        return
    whole = dataclasses.replace(buffer, read=functools.cache(buffer.read))
    for index, cell in enumerate(run):
        weights = {
            role: derive(weight.shape, functools.partial(_cut, layout, weight.label), whole)
            for role, weight in cell.weights.items()
        }
        yield dataclasses.replace(
            layer, path=f"{layer.path}/opaque_kernel[{index}]".lstrip("/"), weights=weights,
            series=without_numbers(layer.path) + "/", recurrent=True, backward=cell.backward,
            conversion="cut from a cuDNN buffer, by the model's sizes",
        )  # fmt: skip


def _cut(layout: Layout, label: str, buffer: Any) -> Any:
    return layout.unpack(buffer.reshape(-1))[label]


def _scopes(layers: list[SavedLayer]) -> list[str]:
    found = set()
    for scope in (layer.scope for layer in layers):
        while scope:
            found.add(scope)
            scope = parent(scope)
    return sorted(found, key=natural_order)


def _listed(items: Any) -> str:
    items = list(items)
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more
