"""An output depends on the values in its window, and on no others."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm import engines
from keras_fusednorm.ops.conv.op import Conv
from keras_fusednorm.ops.windows.settings import Window
from tests import oracles
from tests.frameworks import BACKEND, fastest
from tests.helpers import array, assert_close, assert_same, stack, tensor, wide, with_gradients
from tests.models import step_of

pytestmark = [
    pytest.mark.usefixtures("native"),
    pytest.mark.filterwarnings("ignore:invalid value encountered"),
]
BOUND = 3e-4  # As the manual states it.

# Input, window, filters and groups. Between them they take each size of tile, weights that stream,
# and several strips of filters.
PROBLEMS = [
    ((3, 23, 26, 16), (3, 3), 24, 1),
    ((30, 6, 6, 70), (3, 3), 70, 1),
    ((64, 2, 2, 64), (3, 3), 64, 1),
    ((2, 20, 21, 80), (3, 3), 48, 2),
    ((2, 17, 18, 48), (5, 5), 40, 1),
    ((3, 1, 301, 64), (1, 3), 80, 1),
    ((3, 1, 201, 64), (1, 5), 33, 1),
    ((20, 6, 6, 260), (3, 3), 270, 1),
]
FILLERS = [0.0, 0.0, 1e-30, 1e-4, -9999.0, 1e20, 9.96921e36 / 1000, np.inf, np.nan]


def patchy(shape, fillers, seed):
    """Normal values, with a box of each filler: in every channel, or in one."""
    rng, values = np.random.default_rng(seed), array(shape, seed)
    for filler in fillers:
        corners = [np.sort(rng.integers(0, size + 1, 2)) for size in shape[:3]]
        box = [slice(min(a, size - 1), max(b, a + 1)) for (a, b), size in zip(corners, shape)]
        channels = rng.integers(shape[3]) if filler and rng.random() < 0.3 else slice(None)
        values[(*box, channels)] = filler
    return values


def convolve(x, kernel, dy, groups=1, winograd=True):
    """y, dx and dkernel."""
    op = Conv(Window(), Window(), True, groups=groups, winograd=winograd)

    def function(x, kernel):
        return engines.run("native", op, {"x": x, "kernel": kernel})["y"]

    return [*map(wide, with_gradients(function, [tensor(x), tensor(kernel)], dy=dy))]


def exact(x, kernel, dy, groups):
    y, backward = oracles.convolution(x, kernel, 0.0, (1, 1), (1, 1), "same", groups)
    return [y, *backward(dy)[:2]]


def window_peaks(values, size, groups):
    """For each pixel and group, the largest magnitude in the window around it."""
    peaks = np.abs(wide(values)).reshape(*values.shape[:3], groups, -1).max(4)
    padded = np.pad(peaks, [(0, 0), *[(n // 2, n // 2) for n in size], (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, size, (1, 2)).max((4, 5))


def assert_within(actual, expected, scale):
    """A scale of zero asks for the very value."""
    is_finite = np.abs(expected) < np.finfo("float32").max
    np.testing.assert_array_equal(np.isfinite(actual), is_finite)
    excess = (np.abs(actual - expected) - BOUND * scale)[is_finite]
    assert excess.max(initial=0) <= 0


@pytest.mark.numerics
@pytest.mark.matrix
@pytest.mark.parametrize(("shape", "size", "filters", "groups"), PROBLEMS)
@settings(max_examples=5)
@given(st.data())
def test_rounding_is_relative_to_the_window(isa, shape, size, filters, groups, data):
    seed, is_in_x = data.draw(st.tuples(st.integers(0, 999), st.booleans()))
    fillers = data.draw(st.lists(st.sampled_from(FILLERS), min_size=2, max_size=6))
    x = patchy(shape, fillers if is_in_x else [0.0], seed)
    dy = patchy((*shape[:3], filters), [0.0, 0.0] if is_in_x else fillers, seed + 1)
    kernel = array((*size, shape[3] // groups, filters), 2, std=0.1)
    (y, dx, dkernel), expected = convolve(x, kernel, dy, groups), exact(x, kernel, dy, groups)

    sizes = np.abs(kernel).reshape(-1, shape[3] // groups, groups, filters // groups)
    for actual, wanted, source, weights in (
        (y, expected[0], x, sizes.sum((0, 1))),
        (dx, expected[1], dy, sizes.sum((0, 3)).T),
    ):
        scale = window_peaks(source, size, groups)[..., None] * weights
        assert_within(actual, wanted, scale.reshape(actual.shape))
    terms = exact(np.abs(x), kernel, np.abs(dy), groups)[2]
    assert_within(dkernel, expected[2], np.nan_to_num(terms).max(3, keepdims=True))


@pytest.mark.numerics
@pytest.mark.parametrize(("shape", "size", "filters", "groups"), PROBLEMS)
def test_smooth_data_does_take_winograds_method(shape, size, filters, groups):
    """Or the test above would prove nothing about it."""
    x, dy = array(shape), array((*shape[:3], filters), 1)
    kernel = array((*size, shape[3] // groups, filters), 2)
    both = (convolve(x, kernel, dy, groups, winograd) for winograd in (True, False))
    assert all((ours != direct).mean() > 0.5 for ours, direct in zip(*both))


@pytest.mark.numerics
def test_a_filler_that_the_loss_leaves_out_does_not_reach_the_kernels_gradient():
    x, dy, kernel = array((8, 32, 32, 32)), array((8, 32, 32, 32), 1), array((3, 3, 32, 32), 2)
    x[:, 13, 13, 20], dy[:, 12:15, 12:15] = 1e20, 0
    assert_close(convolve(x, kernel, dy)[2], exact(x, kernel, dy, 1)[2])


def on_black(channels):
    x = np.zeros((4, 28, 28, channels), "float32")
    x[:, 7:22, 9:20] = abs(array((4, 15, 11, channels)))
    return x


@pytest.mark.parametrize("before", ["nothing", "relu", "norm"])
def test_a_window_of_zeros_gives_exactly_the_bias(ran, before):
    """Behind a ReLU, the zeros are made as the kernel reads."""
    first = {"nothing": [], "relu": [layers.ReLU()]}.get(before)
    first = [layers.BatchNormalization(), layers.ReLU()] if first is None else first
    last = layers.Conv2D(32, 3, padding="same", bias_initializer="random_normal")
    model, x = kf.accelerate(stack((28, 28, 32), *first, last)), on_black(32)
    x[x == 0] = 0 if before == "nothing" else -1
    y = wide(model(x, training=True))
    assert ran == [("native", "convolution")]
    assert (y[:, :6] == wide(last.bias)).all() and (y[:, :, 21:] == wide(last.bias)).all()


def test_a_fresh_network_on_a_black_background_has_the_stock_gradients():
    model = stack(
        (28, 28, 32),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.Conv2D(32, 3, padding="same", use_bias=False),  # The norm would cancel a bias.
        layers.BatchNormalization(),
    )
    expected = step_of(model, tensor(on_black(32)), True)
    assert_close(step_of(kf.accelerate(model), tensor(on_black(32)), True, fastest), expected, 1e-4)


def test_masking_after_a_convolution_finds_the_padded_steps():
    x = array((16, 60, 64)) * (np.arange(60) < np.arange(20, 36)[:, None])[..., None]
    convolution = layers.Conv1D(64, 3, padding="same", use_bias=False)
    model = stack((60, 64), convolution, layers.Masking(), layers.LSTM(16))
    expected = model.predict_on_batch(x)
    assert_close(kf.accelerate(model).predict_on_batch(x), expected, 1e-4)


@pytest.mark.parametrize("how", ["layer", "op", "both sides"])
def test_zeros_on_the_left_are_as_causal_as_causal_padding(how):
    pad = {
        "layer": layers.ZeroPadding1D((2, 0)),
        "op": layers.Lambda(lambda x: ops.pad(x, [(0, 0), (2, 0), (0, 0)])),
        "both sides": layers.ZeroPadding1D(2),
    }[how]
    model, x = kf.accelerate(stack((100, 64), pad, layers.Conv1D(64, 3))), array((8, 100, 64))
    expected = wide(model(x))
    x[:, 50:] = array((8, 50, 64), 1)
    assert_same([wide(model(x))[:, :50]], [expected[:, :50]])


def test_a_masked_kernel_does_not_see_later_pixels():
    """As in PixelCNN, whose decoder needs the encoder's very bits without the later pixels."""
    model = kf.accelerate(stack((16, 16, 32), convolution := layers.Conv2D(32, 3, padding="same")))
    kernel, bias = convolution.get_weights()
    kernel[2], kernel[1, 1:] = 0, 0
    convolution.set_weights([kernel, bias])
    x = array((4, 16, 16, 32))
    expected = wide(model(x))
    x[:, 9, 6:], x[:, 10:] = 0, 0
    assert_same([wide(model(x))[:, 9, :7]], [expected[:, 9, :7]])


@pytest.mark.parametrize("window", [(2, 2, "valid"), (3, 2, "valid"), (3, 1, "same")])
def test_max_pooling_treats_a_nan_as_the_back_end_does(ran, window):
    model, x = stack((16, 16, 16), layers.MaxPooling2D(*window)), array((2, 16, 16, 16))
    x[:, 5, 5], x[:, 10:14, 10:14], x[:, :3, :3] = np.nan, np.nan, -np.inf
    expected = model.predict_on_batch(x)
    assert_same([kf.accelerate(model).predict_on_batch(x)], [expected])
    assert ("native", "pooling") in ran


@pytest.mark.skipif(BACKEND != "torch", reason="the others flush them by themselves")
def test_subnormal_numbers_count_as_zero_in_a_kernel_and_nowhere_else():
    tiny = keras.ops.full((2, 8), 1e-40)
    assert not wide(kf.ops.rms_norm(tiny, engine="native")).any()
    assert wide(tiny * 2).all()
