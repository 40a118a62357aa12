"""An embedding's lookup stays the framework's. In `fit`, its gradient is handed on as rows."""

from keras import layers, ops

from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.chains.known import Known, one_of
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain, Step
from keras_fusednorm.ops import arguments
from keras_fusednorm.training import step

_WHY = "a lookup has no arithmetic to save"


class EmbeddingRule(Rule):
    known = Known(
        (layers.Embedding,),
        methods=("call", "embeddings"),
        settings={"lora_enabled": one_of(False)},
        options=("input_dim", "output_dim", "mask_zero", "weights", "lora_rank", "lora_alpha"),
    )
    dtypes = (*arguments.FLOATS, "int32", "int64")

    def apply(self, call: Call) -> Chain:
        layer = call.operation
        require(not backend.has_row_gradients, _WHY)

        def look_up(ids: Tensor) -> Tensor:
            current = step.current()
            if current is None or not current.takes_rows:
                return type(layer).call(layer, ids)
            ids = ids if arguments.dtype_of(ids).startswith("int") else ops.cast(ids, "int32")
            y = backend.look_up(layer.embeddings, ids, current.rows)
            return arguments.as_tensor(y, layer.compute_dtype)

        steps = (Step(visit=call.visit),)
        return Chain(
            call.planner.function(look_up, [call.x.slot()], None, layer, steps=steps, why=_WHY)
        )
