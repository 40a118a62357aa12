"""While `explain` calls a model on placeholders, plain ops stand in for each engine."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from keras_fusednorm.backend import Site, Tensors
from keras_fusednorm.engines.base import Op, Reference, Style

_this_thread = threading.local()


@dataclasses.dataclass
class Rehearsal:
    site: Site  # Where the model would train.
    choices: Any = None  # To rehearse a model as if `accelerate` had been called with these.
    runs: list[tuple[Op, "StandIn"]] = dataclasses.field(default_factory=list)  # Of one action.
    actions: list[tuple[Any, list[tuple[Op, "StandIn"]]]] = dataclasses.field(default_factory=list)


class StandIn(Reference):
    def __init__(self, name: str, why: str = "") -> None:
        super().__init__(Style())
        self.name, self.why = name, why

    def run(self, op: Op, inputs: Tensors) -> Tensors:
        if rehearsal := current():
            rehearsal.runs.append((op, self))
        return super().run(op, inputs)


def current() -> Rehearsal | None:
    return getattr(_this_thread, "rehearsal", None)


@contextlib.contextmanager
def rehearsing(rehearsal: Rehearsal) -> Iterator[None]:
    outer, _this_thread.rehearsal = current(), rehearsal
    try:
        yield
    finally:
        _this_thread.rehearsal = outer
