"""Pairs layers of equal shapes by their order, and says whether that is a guess."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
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
from keras_fusednorm.weights.targets import Target

Choice = tuple[Target, SavedLayer, str]  # The last is why it is a guess, if it is one.
_Layer = TypeVar("_Layer", Target, SavedLayer)


@dataclasses.dataclass(frozen=True)
class Orderer:
    in_a_row: Callable[[list[Target]], bool]  # Whether each of these feeds the next.
    counted: frozenset[str] = frozenset()  # The names that TensorFlow 1 has numbered by itself.
    # Fusing layers shortens a branch, and Keras lists the layers of a graph by their depth.
    may_shift: bool = False

    def pair(self, targets: list[Target], layers: list[SavedLayer]) -> list[Choice]:
        if not targets or not layers:
            return []
        if len(targets) == len(layers) == 1:
            return [(targets[0], layers[0], "")]
        targets, layers, guess = self._arranged(targets, layers)
        if len(targets) != len(layers):
            guess = guess or "their order, as their numbers differ"
        return [(target, layer, guess) for target, layer in zip(targets, layers)]

    def _arranged(
        self, targets: list[Target], layers: list[SavedLayer]
    ) -> tuple[list[Target], list[SavedLayer], str]:
        orders = {layer.order for layer in layers}
        if orders == {"run"}:
            targets = _by_number(targets) if numbered(targets) else targets
            return targets, layers, "the order in which they ran"
        if "automatic" in orders:
            return self._as_keras_numbers(targets, layers)
        by_path = {layer.path: layer for layer in layers if layer.order == "model" and layer.series}
        if all(target.h5_path in by_path for target in targets):  # As Keras would.
            first = [by_path.pop(target.h5_path or "") for target in targets]
            return self._as_keras_lists(targets, [*first, *by_path.values()])
        by_number = sorted(layers, key=lambda layer: natural_order(layer.path))
        if len(layers) == len(targets) and self._is_counted(by_number) and self.in_a_row(targets):
            return targets, by_number, ""

        has_choice = len(layers) > len(targets) and len({layer.scope for layer in layers}) > 1
        if has_choice or len({layer.series for layer in layers}) > 1:
            raise nothing_tells(targets, layers)
        if orders == {"model"}:
            return self._as_keras_lists(targets, layers)
        if layers[0].recurrent and len({(layer.scope, layer.names) for layer in layers}) == 1:
            return targets, layers, "the order of a stack's cells" * (not self.in_a_row(targets))
        if "trainable" in orders and not numbered(layers):
            frozen_last = sorted(targets, key=lambda target: target.frozen)
            return frozen_last, layers, "their order in the file, which has frozen layers last"
        if "numbers" in orders or numbered(layers):
            targets = _by_number(targets) if numbered(targets) else targets
            layers = layers if "numbers" in orders else _by_number(layers)
            return targets, layers, "the order of the numbers in their names"
        return targets, layers, "the order in which they were made"

    def _as_keras_numbers(
        self, targets: list[Target], layers: list[SavedLayer]
    ) -> tuple[list[Target], list[SavedLayer], str]:
        """Keras counts the layers that a process makes, so the same code gives the same order."""
        if not (numbered(targets) and numbered(layers)):
            raise nothing_tells(targets, layers)
        targets, layers = _by_number(targets), _by_number(layers)
        is_same = all(
            ours == theirs
            for target, layer in zip(targets, layers)
            for ours, theirs in zip(_inside_out(target), _inside_out(layer))
        )
        is_certain = is_same or self.in_a_row(targets)
        return targets, layers, "the order of the numbers in their names" * (not is_certain)

    def _as_keras_lists(
        self, targets: list[Target], layers: list[SavedLayer]
    ) -> tuple[list[Target], list[SavedLayer], str]:
        has_numbers = numbered(targets) and numbered(layers) and bool(layers[0].name)
        if self.may_shift and has_numbers and not self.in_a_row(targets):
            ours, theirs = _by_number(targets), _by_number(layers)
            if len(ours) == len(theirs) and set(zip(ours, theirs)) != set(zip(targets, layers)):
                return (
                    ours,
                    theirs,
                    "the order in which they were made, as fusing reorders branches",
                )
        return targets, layers, ""

    def _is_counted(self, layers: list[SavedLayer]) -> bool:
        """Whether an `nn.Sequential`, or TensorFlow 1, gave the numbers that put them in order."""
        for before, after in itertools.pairwise(layers):
            parts = zip(split(before.path), split(after.path))
            first, second = next(((a, b) for a, b in parts if a != b), ("", ""))
            if before.dialect == "pytorch":
                is_counted = first.isdigit() and second.isdigit()
            else:
                stem = re.sub(r"_[0-9]+$", "", second)
                is_next = stem in (first, re.sub(r"_[0-9]+$", "", first)) and stem in self.counted
                is_counted = before.order == "numbers" and is_next
            if not is_counted:
                return False
        return True


def numbered(*sides: Sequence[Target] | Sequence[SavedLayer]) -> bool:
    """Whether the names differ in nothing but their numbers."""
    names = [each.names for side in sides for each in side]
    return len(grouped(names, lambda chain: without_numbers(chain[-1]) if chain else "")) == 1


def nothing_tells(targets: list[Target], layers: list[SavedLayer]) -> CheckpointError:
    return CheckpointError(
        f"Nothing tells which of the file's {listed(repr(layer.path) for layer in layers)} goes in "
        f"{listed(repr(target.label) for target in targets)}: all have {targets[0].describe()}. "
        "Name the model's layers as the file does, or pass `names` or `scope`."
    )


def _inside_out(layer: Target | SavedLayer) -> Names:
    return layer.names[::-1]


def _by_number(layers: list[_Layer]) -> list[_Layer]:
    """Parts that always have the same name, as attention's do, go by the layer around them."""
    is_fixed = len({layer.name for layer in layers}) == 1
    depth = 2 if is_fixed and all(len(layer.names) > 1 for layer in layers) else 1
    return sorted(layers, key=lambda layer: natural_order("/".join(_inside_out(layer)[:depth])))
