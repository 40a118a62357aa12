"""Tells apart layers of equal shapes: by name, else by order, else on a guess."""

import collections
import dataclasses
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TypeVar

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import (
    Names,
    SavedLayer,
    grouped,
    listed,
    natural_order,
    split,
    without_numbers,
)
from keras_fusednorm.weights.targets import Target, is_automatic

Choice = tuple[Target, SavedLayer, str]  # The last is why it is a guess, if it is one.
_Layer = TypeVar("_Layer", Target, SavedLayer)

_CURE = "Name the model's layers as the file does, or pass `names` or `scope`."


@dataclasses.dataclass(frozen=True)
class Chooser:
    automatic: frozenset[str]  # Names that say nothing, with or without a number.
    shared: frozenset[str] = frozenset()  # The other names that both the model and the file have.
    partial: bool = False  # Whether a layer may go without.

    def between(self, targets: list[Target], layers: list[SavedLayer]) -> "Chooser":
        ours = {key for target in targets for chain in self._chains(target) for key in _keys(chain)}
        theirs = {key for layer in layers for chain in self._chains(layer) for key in _keys(chain)}
        return dataclasses.replace(self, shared=frozenset(ours & theirs))

    def choose(self, targets: list[Target], layers: list[SavedLayer]) -> list[Choice]:
        """Each of these targets fits each of these layers."""
        named = list(self._by_name(targets, layers))
        taken = {each for choice in named for each in choice[:2]}
        if len(named) < len(targets) == len(layers) and named and _numbered(targets, layers):
            # Such as conv0, conv1 and conv1, conv2: one of the two counts from 1.
            in_order = _by_order(targets, layers)
            if not {choice[:2] for choice in named} <= {choice[:2] for choice in in_order}:
                return [(*choice[:2], "their order, against their names") for choice in in_order]
        ours, theirs = _without(targets, taken), _without(layers, taken)
        if self.partial and self.shared:  # Whoever renames a layer wants it left out.
            ours = [target for target in ours if not self._chains(target)]
            theirs = [layer for layer in theirs if not self._is_shared(layer)]
        rest = _by_order(ours, theirs)
        if named and rest and _cross(named, rest, targets, layers):
            if any(self._chains(target) and self._chains(layer) for target, layer, _ in rest):
                raise _nothing_tells(ours, theirs)
            rest = [(*choice[:2], "their order, as names placed the others") for choice in rest]
        return named + [
            (
                target,
                layer,
                guess or "their shapes, against their names" * self._is_shared(target, layer),
            )
            for target, layer, guess in rest
        ]

    def _is_shared(self, *sides: Target | SavedLayer) -> bool:
        return any(
            x.name in self.shared and not is_automatic(x.name, self.automatic) for x in sides
        )

    def _chains(self, layer: Target | SavedLayer) -> list[Names]:
        """The ways to spell a layer's place in words that somebody chose."""
        spellings = [layer.names]
        if isinstance(layer, Target):
            spellings.append(layer.spelled(self.automatic))
        chains = [
            tuple(n for n in names if not is_automatic(n, self.automatic)) for names in spellings
        ]
        chains.append(layer.attributes)
        parts = (tuple(part for name in chain for part in split(name)) for chain in chains)
        return list(dict.fromkeys(filter(None, parts)))

    def _by_name(self, targets: list[Target], layers: list[SavedLayer]) -> Iterator[Choice]:
        """Whole names come before their ends, and a name that one layer has before a common one."""
        everyone: list[Target | SavedLayer] = [*targets, *layers]
        chains = {each: self._chains(each) for each in everyone}
        whole, ends = collections.defaultdict(list), collections.defaultdict(list)
        for layer in layers:
            for key in {"_".join(chain) for chain in chains[layer]}:
                whole[key].append(layer)
            for key in {key for chain in chains[layer] for key in _keys(chain)}:
                ends[key].append(layer)
        depth = max((len(chain) for target in targets for chain in chains[target]), default=0)
        taken: set[Target | SavedLayer] = set()
        for dropped, single, index in itertools.product(range(depth), (True, False), (whole, ends)):
            wanted = collections.defaultdict(list)
            for target in targets:
                for key in {key for chain in chains[target] for key in _keys(chain)[dropped:][:1]}:
                    wanted[key].append(target)
            for key in sorted(wanted, key=lambda key: (-len(key), key)):
                ours, theirs = _without(wanted[key], taken), _without(index[key], taken)
                if not ours or len(ours) != len(theirs) or (single and len(ours) > 1):
                    continue
                if self.partial and dropped and len(ends[key]) > len(theirs):
                    continue  # The last of several blocks, which has another name here.
                taken.update(ours, theirs)
                yield from _by_order(ours, theirs)


