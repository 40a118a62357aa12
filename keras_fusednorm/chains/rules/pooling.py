"""Max and average pooling apply what is pending as they read."""

import keras
from keras import layers

from keras_fusednorm.backend import backend
from keras_fusednorm.chains.known import DATA_FORMAT, Known, one_of
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain
from keras_fusednorm.chains.windowed import window_step, windows_of
from keras_fusednorm.ops.pool.op import LARGEST_SIDE, Pool


class PoolingRule(Rule):
    known = Known(
        (
            layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D,
            layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D,
        ),
        settings={
            "padding": one_of("valid", "same"),
            "data_format": DATA_FORMAT,
            "pool_mode": one_of("max", "average"),
        },
        options=("pool_size", "strides"),
    )  # fmt: skip

    def why_stock(self, layer: keras.Layer) -> str | None:
        is_padded = layer.pool_mode == "average" and layer.padding == "same"
        if is_padded and backend.pads_same_differently("average"):
            return "this release of Keras pads it in a way of its own"
        return super().why_stock(layer)

    def apply(self, call: Call) -> Chain:
        layer, shape, size = call.operation, call.x.shape, tuple(call.operation.pool_size)
        channels = shape[1:2] if layer.data_format == "channels_first" else shape[-1:]
        require(len(shape) == len(size) + 2 and all(channels), "its count of channels is not known")
        require(max(size) <= LARGEST_SIDE, "no kernel takes a window this large")
        windows = windows_of(layer, size, (1,) * len(size))
        op = Pool(**windows, size=(1,) * (2 - len(size)) + size, is_max=layer.pool_mode == "max")
        return window_step(call, op, shape).reading(call, call.x, {})
