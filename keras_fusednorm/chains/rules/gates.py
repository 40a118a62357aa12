"""The parts of a squeeze-and-excite block, where small layers make a tensor's scale of its mean."""

from keras import layers, ops

from keras_fusednorm.chains import report
from keras_fusednorm.chains.known import DATA_FORMAT, Known
from keras_fusednorm.chains.pending import Value
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule
from keras_fusednorm.ops import gate


class Squeeze(Rule):
    """It hands its input on to the other readers, so that backward adds their gradients at once."""

    known = Known(
        (layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D),
        settings={"data_format": DATA_FORMAT},
        options=("keepdims",),
    )

    def apply(self, call: Call) -> Result:
        layer, shape = call.operation, call.x.shape
        rank = 3 if isinstance(layer, layers.GlobalAveragePooling1D) else 4
        is_usual = layer.data_format == "channels_last" and len(shape) == rank and bool(shape[-1])
        if not (call.x.is_shared and is_usual and _is_plain(call)):
            return Declined()
        if (engine := call.engine("gate", derived=False)) is None:
            return Declined()
        report.ran([Part(layer, "squeeze", leads=True)], engine.name)
        x, mean = gate.squeeze(engine, call.x.tensor())
        call.x.resolve(x)
        return ops.reshape(mean, (-1, *[1] * (rank - 2) * layer.keepdims, shape[-1]))


class Excite(Rule):
    known = Known((layers.Multiply,), methods=("call", "_merge_function"))
    functions = ("Multiply",)

    def apply(self, call: Call) -> Result:
        if len(call.inputs) != 2 or not _is_plain(call):
            return Declined()
        x, scale = sorted(call.inputs, key=_is_one_pixel)
        ends = [(len(shape), shape[:1], shape[-1:]) for shape in (x.shape, scale.shape)]
        if not _is_one_pixel(scale) or _is_one_pixel(x) or ends[0] != ends[1] or not x.shape[-1]:
            return Declined()
        if (engine := call.engine("gate", derived=False)) is None:
            return Declined()
        report.ran([Part(call.operation, "excite", leads=True)], engine.name)
        return gate.excite(engine, x.tensor(), scale.tensor())


def _is_plain(call: Call) -> bool:
    has_mask = call.options.get("mask") is not None or any(x.has_mask for x in call.inputs)
    return call.is_in_own_dtype() and not has_mask


def _is_one_pixel(value: Value) -> bool:
    return set(value.shape[1:-1]) == {1}
