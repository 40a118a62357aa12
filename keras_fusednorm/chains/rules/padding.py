"""Zero padding waits for a convolution that can add it as it reads."""

from keras import layers

from keras_fusednorm.chains.known import DATA_FORMAT, Known
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain, Step


class PaddingRule(Rule):
    known = Known(
        (layers.ZeroPadding1D, layers.ZeroPadding2D, layers.ZeroPadding3D),
        settings={"data_format": DATA_FORMAT},
        options=("padding",),
    )
    has_kernel = False

    def apply(self, call: Call) -> Chain:
        layer, shape = call.operation, list(call.x.shape)
        sides = [layer.padding] if isinstance(layer, layers.ZeroPadding1D) else list(layer.padding)
        require(len(shape) == len(sides) + 2)
        call.require_plain_inputs()
        is_first = layer.data_format == "channels_first"
        for axis, zeros in enumerate(sides, 2 if is_first else 1):
            shape[axis] = None if shape[axis] is None else shape[axis] + sum(zeros)
        step = Step(
            visit=call.visit,
            kind="padding",
            word="padding",
            settings={"padding": sides},
            shape=tuple(shape),
            channel_axis=1 if is_first else len(shape) - 1,
            alone=call.alone,
        )
        return call.x.take().then(step)
