"""Keeps plans, each for as long as the layers that it was decided from stay the same."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.engines import rehearsal
from keras_fusednorm.plans.plan import Plan
from keras_fusednorm.walking import walk

_PLANS_FOR_A_LAYER = 64
_generation = [object()]


def outdate_all() -> None:
    """For a change that no layer's attributes show."""
    _generation[0] = object()


class Plans:
    """Those of one layer, or of one graph with this many nodes. Any thread may ask for one."""

    def __init__(self, nodes: int = 1) -> None:
        self._kept: dict[Hashable, tuple[Plan, _Snapshot]] = {}
        self._most_nodes, self._nodes = _PLANS_FOR_A_LAYER * nodes, 0

    def get(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        """`key` has all that the plan depends on, other than the layers themselves."""
        if rehearsal.current() or backend.is_tracing_python():
            return make()
        plan, snapshot = self._kept.get(key, (None, None))
        if plan and snapshot and snapshot.is_current():
            return plan
        plan = make()
        snapshot = _Snapshot(plan.layers)
        if self._nodes >= self._most_nodes:
            self._kept, self._nodes = {}, 0
        if not snapshot.has_tensors():
            self._kept[key] = plan, snapshot
            self._nodes += max(len(plan.layers), 1)
        return plan


class _Snapshot:
    """Every attribute of some layers, of their sublayers and of their classes."""

    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        parts = [part for layer in layers for _, part in walk(layer)]
        classes = {kind for part in parts for kind in type(part).__mro__} - {*keras.Layer.__mro__}
        self._views: list[Any] = [_generation, *(vars(kind).values() for kind in classes)]
        self._views += [view for part in parts for view in internals.state_views(part)]
        self._values = list(itertools.chain.from_iterable(self._views))

    def is_current(self) -> bool:
        if sum(map(len, self._views)) != len(self._values):
            return False
        try:
            return all(map(operator.is_, itertools.chain.from_iterable(self._views), self._values))
        except RuntimeError:  # Another thread has just given one of the layers a new attribute.
            return False

    def has_tensors(self) -> bool:
        """A recurrent cell has its dropout mask for the length of one call. Nothing may keep it."""
        return any(map(backend.is_dense, self._values))
