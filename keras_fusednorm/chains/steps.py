"""Steps, and chains of them: the work that layers have asked for, and that is not yet in the plan.

A step waits because a kernel may be able to apply it for nothing, as that kernel reads its input
or writes its result. Each op lists the kinds of steps that it can apply.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_fusednorm.backend import Tensor
from keras_fusednorm.plans.plan import Shape, Slot
from keras_fusednorm.plans.planner import Planner


class Visit(NamedTuple):
    """One call of a layer or an op, for `explain`."""

    operation: Any
    shapes: tuple[Shape, ...] = ()  # Those of its inputs.


@dataclasses.dataclass(eq=False, kw_only=True)
class Step:
    """One layer's work on a tensor."""

    visit: Visit
    kind: str = ""  # As the ops name it in their `reads` and `writes`.
    word: str = ""  # As `explain` names it.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the op.
    inputs: Mapping[str, Slot] = dataclasses.field(default_factory=dict)  # The op's other tensors.
    shape: Shape | None = None  # The result's, if the step changes it.
    channel_axis: int | None = None  # If it matters which axis that is.
    alone: Callable[..., Tensor] | None = None  # The framework's way: (x, *inputs) -> result.

    def plan(self, planner: Planner, x: Slot, following: "Steps") -> tuple[Slot, "Steps"]:
        """Puts it into the plan. Returns the result, and the steps that it has not taken along."""
        assert self.alone is not None
        inputs = (x, *self.inputs.values())
        y = x.like(self.shape, all(slot.outline.is_contiguous for slot in inputs))
        planner.function(self.alone, inputs, y, self.visit.operation, steps=(self,))
        return y, following


Steps = tuple[Step, ...]


@dataclasses.dataclass(eq=False, kw_only=True)
class KernelStep(Step):
    """A step that has an op of its own."""

    engine: Any
    op: Any
    before: Steps = ()  # Those that it applies as it reads.

    def can_write(self, kinds: Sequence[str]) -> bool:
        return count_in_order(self.op.writes, kinds) == len(kinds)


def count_in_order(allowed: Iterable[str], kinds: Iterable[str]) -> int:
    """How many of the first `kinds` are among those allowed, in the order in which these stand."""
    remaining, count = list(allowed), 0
    for kind in kinds:
        if kind not in remaining:
            break
        remaining, count = remaining[remaining.index(kind) + 1 :], count + 1
    return count


def merged(steps: Iterable[Step], field: str, prefix: str = "") -> dict[str, Any]:
    """The `settings` or the `inputs` of all of them."""
    return {prefix + name: item for step in steps for name, item in getattr(step, field).items()}


class Chain:
    """A tensor that has yet to be computed: the `source` after some steps. It never changes."""

    def __init__(
        self,
        source: Slot,
        steps: Steps = (),
        handed_out: Mapping[int, Slot] | None = None,
        moments: tuple[int, Mapping[str, Slot]] | None = None,
    ) -> None:
        self.source, self.steps = source, steps
        # By a count of steps, the tensor that Python code was handed at that point.
        self.handed_out = handed_out or {}
        # An axis, and the source's mean and variance along it, if its kernel has computed them.
        self.moments = moments

    @property
    def shape(self) -> Shape:
        shapes = [step.shape for step in self.steps if step.shape is not None]
        return shapes[-1] if shapes else self.source.outline.shape

    @property
    def slots(self) -> list[Slot]:
        found = [slot for step in self.steps for slot in step.inputs.values()]
        moments = self.moments[1].values() if self.moments else ()
        return [self.source, *found, *self.handed_out.values(), *moments]

    @property
    def on_kernels(self) -> int:
        """How many of the first steps belong to a kernel, as its own or as those that it writes."""
        for index, step in reversed(list(enumerate(self.steps))):
            if isinstance(step, KernelStep):
                kinds = [later.kind for later in self.steps[index + 1 :]]
                return index + 1 + count_in_order(step.op.writes, kinds)
        return 0

    def can_write(self, kind: str) -> bool:
        """Whether its last kernel could also apply such a step as it writes."""
        for index, step in reversed(list(enumerate(self.steps))):
            if isinstance(step, KernelStep):
                return step.can_write([*(later.kind for later in self.steps[index + 1 :]), kind])
        return False

    def then(self, step: Step) -> "Chain":
        return Chain(self.source, (*self.steps, step), self.handed_out)

    def finish(self, planner: Planner, count: int | None = None) -> Slot:
        """Puts its first steps into the plan, by default all of them."""
        count = len(self.steps) if count is None else count
        # A tensor that was handed out will do, unless it comes from the middle of a kernel's steps.
        done = max([0, *(n for n in self.handed_out if self.on_kernels <= n <= count)])
        x, steps = self.handed_out.get(done, self.source), self.steps[done:count]
        while steps:
            x, steps = steps[0].plan(planner, x, steps[1:])
        return x
