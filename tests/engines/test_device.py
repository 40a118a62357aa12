"""Whatever `auto` picks on the default device trains as the stock layers do there."""

import pytest
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, scramble, stack

LAYERS = {
    "batch norm": lambda: [layers.BatchNormalization(), layers.ReLU()],
    "frozen batch norm": lambda: [layers.BatchNormalization(trainable=False), layers.ReLU()],
    "group norm": lambda: [layers.GroupNormalization(2), layers.Activation("silu")],
    "layer and RMS norm": lambda: [layers.LayerNormalization(), layers.RMSNormalization()],
    "depthwise": lambda: [layers.DepthwiseConv1D(3, padding="same"), layers.BatchNormalization()],
    "lstm": lambda: [layers.LSTM(8, return_sequences=True)],
    "gru": lambda: [layers.Bidirectional(layers.GRU(4, return_sequences=True))],
}


@pytest.mark.parametrize("name", LAYERS)
def test_auto_trains_as_stock(name):
    stock, ours = (scramble(stack((6, 8), layers.Dense(8), *LAYERS[name]())) for _ in range(2))
    x, y = array((4, 6, 8)), array((4, 6, 8), seed=1)
    for model in (stock, kf.accelerate(ours)):
        model.compile("sgd", "mse")
        model.train_on_batch(x, y)
    assert_close([ours(x), *ours.get_weights()], [stock(x), *stock.get_weights()])
