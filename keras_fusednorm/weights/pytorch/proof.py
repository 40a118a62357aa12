"""Compares a model's run with a module's, and finds the place where they part."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from keras_fusednorm.weights.checks import activations
from keras_fusednorm.weights.contents import grouped, listed
from keras_fusednorm.weights.doubts import Doubt
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.pytorch import gaps, watching
from keras_fusednorm.weights.pytorch.running import Run, Step
from keras_fusednorm.weights.pytorch.watching import Record, Value, Watched

_MOST_SIBLINGS = 6  # How many layers back an exchange is tried. Each costs a run of the model.


class Loaded(NamedTuple):
    """A call of a layer that got weights, and the parts of the module that they came from."""

    record: Record
    pairs: list[Pair]
    first: str  # The part that takes its input.
    last: str  # The part that gives its output.

    @property
    def name(self) -> str:
        return repr(self.record.layer.name)

    @property
    def counterpart(self) -> str:
        return f"module {self.first!r}" if self.first else "the module"


@dataclasses.dataclass
class Comparison:
    """Of two runs on one example.

    Attributes:
        ours: The model's. It has only what does not depend on a layer that got no weights.
        theirs: The module's.
        pairs: Which weights went where.
        tolerance: The largest gap that counts as rounding.
        is_partial: Whether only a part of the model, or of the module, is ported.
    """

    ours: Watched
    theirs: Run
    pairs: list[Pair]
    tolerance: float
    is_partial: bool

    @functools.cached_property
    def loaded(self) -> list[Loaded]:
        by_layer = grouped(self.pairs, lambda pair: id(watching.layer_of(pair.target)))
        found = []
        for record in self.ours.records:
            if pairs := by_layer.get(id(record.layer)):
                parts = [self._part_of(pair) for pair in pairs]
                found.append(Loaded(record, pairs, parts[0], parts[-1]))
        return found

    @functools.cached_property
    def error(self) -> float:
        """Of the outputs. For a partial port, of the last values that both sides compute."""
        if not self.is_partial or (self.ours.outputs and self._of_outputs <= self.tolerance):
            return self._of_outputs
        records = self.ours.records[self.ours.records.index(self.loaded[-1].record) :]
        values = [*(record.outputs[0] for record in records if record.outputs), *self.ours.outputs]
        return min(self._gap(value, self.theirs.values) for value in values)

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance

    def agrees(self, call: Loaded) -> bool:
        """Its output may be that of a later part, if the layer has an activation of its own."""
        return self._gap_of(call, self.theirs.values) <= self.tolerance

    def reach(self) -> int:
        """How many of the loaded layers come before the first that differs."""
        for index, call in enumerate(self.loaded):
            following = self.loaded[index + 1 : index + 2]
            is_in_stack = any(after.last == call.last != "" for after in following)
            if is_in_stack or self.agrees(call):
                continue
            if self._must_agree(call) or not any(map(self.agrees, following)):
                return index
        return len(self.loaded)

    def inner_doubts(self) -> list[Doubt]:
        """Outputs may agree only because the example, or a zero gain, hides a layer's work."""
        for call in self.loaded:
            if self._must_agree(call) and not self.agrees(call):
                text = f"the outputs agree, but its own {self._difference(call)}."
                return [Doubt("setting", call.record.layer.name, text)]
        return []

    def progress(self) -> tuple[int, bool]:
        return self.reach(), self.holds

    def exchanges(self) -> Iterator[tuple[Pair, Pair]]:
        """Guesses that may be the wrong way round, at the place where the two sides part."""
        guessed = [call for call in self.loaded if all(pair.paired_by for pair in call.pairs)]
        reached = self.loaded[: self.reach() + 1]
        for call in [call for call in reversed(reached) if call in guessed][:_MOST_SIBLINGS]:
            # It reads what another module does. Layers with one input, as a gate's are, all do.
            for other in guessed[guessed.index(call) + 1 :]:
                if _shapes(call) == _shapes(other) and self._has_input_of(call, other.first):
                    yield call.pairs[0], other.pairs[0]

    def beyond_the_proof(self) -> list[str]:
        """In a partial port, the last layers, whose results the module does not have."""
        if not self.is_partial or self._of_outputs <= self.tolerance:
            return []
        found = itertools.takewhile(
            lambda record: all(
                self._gap(x, self.theirs.values) > self.tolerance for x in record.outputs
            ),
            reversed(self.ours.records),
        )
        return [repr(record.layer.name) for record in found][::-1]

    def explain(self) -> str:
        index = self.reach()
        start = self.loaded[index - 1] if index else None
        after = f"layer {start.name}" if start else "the input"
        if index == len(self.loaded):
            return (
                f"They part between {after} and the output{self._layers_between(start, None)}. "
                f"The {self._difference_of_outputs()}."
            )
        call = self.loaded[index]
        if self._has_input_of(call, call.first):
            return (
                f"The first layer that differs is {call.name}. It gets the same input as "
                f"{call.counterpart}, but its {self._difference(call)}. Check its settings."
            )
        return (
            f"They part between {after} and layer {call.name}{self._layers_between(start, call)}. "
            f"That layer gets another input than {call.counterpart}, and its "
            f"{self._difference(call)}."
        )

    @functools.cached_property
    def _of_outputs(self) -> float:
        """The module may give more outputs than the model. After a guess, their order counts."""
        keeps_order = any(pair.paired_by for pair in self.pairs)
        keys, start, worst = {key for key, _ in self.theirs.outputs}, 0, 0.0
        for value in self.ours.outputs:
            is_named = bool(value.key) and value.key in keys
            found = [
                (gaps.between(value, other), index)
                for index, (key, other) in enumerate(self.theirs.outputs)
                if (
                    key == value.key
                    if is_named
                    else index >= start or other.ndim > value.array.ndim
                )
            ]
            gap, index = min(found, default=(math.inf, start))
            worst, start = max(worst, gap), index if keeps_order and not is_named else 0
        return worst if self.ours.outputs else math.inf

    def _part_of(self, pair: Pair) -> str:
        return self.theirs.part_for(pair.saved.module or "")

    def _steps(self, part: str) -> list[Step]:
        return self.theirs.steps.get(part, [])

    def _own_outputs(self, call: Loaded) -> list[np.ndarray]:
        return [x for step in self._steps(call.last) for x in step.outputs]

    def _gap(self, value: Value, others: list[np.ndarray]) -> float:
        return gaps.in_any_order(value, others, self.tolerance)

    def _gap_of(self, call: Loaded, others: list[np.ndarray]) -> float:
        """The part's own outputs come first, since they are the likeliest."""
        if not call.record.outputs:
            return math.inf
        own = self._gap(call.record.outputs[0], self._own_outputs(call))
        return own if own <= self.tolerance else min(own, self._gap(call.record.outputs[0], others))

    def _must_agree(self, call: Loaded) -> bool:
        """Whether the layer does just what one module does, so that nothing excuses a gap."""
        layer, (pair, *others) = call.record.layer, call.pairs
        has_activation = activations.name_of(getattr(layer, "activation", None)) != "linear"
        is_plain = type(layer).__module__.startswith("keras.") and not has_activation
        is_whole = not others and not pair.saved.is_parameter and pair.saved.module == call.last
        sizes = {x.size for x in self._own_outputs(call)}
        return is_plain and is_whole and any(v.array.size in sizes for v in call.record.outputs)

    def _has_input_of(self, call: Loaded, part: str) -> bool:
        theirs = [x for step in self._steps(part) for x in step.inputs[:1]]
        ours = call.record.inputs[:1]
        return any(gaps.are_alike(value, x, self.tolerance) for value in ours for x in theirs)

    def _difference(self, call: Loaded) -> str:
        theirs = self._own_outputs(call)
        gap = self._gap_of(call, [] if self._must_agree(call) else self.theirs.values)
        is_comparable = math.isfinite(self._gap_of(call, []))
        return _in_words(gap if is_comparable else math.inf, call.record.outputs[:1], theirs[:1])

    def _difference_of_outputs(self) -> str:
        theirs = [x for _, x in self.theirs.outputs]
        return _in_words(self.error, self.ours.outputs, theirs)

    def _layers_between(self, start: Loaded | None, end: Loaded | None) -> str:
        records = self.ours.records
        first = records.index(start.record) + 1 if start else 0
        between = records[first : records.index(end.record) if end else None]
        names = listed(repr(record.layer.name) for record in between)
        return f", where the model has {names or 'no layer'}"


def _shapes(call: Loaded) -> tuple[type[keras.Layer], list[str]]:
    return type(call.record.layer), [pair.target.describe() for pair in call.pairs]


def _in_words(gap: float, ours: list[Value], theirs: list[np.ndarray]) -> str:
    if any(np.isnan(x).any() for x in (*theirs, *(value.array for value in ours))):
        return "output has a NaN, on one side or both"
    if math.isfinite(gap):
        return f"output differs by {gap:.2g} of the module's largest value"
    shapes = [listed(str(x.shape) for x in side) for side in ([v.array for v in ours], theirs)]
    return f"output has shape {shapes[0]}, and the module's {shapes[1]}"
