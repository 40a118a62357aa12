"""Dropout chooses its values at once, and waits for an Add and a layer norm to apply that."""

from keras import layers, ops

from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.chains.known import Known, is_number, one_of
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain, Step
from keras_fusednorm.ops.dropout import Dropout
from keras_fusednorm.ops.row_norm.op import RowNorm

_ROW_NORMS = (layers.LayerNormalization, layers.RMSNormalization)


class DropoutRule(Rule):
    known = Known((layers.Dropout,), settings={"rate": is_number, "noise_shape": one_of(None)})
    has_kernel = False

    def apply(self, call: Call) -> Chain:
        layer, dtype = call.operation, call.x.dtype
        call.require_plain_inputs()
        if not call.training or layer.rate == 0:
            return call.x.take()
        require(layer.rate < 1 and call.circumstances.may_wait)
        require(call.circumstances.may_meet(_ROW_NORMS))
        require(call.engine(RowNorm("layer", 1, 0.0)).name == "native")
        x, rate = call.x.slot(), float(layer.rate)
        require(x.outline.is_contiguous)

        def choose(x: Tensor) -> Tensor:
            return backend.kept(ops.shape(x), dtype, rate, layer.seed_generator)

        step = Step(
            visit=call.visit,
            kind="dropout",
            word="dropout",
            settings={"rate": rate},
            inputs={"kept": call.planner.function(choose, [x], x.like())},
            alone=lambda x, kept: Dropout(kept, rate).apply(x),
        )
        return Chain(x).then(step)
