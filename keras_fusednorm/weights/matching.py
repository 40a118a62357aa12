"""Decides which of a file's layers fills which of a model's. It reads shapes, never values."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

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
from keras_fusednorm.weights.targets import Finder, Target

Renaming = Mapping[str, str | Sequence[str]] | Callable[[str], str | None]
_Told = tuple[list[SavedLayer], list[Target]]  # Layers that `names` puts together.
_SHOWN = 8


class Matching(NamedTuple):
    pairs: list[Pair]
    spare: list[SavedLayer]  # The file's layers that are in no pair.


def match(
    contents: Contents, targets: list[Target], scope: str | None, names: Renaming, chooser: Chooser
) -> Matching:
    """Pairs the model with the whole file, or else with the one scope of it that fits."""
    layers = contents.layers if scope is None else within(contents.layers, scope)
    if isinstance(names, Mapping):
        told = list(_by_mapping(layers, Finder(targets), names))
    else:
        layers, told = _by_function(layers, Finder(targets), names)
    given, unused, taken = list[Pair](), list[SavedLayer](), set[Target | SavedLayer]()
    for theirs, ours in told:
        found = _as_told(contents, theirs, ours, chooser)
        given += found.pairs
        unused += found.spare
        taken.update(theirs, (pair.target for pair in found.pairs))
    rest = [target for target in targets if target not in taken]
    found = _search(
        contents, [layer for layer in layers if layer not in taken], rest, chooser, given
    )
    places = {target: place for place, target in enumerate(targets)}
    return Matching(
        sorted(given + found.pairs, key=lambda pair: places[pair.target]), unused + found.spare
    )


def family(layer: SavedLayer) -> tuple[Any, ...]:
    """Equal for the layers that a deeper version of a model would have more of."""
    ranks = [(role, len(stored.shape)) for role, stored in layer.weights.items()]
    scope = without_numbers(layer.scope) if layer.dialect == "pytorch" else layer.scope
    return scope, *(["recurrent"] if layer.recurrent else ranks)


def within(layers: list[SavedLayer], scope: str) -> list[SavedLayer]:
    scope = scope.strip("/")
    found = _by_prefix(layers).get(split(scope)) or [s for s in layers if scope in s.names]
    if not found:
        choices = _scopes(layers) or [layer.path for layer in layers]
        raise CheckpointError(
            f"The file has no weights under scope={scope!r}. It has: {listed(map(repr, choices))}."
        )
    return found


def _by_mapping(
    layers: list[SavedLayer], finder: Finder, names: Mapping[str, str | Sequence[str]]
) -> Iterator[_Told]:
    """A layer's own entry comes before its model's."""
    by_name = collections.defaultdict(list)
    for layer in layers if names else ():
        chain = split("/".join(layer.names))
        for key in {chain[start:end] for end in range(len(chain) + 1) for start in range(end)}:
            by_name[key].append(layer)
    by_path, taken = _by_prefix(layers), set[Target | SavedLayer]()
    for name in sorted(names, key=lambda name: -len(split(name))):
        theirs = by_path.get(split(name)) or by_name.get(split(name))
        if not theirs:
            known = dict.fromkeys(repr("/".join(s.names) or s.path) for s in layers)
            raise CheckpointError(f"`names` has {name!r}, but the file has only {listed(known)}.")
        ours = [t for hits in finder.require(names[name]) for t, _ in hits if t not in taken]
        theirs = [layer for layer in theirs if layer not in taken]
        taken.update(ours, theirs)
        yield theirs, ours


def _by_function(
    layers: list[SavedLayer], finder: Finder, rename: Callable[[str], str | None]
) -> tuple[list[SavedLayer], list[_Told]]:
    """A new name that is a layer's says where it goes. Any other is matched as usual."""

    def ask(names: Sequence[str], separator: str) -> str:
        old = separator.join(names)
        if not isinstance(new := rename(old), str | None):
            raise TypeError(f"`names` must return a name or None, but gave {new!r} for {old!r}.")
        return old if new is None else new

    def look_up(name: str) -> tuple[Target, ...]:
        hits = finder.get(name)
        return tuple(t for t, depth in hits if len(t.names) - depth <= bool(t.projection))

    renamed, told = [], collections.defaultdict(list)
    for layer in layers:
        separator = "." if layer.dialect == "pytorch" else "/"
        inner = layer.names[-1:] if layer.projection else ()
        name = ask(
            layer.names[: len(layer.names) - len(inner)] or split(layer.path) * (not layer.dialect),
            separator,
        )
        ours = look_up(name)
        if inner and not ours:  # The function may name each projection, and not their module.
            ours = look_up(ask(split(layer.path), separator))
        layer = dataclasses.replace(layer, names=(*split(name), *inner), former_names=layer.names)
        renamed.append(layer)
        told[ours].append(layer)
    # Where several layers of each side have one name, the rest of their names may tell them apart.
    return renamed, [
        (theirs, list(ours)) for ours, theirs in told.items() if ours and _is_one_layer(ours)
    ]


