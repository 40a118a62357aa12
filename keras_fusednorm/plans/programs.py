"""Joins each run of native kernels in a plan into one call, which is made if no gradient is due."""

import itertools
from collections.abc import Sequence

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops.program import Line, Program, Reshape
from keras_fusednorm.plans.executor import ReadWeights, RunOp, Weight, execute
from keras_fusednorm.plans.plan import NO_BATCH, Action, Slot, with_last_reads


def joined(actions: list[Action], kept: set[Slot]) -> list[Action]:
    needed, result = set(kept), list[Action]()
    for can_join, group in itertools.groupby(reversed(actions), _can_join):
        run = list(group)[::-1]
        has_kernel = can_join and any(action.engine for action in run)
        result = (_as_program(run, needed) if has_kernel else run) + result
        needed.update(slot for action in run for slot in action.inputs)
    return result


def _can_join(action: Action) -> bool:
    if not isinstance(work := action.work, RunOp):
        return isinstance(work, ReadWeights | Reshape)
    is_full_precision = action.inputs[0].outline.dtype in ("float32", "float64")
    return work.engine is engines.NATIVE and is_full_precision and not (work.moving or work.is_lazy)


def _as_program(run: list[Action], needed: set[Slot]) -> list[Action]:
    """The weights are read before it. A reshape whose result is needed later is done after it."""
    reads = [action for action in run if isinstance(action.work, ReadWeights)]
    inner = [action for action in run if not isinstance(action.work, ReadWeights)]
    needed, reshapes = set(needed), list[Action]()
    for action in reversed(inner):
        if isinstance(action.work, Reshape) and action.outputs[0] in needed:
            reshapes.insert(0, action)
            needed.update(action.inputs)

    made = [slot for action in inner for slot in action.outputs]
    inputs = dict.fromkeys(x for action in inner for x in action.inputs if x not in made)
    outputs = [y for action in inner if action.engine for y in action.outputs if y in needed]
    weights = {y: w for action in reads for y, w in zip(action.outputs, action.work.weights)}
    if not outputs:
        return run
    program = RunProgram(inner, list(inputs), outputs, weights)
    reading = Action(ReadWeights(list(weights.values()), False), (), tuple(weights))
    return [reading, Action(program, tuple(inputs), tuple(outputs)), *reshapes]


class RunProgram:
    def __init__(
        self,
        actions: list[Action],
        inputs: list[Slot],
        outputs: list[Slot],
        weights: dict[Slot, Weight],
    ) -> None:
        self._actions = with_last_reads(actions, set(outputs))
        self._inputs, self._outputs = inputs, outputs
        slots = [*inputs, *(slot for action in actions for slot in action.outputs)]
        names = {slot: f"value{number}" for number, slot in enumerate(slots)}
        self.op = Program(
            tuple(_line(action, names) for action in actions),
            tuple(names[slot] for slot in inputs),
            tuple(names[slot] for slot in outputs),
            frozenset(names[slot] for slot in inputs if slot.batch is NO_BATCH),
        )
        self._kernels = [
            (index, weight.variable)
            for index, weight in enumerate(map(weights.get, inputs))
            if weight and weight.variable is not None and weight.attribute.endswith("kernel")
        ]

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        return backend.shortcut(self._at_once, self._stepwise, tensors)

    def _at_once(self, *tensors: Tensor) -> list[Tensor]:
        for index, variable in self._kernels:
            backend.hold(variable, tensors[index])
        results = engines.NATIVE.forward(
            self.op, dict(zip(self.op.inputs, tensors)), self.op.results
        )
        return [results[name] for name in self.op.results]

    def _stepwise(self, *given: Tensor) -> list[Tensor]:
        tensors = dict(zip(self._inputs, given))
        execute(self._actions, tensors)
        return [tensors[slot] for slot in self._outputs]


def _line(action: Action, names: dict[Slot, str]) -> Line:
    work = action.work
    op, inputs, outputs = work[1:4] if isinstance(work, RunOp) else (work, ("x",), ("y",))
    return Line(
        op,
        dict(zip(inputs, map(names.__getitem__, action.inputs))),
        dict(zip(outputs, map(names.__getitem__, action.outputs))),
    )
