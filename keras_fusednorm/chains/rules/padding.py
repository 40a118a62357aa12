"""Zero padding waits for a convolution that can add it as it reads."""

from keras import layers

from keras_fusednorm.chains.known import DATA_FORMAT, Known
from keras_fusednorm.chains.pending import Pending
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule


class ZeroPadding(Rule):
    known = Known(
        (layers.ZeroPadding1D, layers.ZeroPadding2D),
        settings={"data_format": DATA_FORMAT},
        options=("padding",),
    )

    def apply(self, call: Call) -> Result:
        layer, none = call.operation, (0, 0)
        sides = [layer.padding] if isinstance(layer, layers.ZeroPadding1D) else list(layer.padding)
        if len(call.x.shape) != len(sides) + 2 or call.x.has_mask or not call.is_in_own_dtype():
            return Declined()
        zeros = (
            [none, none, *sides] if layer.data_format == "channels_first" else [none, *sides, none]
        )
        # The input is not taken: unless a convolution follows, the layer's own code will read it.
        before = call.x.pending
        pending = before if before.padding is None else Pending(call.x.tensor())
        return pending.then(Part(layer, "padding"), padding=zeros, unpadded=call.x)
