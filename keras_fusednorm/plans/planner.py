"""Collects the actions of a plan."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from keras_fusednorm.engines.base import Engine, Op
from keras_fusednorm.ops.program import Reshape
from keras_fusednorm.plans import programs
from keras_fusednorm.plans.executor import RunFunction, RunOp
from keras_fusednorm.plans.plan import Action, Shape, Slot, with_last_reads


class Planner:
    def __init__(self, trains: bool = False) -> None:
        self.actions: list[Action] = []
        self.trains = trains

    def function(
        self,
        function: Callable[..., Any],
        inputs: Iterable[Slot],
        result: Slot | None = None,
        layer: Any = None,
        **account: Any,
    ) -> Slot:
        """`account` has the fields of the action that `explain` reads."""
        result = result or Slot()
        self.actions.append(Action(RunFunction(function, layer), (*inputs,), (result,), **account))
        return result

    def op(
        self,
        engine: Engine,
        op: Op,
        inputs: Mapping[str, Slot],
        outputs: Mapping[str, Slot],
        steps: Sequence[Any],
        **options: Any,
    ) -> None:
        work = RunOp(engine, op, tuple(inputs), tuple(outputs), **options)
        self.actions.append(
            Action(work, (*inputs.values(),), (*outputs.values(),), (*steps,), engine)
        )

    def reshape(self, x: Slot, sizes: Sequence[int]) -> Slot:
        """A size of `-1 - i` is that of x's axis i."""
        shape: Shape = tuple(size if size >= 0 else x.outline.shape[-1 - size] for size in sizes)
        if shape == x.outline.shape:
            return x
        self.actions.append(Action(Reshape(tuple(sizes)), (x,), (y := x.like(shape),)))
        return y

    def may_broadcast(self, a: Slot, b: Slot) -> bool:
        """Whether two tensors with one outline might turn out to differ in an unknown size."""
        batch, *sizes = a.outline.shape
        return None in sizes or (batch is None and a.batch is not b.batch)

    def pair(self, function: Callable[..., Any], a: Slot, b: Slot) -> tuple[Slot, Slot]:
        """For a function of two tensors that gives two with the same outlines."""
        self.actions.append(Action(function, (a, b), results := (a.like(), b.like())))
        return results

    def closed(self, kept: Iterable[Slot]) -> list[Action]:
        """The actions, ready to run. `kept` are the slots that are needed afterwards."""
        kept = set(kept)
        actions = self.actions if self.trains else programs.joined(self.actions, kept)
        return with_last_reads(actions, kept)
