"""What scripts/test-aarch64 runs on the wheel. Emulation is too slow for the whole suite."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from keras_fusednorm.backend import library
from tests.helpers import array, assert_close, assert_same, scramble, tensor, wide


def network():
    x = inputs = keras.Input((12, 12, 19))
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(35, 3, use_bias=False)(x)))
    x = layers.Reshape((16, 35))(layers.MaxPooling2D()(layers.DepthwiseConv2D(3)(x)))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 7)(x, x))
    model = keras.Model(inputs, layers.GRU(5)(layers.Dense(21, "gelu")(x)))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return scramble(model)


def test_a_network_trains_as_stock(ran):
    assert library.instruction_set() == "neon"
    stock, ours = network(), kf.accelerate(network(), "native")
    for model in (stock, ours):
        model.fit(array((4, 12, 12, 19)), array((4, 5)), epochs=2, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), stock.get_weights(), 1e-3)
    assert len(set(ran.kernels)) >= 12


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_converted_exactly(dtype):
    values = np.concatenate([sign * np.geomspace(1e-7, 6e4, 700) for sign in (1, -1)])
    x, ones = tensor(values.reshape(1, 1, -1, 7), dtype), tensor(np.ones((1, 1, 7, 1)))
    assert_same([wide(kf.ops.depthwise_conv(x, ones, engine="native"))], [wide(x)])
