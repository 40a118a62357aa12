"""Runs a plan. Its loop and the kinds of work below are all that touches a tensor."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend, holds
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines import rehearsal
from keras_fusednorm.engines.base import Engine, Op
from keras_fusednorm.layers import calls
from keras_fusednorm.ops import arguments
from keras_fusednorm.plans.plan import Action, Slot


def execute(actions: Sequence[Action], tensors: dict[Slot, Any]) -> None:
    is_rehearsal = rehearsal.current() is not None
    for action in actions:
        with written_down(action) if is_rehearsal else _NOTHING:
            tensors.update(zip(action.outputs, action.work(*[tensors[x] for x in action.inputs])))
        for slot in action.last_reads:
            del tensors[slot]


_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def written_down(action: Action) -> Iterator[None]:
    """For `explain`, with the ops that a fused layer's own code runs meanwhile."""
    current = rehearsal.current()
    assert current is not None
    outer, current.runs = current.runs, []
    try:
        yield
        current.actions.append((action, current.runs))
    finally:
        current.runs = outer


class Weight(NamedTuple):
    layer: keras.Layer
    attribute: str
    dtype: str
    variable: keras.Variable | None  # Only where its value is the weight, with nothing to compute.

    def read(self) -> Tensor:
        with internals.autocast_as(self.layer):
            return arguments.as_tensor(getattr(self.layer, self.attribute), self.dtype)


class ReadWeights:
    def __init__(self, weights: Sequence[Weight], trains: bool) -> None:
        self.weights, self._trains = weights, trains
        self._variables = [weight.variable for weight in weights if weight.variable is not None]

    def __call__(self) -> Sequence[Tensor]:
        if self._trains:
            holds.release(self._variables)  # Their kept copies are about to be outdated.
        values = len(self._variables) == len(self.weights) and backend.stored_values(
            self._variables
        )
        return values or [weight.read() for weight in self.weights]


class RunOp(NamedTuple):
    engine: Engine
    op: Op
    inputs: Names
    outputs: Names
    moving: tuple[tuple[keras.Layer, str], ...] = ()  # Each norm that moves, with its prefix.
    is_lazy: bool = False  # Whether an eager framework may wait until the result is read.

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        inputs = dict(zip(self.inputs, tensors))
        if self.is_lazy:
            return [self.engine.run_later(self.op, inputs)]
        results = self.engine.run(self.op, inputs)
        for layer, prefix in self.moving:
            calls.update_moving_statistics(layer, results, prefix)
        return [results[name] for name in self.outputs]


class RunFunction(NamedTuple):
    """A function with one result, which reads variables as they would be in the layer's call."""

    function: Callable[..., Any]
    layer: Any = None

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        with internals.autocast_as(self.layer):
            return [self.function(*tensors)]
