"""Convolutions and pooling in three dimensions, and convolutional LSTMs, against stock layers."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from keras_fusednorm.backend import backend
from tests.frameworks import BACKEND
from tests.helpers import array, assert_close, joined, scramble, stack, wide, with_gradients

pytestmark = pytest.mark.usefixtures("native")


def compare(make, x, tolerance=1e-4):
    def results(prepare):
        keras.utils.set_random_seed(0)
        model = prepare(scramble(make()))
        found = with_gradients(
            lambda x: joined(model(x, training=True)), [x], model.trainable_weights
        )
        return [*found, *model.non_trainable_weights, joined(model(x))]

    assert_close(results(lambda m: kf.accelerate(m, "native")), results(lambda m: m), tolerance)


WINDOWS = {
    "winograd": lambda: layers.Conv3D(19, 3, padding="same"),
    "valid": lambda: layers.Conv3D(32, (2, 3, 3), activation="relu"),
    "strided": lambda: layers.Conv3D(5, (3, 2, 4), (2, 1, 3), "same"),
    "one": lambda: layers.Conv3D(20, 1, use_bias=False),
    "dilated": lambda: layers.Conv3D(7, 2, dilation_rate=2, padding="same"),
    "transposed": lambda: layers.Conv3DTranspose(9, 2, 2, use_bias=False),
    "transposed same": lambda: layers.Conv3DTranspose(17, 3, (2, 1, 2), "same"),
    "transposed winograd": lambda: layers.Conv3DTranspose(17, 3),
    "max": lambda: layers.MaxPooling3D(),
    "max same": lambda: layers.MaxPooling3D(3, 2, "same"),
    "average": lambda: layers.AveragePooling3D((2, 3, 1), (1, 2, 2)),
    "average same": lambda: layers.AveragePooling3D(3, 2, "same"),
}


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_over_volumes(name, chained, ran):
    if (name, BACKEND) == ("dilated", "tensorflow"):
        pytest.skip("the stock layer has no gradient on a CPU")

    def make():
        before = [
            layers.BatchNormalization(),
            layers.ELU(),
            layers.ZeroPadding3D(((1, 0), (0, 2), (1, 1))),
        ]
        after = [layers.BatchNormalization(), layers.Activation("swish")]
        return stack(x.shape[1:], *before * chained, WINDOWS[name](), *after * chained)

    x = array((2, 5, 9, 11, 18))
    compare(make, x)
    # An older Keras pads these in a way of its own, so they stay stock.
    kind = {"transposed same": "transposed", "average same": "average"}.get(name)
    is_stock = kind is not None and backend.pads_same_differently(kind)
    assert bool({"conv_input_gradient", "pool_backward"} & {*ran.kernels}) != is_stock


@pytest.mark.parametrize("channels", [1, 3])
def test_a_scan_on_a_black_background(channels):
    def make():
        parts = [
            layers.Conv3D(16, 3, padding="same", use_bias=False),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.AveragePooling3D(2),
            layers.Conv3D(32, 3, padding="same", activation="relu"),
        ]
        return stack((None, None, None, channels), *parts)

    compare(make, np.pad(array((2, 5, 6, 7, channels)), [(0, 0), (4, 3), (9, 5), (2, 9), (0, 0)]))


@pytest.mark.parametrize("filler", [0.0, np.nan, 1e30])
def test_an_output_depends_on_its_own_window(filler):
    x = array((1, 7, 14, 14, 32))
    x[0, 2:6, 3:8, 5:10] = filler
    model = scramble(stack(x.shape[1:], layers.Conv3D(32, 3)))
    kernel, bias = map(wide, model.weights)
    windows = np.lib.stride_tricks.sliding_window_view(wide(x), (3, 3, 3), (1, 2, 3))
    expected = np.einsum("bdhwcxyz,xyzcf->bdhwf", windows, kernel) + bias
    size = np.einsum("bdhwcxyz,xyzcf->bdhwf", np.abs(windows), np.abs(kernel))
    y = wide(kf.accelerate(model, "native")(x))
    assert np.array_equal(np.isnan(y), np.isnan(expected))
    assert not np.any(np.abs(y - expected) > 3e-4 * size)


RECURRENT = {
    "sequences": (2, {"padding": "same", "return_sequences": True}),
    "valid": (2, {"return_state": True, "use_bias": False}),
    "strided backwards": (2, {"strides": 2, "go_backwards": True, "return_sequences": True}),
    "dilated": (2, {"dilation_rate": 2, "padding": "same"}),
    "one dimension": (1, {"padding": "same", "return_sequences": True, "return_state": True}),
    "stateful": (1, {"stateful": True}),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_a_convolutional_lstm(name, ran):
    rank, options = RECURRENT[name]
    x = array((2, 4, *(9, 10)[:rank], 3))

    def make():
        clips = keras.Input(batch_shape=x.shape)
        return keras.Model(clips, getattr(layers, f"ConvLSTM{rank}D")(17, 3, **options)(clips))

    compare(make, x)
    assert "lstm_gates_backward" in ran.kernels


def test_a_convolutional_lstm_in_fit_with_a_state_and_any_length(ran):
    def weights(prepare):
        clips = keras.Input((None, 8, 8, 2))
        _, *states = layers.ConvLSTM2D(8, 3, padding="same", return_state=True)(clips)
        y = layers.ConvLSTM2D(8, (2, 3), padding="same")(clips, initial_state=states)
        model = prepare(scramble(keras.Model(clips, y)))
        model.compile(keras.optimizers.SGD(1.0), "mse")
        for length in (3, 1, 5):
            model.train_on_batch(array((2, length, 8, 8, 2)), array((2, 8, 8, 8)))
        return model.weights

    assert_close(weights(lambda m: kf.accelerate(m, "native")), weights(lambda m: m), 1e-4)
    assert "lstm_gates_backward" in ran.kernels


@pytest.mark.parametrize("options", [{"dropout": 0.5}, {"activation": "relu"}])
def test_another_convolutional_lstm_stays_stock(options):
    x = array((2, 3, 6, 2))
    compare(lambda: stack(x.shape[1:], layers.ConvLSTM1D(4, 3, seed=1, **options)), x)