def _keys(chain: Names) -> list[str]:
    """A name, then ever shorter ends of it. A layer `a_b` is `a.b` and `a/b` too."""
    ends = ("_".join(chain[start:]) for start in range(len(chain)))
    return [
        key for start, key in enumerate(ends) if not start or not key.replace("_", "").isdigit()
    ]


def _by_order(targets: list[Target], layers: list[SavedLayer]) -> list[Choice]:
    if not targets or not layers:
        return []
    if len(targets) == len(layers) == 1:
        return [(targets[0], layers[0], "")]
    guess = "their order, as their numbers differ" * (len(targets) != len(layers))
    by_path = {layer.path: layer for layer in layers if layer.order == "model" and layer.series}
    if all(target.h5_path in by_path for target in targets):  # As Keras would.
        return [(target, by_path[target.h5_path or ""], guess) for target in targets]

    if len({layer.series for layer in layers}) > 1 or (
        len(layers) > len(targets) and len({layer.scope for layer in layers}) > 1
    ):
        raise _nothing_tells(targets, layers)
    orders = {layer.order for layer in layers}
    one_stack = layers[0].recurrent and len({(layer.scope, layer.names) for layer in layers}) == 1
    if orders == {"model"} or one_stack:
        pass
    elif "trainable" in orders and not _numbered(layers):
        targets = sorted(targets, key=lambda target: target.frozen)
        guess = "their order in the file, which has frozen layers last"
    elif "numbers" in orders or _numbered(layers):
        targets = _by_number(targets) if _numbered(targets) else targets
        layers = layers if "numbers" in orders else _by_number(layers)
        guess = "the order of the numbers in their names"
    else:
        guess = "the order in which they were made"
    return [(target, layer, guess) for target, layer in zip(targets, layers)]


def _numbered(*sides: Sequence[Target] | Sequence[SavedLayer]) -> bool:
    """Whether the names differ in nothing but their numbers."""
    names = [each.names for side in sides for each in side]
    return len(grouped(names, lambda chain: without_numbers(chain[-1]) if chain else "")) == 1


def _without(layers: list[_Layer], taken: Container[object]) -> list[_Layer]:
    return [layer for layer in layers if layer not in taken]


def _by_number(layers: list[_Layer]) -> list[_Layer]:
    return sorted(layers, key=lambda layer: natural_order(layer.name))


def _cross(
    named: list[Choice], rest: list[Choice], targets: list[Target], layers: list[SavedLayer]
) -> bool:
    """Whether one of the rest is on one side of a named layer in the model, and not in the file."""
    if len({layer.series for layer in layers}) > 1:
        return False

    def passed(side: Iterable[Target | SavedLayer]) -> dict[Target | SavedLayer, int]:
        side = list(side)
        return dict(zip(side, itertools.accumulate(int(each in fixed) for each in side)))

    fixed = {each for choice in named for each in choice[:2]}
    count = passed(targets) | passed(layers)
    return any(count[target] != count[layer] for target, layer, _ in rest)


def _nothing_tells(targets: list[Target], layers: list[SavedLayer]) -> CheckpointError:
    return CheckpointError(
        f"Nothing tells which of the file's {listed(repr(layer.path) for layer in layers)} goes in "
        f"{listed(repr(target.label) for target in targets)}: all have "
        f"{targets[0].describe()}. {_CURE}"
    )
