"""Decides which of a file's layers fills which of a model's. It reads shapes, never values."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import buffers, pairing
from keras_fusednorm.weights.contents import (
    Contents,
    SavedLayer,
    grouped,
    listed,
    natural_order,
    parent,
    split,
    without_numbers,
)
from keras_fusednorm.weights.lookalikes import Chooser
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.targets import Target, finder

Renaming = Mapping[str, str | Sequence[str]]
_SHOWN = 8


def match(
    contents: Contents, targets: list[Target], scope: str | None, names: Renaming, chooser: Chooser
) -> list[Pair]:
    """Pairs the model with the whole file, or else with the one scope of it that fits."""
    layers = contents.layers if scope is None else within(contents.layers, scope)
    given = list(_as_told(contents, layers, targets, names, chooser))
    taken = {key for pair in given for stored in pair.sources.values() for key in stored.keys}
    filled = {pair.target for pair in given}
    layers = [s for s in layers if not any(w.keys[0] in taken for w in s.weights.values())]
    rest = [target for target in targets if target not in filled]
    pairs = given + _search(contents, layers, rest, chooser, given)
    places = {target: place for place, target in enumerate(targets)}
    return sorted(pairs, key=lambda pair: places[pair.target])


def within(layers: list[SavedLayer], scope: str) -> list[SavedLayer]:
    scope = scope.strip("/")
    found = _by_prefix(layers).get(split(scope)) or [s for s in layers if scope in s.names]
    if not found:
        choices = _scopes(layers) or [layer.path for layer in layers]
        raise CheckpointError(
            f"The file has no weights under scope={scope!r}. It has: {listed(map(repr, choices))}."
        )
    return found


def _as_told(
    contents: Contents,
    layers: list[SavedLayer],
    targets: list[Target],
    names: Renaming,
    chooser: Chooser,
) -> Iterator[Pair]:
    """The pairs that `names` asks for. A layer's own entry comes before its model's."""
    by_name, find = collections.defaultdict(list), finder(targets)
    for layer in layers:
        chain = split("/".join(layer.names))
        for key in {chain[start:end] for end in range(len(chain) + 1) for start in range(end)}:
            by_name[key].append(layer)
    by_path, taken = _by_prefix(layers), set[Target | SavedLayer]()
    for name in sorted(names, key=lambda name: -len(split(name))):
        theirs = by_path.get(split(name)) or by_name.get(split(name))
        if not theirs:
            known = dict.fromkeys(repr("/".join(s.names) or s.path) for s in layers)
            raise CheckpointError(f"`names` has {name!r}, but the file has only {listed(known)}.")
        ours = [target for found in find(names[name]) for target, _ in found if target not in taken]
        theirs = [layer for layer in theirs if layer not in taken]
        taken.update(ours, theirs)
        pairs, spare = _pair_up(theirs, ours, dataclasses.replace(chooser, partial=False))
        if not chooser.partial:
            _check_complete(contents, spare, ours, pairs)
        yield from pairs


def _search(
    contents: Contents,
    layers: list[SavedLayer],
    targets: list[Target],
    chooser: Chooser,
    given: list[Pair],
) -> list[Pair]:
    def complete(candidates: list[SavedLayer]) -> list[Pair]:
        pairs, spare = _pair_up(candidates, targets, chooser)
        _check_complete(contents, spare, targets, pairs, given)
        return pairs

    try:
        return complete(layers)
    except CheckpointError as error:
        failure = error

    fits: dict[tuple[str, ...], tuple[str, list[Pair]]] = {}
    by_path, others = _by_prefix(layers), sum(not target.recurrent for target in targets)
    for scope in _scopes(layers) if targets else ():
        try:
            if len(inside := by_path.get(split(scope), [])) >= others:
                pairs = complete(inside)
                fits[tuple(pair.saved.path for pair in pairs)] = scope, pairs  # The narrowest wins.
        except CheckpointError:
            continue
    if len(fits) > 1:
        scopes = listed(repr(scope) for scope, _ in fits.values())
        raise CheckpointError(
            f"Several scopes fit the model equally: {scopes}. Pass one as `scope`."
        )
    if fits:
        scope, pairs = next(iter(fits.values()))
        return pairs
    if chooser.partial and ((pairs := _pair_up(layers, targets, chooser)[0]) or given):
        return pairs
    raise failure


def _pair_up(
    layers: list[SavedLayer], targets: list[Target], chooser: Chooser
) -> tuple[list[Pair], list[SavedLayer]]:
    """The pairs, and the file's layers that are in none."""
    layers = list(buffers.interpret(layers, targets))
    chooser, pairs, taken = chooser.between(targets, layers), [], set()
    by_size = grouped(layers, pairing.sizes)
    for sizes, ours in grouped(targets, pairing.sizes).items():
        theirs = by_size.get(sizes, [])
        samples = {pairing.kind(layer): layer for layer in theirs}
        fitting = {
            kind: frozenset(k for k, layer in samples.items() if pairing.pair(target, layer))
            for kind, target in {pairing.kind(target): target for target in ours}.items()
        }
        for kinds, alike in grouped(ours, lambda t: fitting[pairing.kind(t)]).items():  # noqa: B023
            free = [
                layer for layer in theirs if layer not in taken and pairing.kind(layer) in kinds
            ]
            choices = chooser.choose(alike, free)
            guessed = grouped(choices, lambda choice: choice[2])
            words = {why: _guess(group, why) for why, group in guessed.items() if why}
            for target, layer, why in choices:
                if pair := pairing.pair(target, layer):
                    pair.guess = words.get(why, pair.guess)
                    pairs.append(pair)
                    taken.add(layer)
    return pairs, [layer for layer in layers if layer not in taken]


