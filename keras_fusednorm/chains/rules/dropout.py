"""Dropout chooses its values at once. The next kernel applies that, or else its own does."""

import dataclasses

from keras import layers, ops

from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.chains.known import Known, is_number, one_of
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain, KernelStep, Steps
from keras_fusednorm.ops.dropout.op import Dropout, choose
from keras_fusednorm.plans.plan import Slot
from keras_fusednorm.plans.planner import Planner


@dataclasses.dataclass(eq=False, kw_only=True)
class DropoutStep(KernelStep):
    def plan(self, planner: Planner, x: Slot, following: Steps) -> tuple[Slot, Steps]:
        planner.op(self.engine, self.op, {"x": x, **self.inputs}, {"y": (y := x.like())}, [self])
        return y, following


class DropoutRule(Rule):
    known = Known((layers.Dropout,), settings={"rate": is_number, "noise_shape": one_of(None)})
    has_kernel = False

    def apply(self, call: Call) -> Chain:
        layer, dtype = call.operation, call.x.dtype
        call.require_plain_inputs()
        if not call.training or layer.rate == 0:
            return call.x.take()
        require(layer.rate < 1)
        seed = layer.seed_generator
        op = Dropout(float(layer.rate), backend.dropout_multiplies(seed))
        engine, x = call.engine(op), call.x.slot()
        require(x.outline.is_contiguous, "its values do not lie in their order")

        def kept_of(x: Tensor) -> Tensor:
            return choose(engine, ops.shape(x), dtype, op.rate, seed)

        inputs = {"kept": call.planner.function(kept_of, [x], x.like())}
        step = DropoutStep(
            visit=call.visit, kind="dropout", word="dropout", settings={"rate": op.rate},
            inputs=inputs, engine=engine, op=op,
        )  # fmt: skip
        return Chain(x).then(step)