def _is_one_layer(targets: Sequence[Target]) -> bool:
    return (
        len({target.names[: len(target.names) - bool(target.projection)] for target in targets})
        == 1
    )


def _as_told(
    contents: Contents, theirs: list[SavedLayer], ours: list[Target], chooser: Chooser
) -> Matching:
    if len(theirs) == len(ours) == 1 and theirs[0].projection != ours[0].projection:
        names = split(theirs[0].path)
        theirs = [
            dataclasses.replace(
                theirs[0], projection=ours[0].projection, style=None, former_names=names
            )
        ]
    orderer = chooser.orderer
    if all(target.recurrent for target in ours):  # A list gives the order of a stack.
        orderer = dataclasses.replace(orderer, in_a_row=lambda _: True)
    found = _pair_up(theirs, ours, dataclasses.replace(chooser, orderer=orderer, partial=False))
    if not chooser.partial:
        _check_complete(contents, found, ours)
    return found


def _search(
    contents: Contents,
    layers: list[SavedLayer],
    targets: list[Target],
    chooser: Chooser,
    given: list[Pair],
) -> Matching:
    def complete(candidates: list[SavedLayer]) -> Matching:
        found = _pair_up(candidates, targets, chooser)
        _check_complete(contents, found, targets)
        return found

    def is_deeper(found: Matching) -> bool:
        families = {family(pair.saved) for pair in (*found.pairs, *given)}
        return any(family(layer) in families for layer in found.spare)

    whole, failure = None, None
    try:
        whole = complete(layers)
    except CheckpointError as error:
        failure = error
    if whole and not (targets and is_deeper(whole)):
        return whole

    fits: dict[tuple[str, ...], tuple[str, Matching]] = {}
    by_path, others = _by_prefix(layers), sum(not target.recurrent for target in targets)
    for scope in _scopes(layers):
        inside = by_path.get(split(scope), [])
        with contextlib.suppress(CheckpointError):
            if len(inside) >= others and not is_deeper(found := complete(inside)):
                fits[tuple(p.saved.path for p in found.pairs)] = scope, found  # The narrowest wins.
    if len(fits) > 1:
        scopes = listed(repr(scope) for scope, _ in fits.values())
        raise CheckpointError(
            f"Several scopes fit the model equally: {scopes}. Pass one as `scope`."
        )
    if fits:
        return next(iter(fits.values()))[1]
    if whole:
        return whole
    if chooser.partial and ((found := _pair_up(layers, targets, chooser)).pairs or given):
        return found
    assert failure is not None
    raise failure


def _pair_up(layers: list[SavedLayer], targets: list[Target], chooser: Chooser) -> Matching:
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
            for target, layer, why in chooser.choose(alike, free):
                if pair := pairing.pair(target, layer):
                    pair.paired_by = why
                    pairs.append(pair)
                    taken.add(layer)
    return Matching(pairs, [layer for layer in layers if layer not in taken])


def _check_complete(contents: Contents, found: Matching, targets: list[Target]) -> None:
    filled = {pair.target for pair in found.pairs}
    if missing := [target for target in targets if target not in filled]:
        raise CheckpointError(_explain_missing(contents, missing, found.spare))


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
