"""A sum is the residual of the norm before it, or waits for a layer norm after it."""

from typing import Any

from keras import layers

from keras_fusednorm.chains.known import Known
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain, Step
from keras_fusednorm.plans.plan import Slot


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


def _dropped_residual(call: Call, dropped: Chain) -> Step:
    dropout: Any = dropped.steps[0]
    drop, add = dropout.alone, call.alone
    return Step(
        visit=call.visit,
        kind="dropped_residual",
        word="dropout + residual",
        settings=dropout.settings,
        inputs={"residual": dropped.source, **dropout.inputs},
        alone=lambda x, residual, kept: add(x, drop(residual, kept)),
    )
