"""Max and average pooling apply what is pending as they read."""

import functools

import keras
from keras import layers

from keras_fusednorm.backend import backend
from keras_fusednorm.chains.known import DATA_FORMAT, Known, one_of
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule
from keras_fusednorm.chains.windowed import Geometry, WindowedCall
from keras_fusednorm.ops.pool.op import LARGEST_SIDE, Pool


class Pooling(Rule):
    known = Known(
        (
            layers.MaxPooling1D, layers.MaxPooling2D,
            layers.AveragePooling1D, layers.AveragePooling2D,
        ),
        settings={
            "padding": one_of("valid", "same"),
            "data_format": DATA_FORMAT,
            "pool_mode": one_of("max", "average"),
        },
        options=("pool_size", "strides"),
    )  # fmt: skip
    is_derived = False

    def op_of(self, layer: keras.Layer) -> str:
        return "pooling"

    def why_stock(self, layer: keras.Layer) -> str | None:
        is_padded = layer.pool_mode == "average" and layer.padding == "same"
        if is_padded and backend.pads_same_differently("average"):
            return "this release of Keras pads it in a way of its own"
        return super().why_stock(layer)

    def apply(self, call: Call) -> Result:
        layer, shape = call.operation, call.x.shape
        if (engine := call.engine("pooling", derived=False)) is None:
            return Declined()
        size = tuple(layer.pool_size)
        geometry = Geometry(size, layer.strides, (1,) * len(size), layer.padding, layer.data_format)
        if not call.is_in_own_dtype():
            return Declined("it computes in another dtype")
        if len(shape) != len(size) + 2 or not shape[geometry.channel_axis]:
            return Declined("the count of its input's channels is not known")
        pooling = WindowedCall(
            Part(layer, "pooling", leads=True),
            engine,
            functools.partial(Pool, size=(1, *size)[-2:], is_max=layer.pool_mode == "max"),
            geometry,
            {},
            call.x.unfinished,
            takes_padding=layer.padding == "valid",
        )
        if pooling.is_empty or max(size) > LARGEST_SIDE:
            return Declined("no kernel takes these sizes")
        if why := pooling.why_slower(call):
            return Declined(why)
        return pooling.reading(call.x).finish()
