"""A sum is the residual of the norm before it, or waits for a layer norm after it."""

import dataclasses

from keras import layers

from keras_fusednorm.chains.known import Known
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain, Step, Steps
from keras_fusednorm.plans.plan import Slot
from keras_fusednorm.plans.planner import Planner


class AddRule(Rule):
    known = Known((layers.Add,), methods=("call", "_merge_function"))
    functions = ("Add",)
    has_kernel = False

    def apply(self, call: Call) -> Chain:
        require(len(call.inputs) == 2, "a kernel takes only one residual")
        first, second = call.inputs
        require(not (first.has_mask or second.has_mask), "it merges masks")
        require(first.shape == second.shape, "it broadcasts")
        require(call.is_in_own_dtype, "it mixes dtypes")
        pairs = [(second, first), (first, second)] if first is not second else []
        for main, other in pairs:
            if main.can_write("residual"):
                return main.then(residual_step(call, other.slot()))
        for dropped, other in pairs:
            if [step.kind for step in dropped.chain.steps] == ["dropout"] and not dropped.is_shared:
                return Chain(other.slot()).then(_dropped_residual(call, dropped.chain))
        return Chain(first.slot()).then(residual_step(call, second.slot()))


def residual_step(call: Call, residual: Slot) -> Step:
    return Step(
        visit=call.visit,
        kind="residual",
        word="residual",
        settings={"has_residual": True},
        inputs={"residual": residual},
        alone=call.alone,
    )


@dataclasses.dataclass(eq=False, kw_only=True)
class DroppedResidualStep(Step):
    dropout: Step

    def plan(self, planner: Planner, x: Slot, following: Steps) -> tuple[Slot, Steps]:
        """Where no layer norm takes it, the dropout's kernel runs, and then the plain Add."""
        residual, _ = self.dropout.plan(planner, self.inputs["residual"], ())
        addition = Step(visit=self.visit, inputs={"residual": residual}, alone=self.alone)
        return addition.plan(planner, x, following)


def _dropped_residual(call: Call, dropped: Chain) -> Step:
    (dropout,) = dropped.steps
    return DroppedResidualStep(
        visit=call.visit,
        kind="dropped_residual",
        word="dropout + residual",
        settings=dropout.settings,
        inputs={"residual": dropped.source, **dropout.inputs},
        alone=call.alone,
        dropout=dropout,
    )
