"""Finds out which of the model's weights each slot in a file was saved for.

A TensorFlow checkpoint records it. An HDF5 file lists the slots of whatever was not frozen, in the
order of the model, so there the shapes have to fit that order in exactly one way.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.packing.layout import Layout, batch_norm_fields
from keras_fusednorm.weights.contents import SavedOptimizer, Shape, grouped
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.targets import Target, Weight, cudnn_layout

Owner = str | Layout  # A weight's label, or the layout by label of a buffer.
_Run = tuple[Target, list[Weight]]  # Weights of one layer that were trained or frozen together.


class CannotCarry(Exception):
    """Says why a file's state does not fit this optimizer."""


def find(shapes: list[Shape], saved: SavedOptimizer, pairs: list[Pair]) -> list[Owner]:
    """An owner for each of the variables that the file's optimizer trained."""
    by_keys = {stored.keys: weight for pair in pairs for weight, stored in pair.sources.items()}
    known = [by_keys.get(stored.keys) for stored in saved.trained or ()] or [None] * len(shapes)
    if len(known) != len(shapes) or any(w and w.shape != s for w, s in zip(known, shapes)):
        raise CannotCarry("it was saved for other variables")
    rest = [shape for shape, weight in zip(shapes, known) if weight is None]
    if saved.trained is None:
        pairs = _in_file_order(pairs)
    runs = _runs(pairs, set(known))
    trained = {pair.target for pair in pairs if pair.saved.was_trainable is not False}
    # A layer is frozen as a whole, as a rule. Only if that explains nothing were single weights.
    for choices in (runs, [(target, [weight]) for target, weights in runs for weight in weights]):
        ways = _Alignment(rest, choices, only_buffers=saved.trained is not None).ways()
        if len(ways) > 1:
            flagged = [run for run in choices if run[0] in trained]
            ways = _Alignment(rest, flagged, saved.trained is not None).ways()
            if len(ways) != 1:
                raise CannotCarry("the file does not tell which layers were frozen")
        if ways:
            owners = iter(ways[0])
            return [weight.label if weight else next(owners) for weight in known]
    raise CannotCarry("it trained variables that the model lacks")


def trained_the_same(
    saved: SavedOptimizer, pairs: list[Pair], trained: list[tuple[Any, str | None]]
) -> bool:
    """Whether it is certain that the file's optimizer trained these, in this order.

    Each is a variable, and the name of a weight in it if it is a buffer.
    """
    if saved.trained is not None:
        keys = {
            (id(w.variable), w.key if hasattr(w.variable, "buffer_layout") else None): stored.keys
            for pair in pairs
            for w, stored in pair.sources.items()
        }
        return all(
            keys.get((id(variable), name), theirs.keys) == theirs.keys
            for (variable, name), theirs in zip(trained, saved.trained)
        )
    if _in_file_order(pairs) != pairs:
        return False
    if all(pair.saved.was_trainable is not None for pair in pairs):
        return all(pair.saved.was_trainable == pair.target.layer.trainable for pair in pairs)
    return all(pair.target.layer.trainable for pair in pairs)


def _in_file_order(pairs: list[Pair]) -> list[Pair]:
    if all(pair.saved.position is not None for pair in pairs):
        return sorted(pairs, key=lambda pair: pair.saved.position or 0)
    places = {pair.target.h5_path for pair in pairs}
    has_moved = any(pair.saved.path != pair.target.h5_path for pair in pairs)
    if has_moved and {pair.saved.path for pair in pairs} == places:
        raise CannotCarry("layers have changed places")
    return pairs


def _runs(pairs: list[Pair], placed: set[Weight | None]) -> list[_Run]:
    runs, seen = [], set()
    for target in (pair.target for pair in pairs):
        able, weights = set(map(id, internals.could_train(target.layer))), []
        for weight in target.weights.values():
            # Two layers that share a variable both save it.
            identity = id(weight.variable), weight.key
            if id(weight.variable) in able and identity not in seen and weight not in placed:
                weights.append(weight)
            seen.add(identity)
        runs += [(target, weights)] if weights else []
    return runs


class _Alignment:
    """The ways to explain a list of shapes by some of the runs, in their order."""

    def __init__(self, shapes: list[Shape], runs: list[_Run], only_buffers: bool) -> None:
        self._shapes, self._runs, self._only_buffers = shapes, runs, only_buffers
        self._by_variable = grouped(
            (w for _, weights in runs for w in weights), lambda w: id(w.variable)
        )

    def ways(self) -> list[list[Owner]]:
        """No more than two, which is enough to show that it is ambiguous."""
        # By a run and a shape: the ways to explain the shapes before, each as nested (rest, last).
        reached: dict[int, dict[int, list[Any]]] = collections.defaultdict(dict, {0: {0: [None]}})
        weights_left = sum(len(weights) for _, weights in self._runs)
        for start, (_, weights) in enumerate(self._runs):
            for done, trails in reached.pop(start, {}).items():
                if len(self._shapes) - done > weights_left:
                    continue
                for end, owners in self._steps(start, done):
                    found = reached[end].setdefault(done + len(owners), [])
                    found += [(trail, owners) for trail in trails][: 2 - len(found)]
            weights_left -= len(weights)
        return [_unrolled(trail) for trail in reached[len(self._runs)].get(len(self._shapes), [])]

    def _steps(self, start: int, done: int) -> Iterator[tuple[int, list[Owner]]]:
        """A run was frozen, or was trained as it is, or begins a buffer."""
        yield start + 1, []
        weights = self._runs[start][1]
        shapes = self._shapes[done : done + len(weights)]
        if not self._only_buffers and shapes == [weight.shape for weight in weights]:
            yield start + 1, [weight.label for weight in weights]
        if shapes and len(shapes[0]) == 1 and (layout := self._buffer(start, shapes[0][0])):
            labels = set[str]()
            for end in range(start, len(self._runs)):
                labels.update(weight.label for weight in self._runs[end][1])
                if len(labels) >= len(layout.shapes):
                    break
            # A buffer of one vector is the same thing as that vector.
            is_new = self._only_buffers or shapes != [weight.shape for weight in weights]
            if labels == layout.shapes.keys() and is_new:
                yield end + 1, [layout]

    def _buffer(self, start: int, size: int) -> Layout | None:
        """The layout, by label, of a buffer of this size that would begin with this run."""
        target, (first, *_) = self._runs[start]
        own = getattr(first.variable, "buffer_layout", None)
        labels = {weight.key: weight.label for weight in self._by_variable[id(first.variable)]}
        if own and own.size == size and labels.keys() == own.shapes.keys():
            return Layout(
                dataclasses.replace(field, name=labels[field.name]) for field in own.fields
            )
        weights = target.weights
        vectors = [weights[key].label for key in ("gamma", "beta") if key in weights]
        if "moving_mean" in weights and len(vectors) * first.shape[0] == size:
            return Layout(batch_norm_fields(first.shape[0], vectors))
        following = (run[0] for run in itertools.islice(self._runs, start, None))
        cells = dict.fromkeys(itertools.takewhile(lambda each: each.recurrent, following))
        found = cudnn_layout(list(cells), size)
        return found[0] if found else None


def _unrolled(trail: Any) -> list[Owner]:
    steps = []
    while trail:
        trail, owners = trail
        steps.append(owners)
    return [owner for owners in reversed(steps) for owner in owners]
