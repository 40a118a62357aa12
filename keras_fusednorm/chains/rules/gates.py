"""The parts of a squeeze-and-excite block, where small layers make a tensor's scale of its mean."""

import functools

from keras import layers

from keras_fusednorm.chains.known import DATA_FORMAT, Known
from keras_fusednorm.chains.rule import Call, Rule, Value, require
from keras_fusednorm.chains.steps import Chain, Step
from keras_fusednorm.ops import gate
from keras_fusednorm.ops.gate.op import Excite, Squeeze
from keras_fusednorm.plans.plan import Action


class SqueezeRule(Rule):
    """It hands its input on to the other readers, so that backward adds their gradients at once."""

    known = Known(
        (layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D),
        settings={"data_format": DATA_FORMAT},
        options=("keepdims",),
    )
    has_kernel = False

    def apply(self, call: Call) -> Chain:
        layer, shape = call.operation, call.x.shape
        rank = 3 if isinstance(layer, layers.GlobalAveragePooling1D) else 4
        require(layer.data_format == "channels_last" and len(shape) == rank and shape[-1])
        require(call.x.is_shared and not call.x.is_fixed)
        call.require_plain_inputs()
        engine, x = call.engine(Squeeze()), call.x.slot()
        outputs = x.like(), x.like((shape[0], shape[-1]))
        steps = (Step(visit=call.visit, word="squeeze"),)
        work = functools.partial(gate.squeeze, engine)
        call.planner.actions.append(Action(work, (x,), outputs, steps, engine))
        call.x.replace(outputs[0])
        return Chain(call.planner.reshape(outputs[1], (-1, *[1] * (rank - 2) * layer.keepdims, -2)))


class ExciteRule(Rule):
    known = Known((layers.Multiply,), methods=("call", "_merge_function"))
    functions = ("Multiply",)
    has_kernel = False

    def apply(self, call: Call) -> Chain:
        require(len(call.inputs) == 2)
        call.require_plain_inputs()
        x, scale = sorted(call.inputs, key=_is_one_pixel)
        ends = [(len(shape), shape[:1], shape[-1:]) for shape in (x.shape, scale.shape)]
        require(
            _is_one_pixel(scale) and not _is_one_pixel(x) and ends[0] == ends[1] and x.shape[-1]
        )
        engine, steps = call.engine(Excite()), (Step(visit=call.visit, word="excite"),)
        excite, inputs = functools.partial(gate.excite, engine), (x.slot(), scale.slot())
        return Chain(
            call.planner.function(excite, inputs, inputs[0].like(), steps=steps, engine=engine)
        )


def _is_one_pixel(value: Value) -> bool:
    return set(value.shape[1:-1]) == {1}