def _guess(choices: list[tuple[Target, SavedLayer, str]], why: str) -> str:
    return f"{listed(f'{t.label} <- {s.path}' for t, s, _ in choices)}: paired by {why}."


def _check_complete(
    contents: Contents,
    spare: list[SavedLayer],
    targets: list[Target],
    pairs: list[Pair],
    given: Sequence[Pair] = (),
) -> None:
    filled = {pair.target for pair in pairs}
    if missing := [target for target in targets if target not in filled]:
        raise CheckpointError(_explain_missing(contents, missing, spare))

    # A file may hold more than the model, but not a deeper version of it.
    families = {_family(pair.saved) for pair in (*pairs, *given)}
    if extra := [layer for layer in spare if _family(layer) in families]:
        raise CheckpointError(
            f"The file has more layers than the model: no place for "
            f"{listed(f'{s.path!r} ({s.describe()})' for s in extra)}. Check the model's depth, "
            "or pass `scope`, or `strict=False` to load what fits."
        )


def _family(layer: SavedLayer) -> tuple[Any, ...]:
    ranks = [(role, len(stored.shape)) for role, stored in layer.weights.items()]
    scope = without_numbers(layer.scope) if layer.dialect == "pytorch" else layer.scope
    return scope, *(["recurrent"] if layer.recurrent else ranks)


def _explain_missing(contents: Contents, missing: list[Target], spare: list[SavedLayer]) -> str:
    first = missing[0]
    similar = [s for s in spare if (s.recurrent or s.opaque) == first.recurrent] or spare
    lines = [f"The {contents.format} file has no weights of the shapes that the model needs for:"]
    lines += [f"  {target.label}: {target.describe()}" for target in missing[:_SHOWN]]
    lines += [f"  and {len(missing) - _SHOWN} more"] * (len(missing) > _SHOWN)
    lines += ["What it has unused:" if similar else "It has no layer left unused."]
    lines += [f"  {layer.path}: {layer.describe()}" for layer in similar[:_SHOWN]]

    variants = {layer.settings.get("reset_after") for layer in similar}
    if {getattr(first.layer, "reset_after", None), *variants} >= {True, False}:
        lines.append(
            "One GRU has reset_after=True (like cuDNN, PyTorch and PackedGRU) and the other False. "
            "They compute different functions, and no conversion exists: use a GRU that matches."
        )
    if contents.format == "keras3-object" and not any(
        s.recurrent == first.recurrent for s in spare
    ):
        lines.append(
            "Keras 3 leaves the weights of RNN(StackedRNNCells(...)), and of layers in a plain "
            "list, out of a tf.train.Checkpoint. Save such a model as .weights.h5 instead."
        )
    if first.recurrent and any(s.dialect == "pytorch" and not s.recurrent for s in similar):
        lines.append(
            "A flat vector of PyTorch's parameters is not read: `parameters_to_vector` and cuDNN "
            "put the biases in different places. Save the module's `state_dict()`."
        )
    lines.append("Check the sizes, `scale`, `center` and `use_bias`; or pass `strict=False`.")
    return "\n".join(lines)


def _by_prefix(layers: list[SavedLayer]) -> dict[tuple[str, ...], list[SavedLayer]]:
    found = collections.defaultdict(list)
    for layer in layers:
        path = split(layer.path)
        for end in range(len(path) + 1):
            found[path[:end]].append(layer)
    return found


def _scopes(layers: list[SavedLayer]) -> list[str]:
    found = set()
    for scope in (layer.scope for layer in layers):
        while scope:
            found.add(scope)
            scope = parent(scope)
    return sorted(found, key=natural_order)
