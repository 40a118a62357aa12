"""Each op as a function of one tensor, beside the stock layers that compute the same."""

import keras
from keras import layers

import keras_fusednorm as kf
from tests.helpers import scramble

SHAPE = (3, 5, 4)


def _swish():
    return layers.Activation("swish")


STACKS = {
    "batch": lambda: [layers.BatchNormalization(), _swish()],
    "frozen": lambda: [layers.BatchNormalization(trainable=False), _swish()],
    "masked": lambda: [layers.Masking(), layers.BatchNormalization()],
    "group": lambda: [layers.GroupNormalization(2), _swish()],
    "layer": lambda: [layers.LayerNormalization()],
    "rms": lambda: [layers.RMSNormalization()],
    "chain": lambda: [
        layers.BatchNormalization(),
        _swish(),
        layers.DepthwiseConv1D(3, padding="same"),
        layers.BatchNormalization(),
    ],
    "lstm": lambda: [layers.LSTM(4, return_sequences=True, unroll=True)],
    "gru": lambda: [layers.GRU(4, return_sequences=True, unroll=True)],
}


def pair(name, engine="auto"):
    """An accelerated function and a stock one. Neither changes any variable."""

    def function(model):
        def call(x):
            with keras.StatelessScope():
                return model(x, training=True)

        return call

    fast, stock = (
        scramble(keras.Sequential([keras.Input(SHAPE[1:]), *STACKS[name]()])) for _ in range(2)
    )
    return function(kf.accelerate(fast, engine)), function(stock)
