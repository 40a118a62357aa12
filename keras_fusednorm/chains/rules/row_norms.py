"""Layer and RMS norm take in the sum before them, and the dropout on one of its terms."""

from typing import Any

import keras
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.chains import declared, report
from keras_fusednorm.chains.known import Known, is_number, optional
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule, engine_name
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.ops import arguments, rms_norm
from keras_fusednorm.ops.dropout import Dropped


class RowNorm(Rule):
    known = Known(
        (layers.LayerNormalization, layers.RMSNormalization),
        settings={"epsilon": optional(is_number)},
        options=("axis", "center", "scale", "rms_scaling"),
    )

    def op_of(self, layer: keras.Layer) -> str:
        return "layer_norm" if isinstance(layer, layers.LayerNormalization) else "rms_norm"

    def covers(self, layer: keras.Layer) -> bool:
        return super().covers(layer) and not declared.declaration_of(layer)

    def why_stock(self, layer: keras.Layer) -> str | None:
        if (why := super().why_stock(layer)) or isinstance(layer, HasEngine):
            return why
        if self.op_of(layer) == "rms_norm" and not calls.is_over_last_axes(layer):
            return "over inner axes the stock layer lays its scale along the last ones"
        return None

    def apply(self, call: Call) -> Result:
        layer, op, x = call.operation, self.op_of(call.operation), call.x
        engine = call.engine(op)
        if any(value not in (None, False) for key, value in call.options.items() if key != "mask"):
            return Declined("it is given more arguments")
        if engine is None:
            return Declined()
        name, part, before = (
            engine_name(layer, call.choices.engine),
            Part(layer, report.word_for(op), leads=True),
            x.unfinished,
        )
        is_sum = before.residual is not None and before.is_open and not before.norm
        if not is_sum or not call.is_in_own_dtype():
            report.ran([part], engine.name)
            return self.normalize(layer, name, x.tensor())
        report.ran([*before.parts, part], engine.name)
        if before.dropout:
            addends = before.source, Dropped(before.residual, before.dropout)
        else:
            addends = backend.broadcast_together(before.source, before.residual)
        if not x.is_shared and not x.may_be_shared:
            return self.normalize(layer, name, *addends)
        y, total = self.normalize(layer, name, *addends, return_sum=True)
        x.resolve(total)
        return y

    def normalize(
        self,
        layer: keras.Layer,
        engine: str,
        x: Tensor,
        pre_add: Tensor | None = None,
        return_sum: bool = False,
    ) -> Any:
        function = calls.layer_norm if self.op_of(layer) == "layer_norm" else calls.rms_norm
        return function(layer, engine, x, True, pre_add, return_sum)


class DeclaredNorm(RowNorm):
    """Any class may be declared, so this rule is asked about every layer."""

    known = Known(())

    def op_of(self, layer: keras.Layer) -> str:
        return "rms_norm"

    def covers(self, layer: keras.Layer) -> bool:
        return declared.declaration_of(layer) is not None

    def why_stock(self, layer: keras.Layer) -> str | None:
        if replaced := internals.methods_set_on(layer):
            return f"its `{replaced[0]}` has been replaced"
        problem = declared.problem_of(layer)
        return problem and f"it is declared an RMS norm, but {problem}"

    def apply(self, call: Call) -> Result:
        if call.options or call.x.shape[-1] is None:
            return Declined("it is given more arguments")
        return super().apply(call)

    def normalize(
        self,
        layer: keras.Layer,
        engine: str,
        x: Tensor,
        pre_add: Tensor | None = None,
        return_sum: bool = False,
    ) -> Any:
        declaration = declared.declaration_of(layer)
        assert declaration is not None
        return rms_norm(
            arguments.as_tensor(x, layer.compute_dtype), declaration.scale_of(layer),
            epsilon=declaration.epsilon_of(layer), pre_add=pre_add, return_sum=return_sum,
            engine=engine,
        )  # fmt: skip
