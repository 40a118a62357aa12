"""Tells apart layers of equal shapes: by name, else by order, else on a guess."""

import collections
import dataclasses
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import TypeVar

import keras

from keras_fusednorm.weights.checks import activations
from keras_fusednorm.weights.contents import Contents, Names, SavedLayer, split
from keras_fusednorm.weights.ordering import Choice, Orderer, nothing_tells, numbered
from keras_fusednorm.weights.targets import Target, automatic_names, is_automatic
from keras_fusednorm.weights.wiring import Call, Wiring

_Layer = TypeVar("_Layer", Target, SavedLayer)


@dataclasses.dataclass(frozen=True)
class Chooser:
    orderer: Orderer
    automatic: frozenset[str] = frozenset()  # Names that say nothing, with or without a number.
    shared: frozenset[str] = frozenset()  # The other names that both the model and the file have.
    roots: frozenset[Names] = frozenset()  # The parts of the model that stand for the whole file.
    partial: bool = False  # Whether a layer may go without.

    @classmethod
    def of(cls, model: keras.Layer, wiring: Wiring, contents: Contents, partial: bool) -> "Chooser":
        automatic = automatic_names(model)
        parts = {part for layer in contents.layers for part in (*split(layer.path), *layer.names)}
        orderer = Orderer(
            in_a_row=lambda targets: wiring.in_a_row([target.lineage for target in targets]),
            # TensorFlow 1 leaves the first of a name without a number, but for a stack's cells.
            counted=frozenset({*parts, "cell"}),
            may_shift=any(map(_could_be_fused, wiring.calls)),
        )
        if contents.format == "pytorch":
            # PyTorch makes up no names: a module `dense` is called so on purpose, unless it came
            # from Keras along with a `dense_1`.
            stems = (part.rpartition("_") for part in parts)
            automatic &= {stem for stem, _, number in stems if number.isdigit()}
        return cls(orderer, automatic, partial=partial)

    def between(self, targets: list[Target], layers: list[SavedLayer]) -> "Chooser":
        ours = [chain for target in targets for chain in self._chains(target)]
        theirs = [chain for layer in layers for chain in self._chains(layer)]
        ends = collections.Counter(key for chain in theirs for key in _keys(chain))
        unique = {key for key in map("_".join, theirs) if ends[key] == 1}
        return dataclasses.replace(
            self,
            shared=frozenset(key for chain in ours for key in _keys(chain) if key in ends),
            roots=frozenset(
                chain[:start]
                for chain in ours
                for start in range(len(chain))
                if "_".join(chain[start:]) in unique
            ),
        )

    def choose(self, targets: list[Target], layers: list[SavedLayer]) -> list[Choice]:
        """Each of these targets fits each of these layers."""
        named = list(self._by_name(targets, layers))
        taken = {each for choice in named for each in choice[:2]}
        if len(named) < len(targets) == len(layers) and named and numbered(targets, layers):
            # Such as conv0, conv1 and conv1, conv2: one of the two counts from 1.
            in_order = self.orderer.pair(targets, layers)
            if not {choice[:2] for choice in named} <= {choice[:2] for choice in in_order}:
                return [(*choice[:2], "their order, against their names") for choice in in_order]
        ours, theirs = _without(targets, taken), _without(layers, taken)
        if len(theirs) > len(ours):
            theirs = [layer for layer in theirs if not layer.is_alias]
        if self.partial and self.shared:  # Whoever renames a layer wants it left out.
            ours = [target for target in ours if not self._chains(target)]
            theirs = [layer for layer in theirs if not self._is_shared(layer)]
        rest = self.orderer.pair(ours, theirs)
        if named and rest and layers[0].order != "run" and _cross(named, rest, targets, layers):
            if any(self._chains(target) and self._chains(layer) for target, layer, _ in rest):
                raise nothing_tells(ours, theirs)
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
                is_rooted = index is whole and all(
                    any(chain[:dropped] in self.roots for chain in chains[t]) for t in ours
                )
                if self.partial and dropped and len(ends[key]) > len(theirs) and not is_rooted:
                    continue  # The last of several blocks, which has another name here.
                taken.update(ours, theirs)
                yield from self.orderer.pair(ours, theirs)


def _could_be_fused(call: Call) -> bool:
    """Whether it may be one layer in the model and several in the file, or the other way round."""
    if "Normalization" in call.kind:
        sequel = activations.sequel(call)
        return bool(sequel.own or sequel.following)
    return call.get("num_layers", 1) != 1 or (
        call.get("return_sequences") is True
        and len(call.readers) == 1
        and call.readers[0].kind == call.kind
    )


def _keys(chain: Names) -> list[str]:
    """A name, then ever shorter ends of it. A layer `a_b` is `a.b` and `a/b` too."""
    ends = ("_".join(chain[start:]) for start in range(len(chain)))
    return [
        key for start, key in enumerate(ends) if not start or not key.replace("_", "").isdigit()
    ]


def _without(layers: list[_Layer], taken: Container[object]) -> list[_Layer]:
    return [layer for layer in layers if layer not in taken]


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
