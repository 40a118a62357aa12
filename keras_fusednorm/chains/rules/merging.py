"""A sum is the residual of the norm before it, or waits for a layer norm after it."""

from keras import layers

from keras_fusednorm.chains import report
from keras_fusednorm.chains.known import Known
from keras_fusednorm.chains.pending import Pending, Value
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule


class Add(Rule):
    known = Known((layers.Add,), methods=("call", "_merge_function"))
    functions = ("Add",)

    def apply(self, call: Call) -> Result:
        if len(call.inputs) != 2:
            return Declined("a kernel takes one residual")
        first, second = call.inputs
        if first.has_mask or second.has_mask:
            return Declined("it merges masks")
        if first.shape != second.shape:
            return Declined("it broadcasts")
        if not call.is_in_own_dtype():
            return Declined("it mixes dtypes")
        part = Part(call.operation, "residual")
        for main, other in ((second, first), (first, second)):
            if main is not other and _takes_residual(main):
                norm = main.pending.norm
                assert norm is not None
                if _takes_residual(other):
                    report.note(other.pending.parts, f"{norm.layer.name} absorbs the Add")
                residual = other.tensor()
                return main.take().then(part, residual=residual)
        for dropped, other in ((second, first), (first, second)):
            if dropped is not other and dropped.unfinished.is_dropped and not dropped.is_shared:
                before = dropped.unfinished
                steps = {"residual": before.source, "dropout": before.dropout}
                return Pending(other.tensor(), parts=before.parts).then(part, **steps)
        return Pending(first.tensor()).then(part, residual=second.tensor())


def _takes_residual(value: Value) -> bool:
    pending = value.unfinished
    has_room = pending.residual is None and pending.is_open
    return pending.norm is not None and has_room and not value.is_shared
