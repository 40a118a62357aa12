"""Dense and transposed convolutions, and pooling: against float64 formulas and the stock layers."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm import engines
from keras_fusednorm.backend import backend, library
from keras_fusednorm.ops.conv.op import Conv
from keras_fusednorm.ops.windows.settings import Window
from tests import oracles
from tests.frameworks import BACKEND, fastest, lacks_onednn
from tests.helpers import (
    array,
    assert_close,
    assert_same,
    normal,
    scramble,
    stack,
    tensor,
    wide,
    with_gradients,
)
from tests.models import assert_accelerates, functional

pytestmark = pytest.mark.usefixtures("native")
TOLERANCE = {True: 2e-5, False: 3e-6}  # With and without Winograd, of the largest result.


def convolve(op, x, kernel, bias):
    return engines.run("native", op, {"x": x, "kernel": kernel, "bias": bias})["y"]


def check(op, shape, size, filters, dtype="float32"):
    x = tensor(np.maximum(array(shape, 1, mean=0.5), 0), dtype)  # As a ReLU leaves it.
    kernel = normal((*size, shape[3] // op.groups, filters), dtype, seed=2)
    bias, windows = normal(filters, dtype, seed=3), (op.rows, op.columns)
    y, backward = oracles.convolution(
        x, kernel, bias,
        [window.stride for window in windows],
        [window.dilation for window in windows],
        "same" if op.same else [(window.before, window.after) for window in windows],
        op.groups,
    )  # fmt: skip
    dy = array(y.shape, 4)
    actual = with_gradients(lambda *inputs: convolve(op, *inputs), [x, kernel, bias], dy=dy)
    for ours, exact in zip(actual, [y, *backward(dy)]):
        assert_close(ours, exact, 1e-11 if dtype == "float64" else TOLERANCE[op.winograd])


@pytest.mark.parametrize("winograd", [True, False])
@pytest.mark.parametrize(
    ("shape", "size", "filters"),
    [
        ((8, 32, 32, 32), (3, 3), 32),
        ((3, 23, 37, 20), (3, 3), 100),
        ((40, 6, 6, 130), (3, 3), 70),
        ((32, 3, 3, 512), (3, 3), 144),
        ((64, 2, 2, 64), (3, 3), 64),
        ((2, 30, 30, 1), (3, 3), 3),
        ((4, 17, 18, 48), (5, 5), 40),
        ((5, 1, 301, 64), (1, 3), 80),
        ((5, 1, 301, 64), (1, 5), 33),
        ((3, 9, 9, 1000), (1, 1), 300),
        # Few positions and many weights, which then stream through the cache.
        ((20, 6, 6, 260), (3, 3), 270),
        ((1, 5, 7, 300), (3, 3), 330),
        ((1, 7, 7, 2100), (1, 1), 260),
        # Too deep to keep a panel of weights, so they stream past many positions too.
        ((3, 10, 10, 8300), (1, 1), 20),
    ],
)
@pytest.mark.matrix
def test_accuracy(isa, winograd, shape, size, filters):
    check(Conv(Window(), Window(), True, winograd=winograd), shape, size, filters)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_groups_whose_weights_stream(isa, dtype):
    op = Conv(Window(2), Window(), True, groups=2, winograd=False)
    check(op, (1, 5, 4, 2 * 270), (3, 3), 2 * 260, dtype)


WINDOWS = st.builds(Window, st.integers(1, 4), st.integers(1, 3), *[st.integers(0, 3)] * 2)


@settings(max_examples=10 if BACKEND == "jax" else 40)
@given(st.data())
def test_any_window(isa, data):
    rows, columns, same = data.draw(st.tuples(WINDOWS, WINDOWS, st.booleans()))
    size = data.draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
    extra = data.draw(st.tuples(st.integers(1, 7), st.integers(1, 20)))
    if same:  # The image may be smaller than the window.
        rows, columns, sizes = Window(*rows[:2]), Window(*columns[:2]), extra
    else:
        sizes = [(k - 1) * w.dilation + n for k, w, n in zip(size, (rows, columns), extra)]
    groups = data.draw(st.integers(1, 3))
    channels, filters = (groups * data.draw(st.sampled_from([1, 3, 17, 70])) for _ in range(2))
    op = Conv(rows, columns, same, groups=groups, winograd=False)
    check(
        op, (2, *sizes, channels), size, filters, data.draw(st.sampled_from(["float32", "float64"]))
    )


def test_finite_differences():
    op = Conv(Window(2), Window(2), True, transposed=True)
    inputs = [
        normal(shape, "float64", seed=len(shape)) for shape in ((2, 3, 4, 3), (3, 3, 2, 3), (2,))
    ]
    kf.testing.check_gradients(lambda *a: convolve(op, *a), inputs, max_elements=20)


def bn(**options):
    return layers.BatchNormalization(momentum=0.5, **options)


def conv(size=3, filters=20, **options):
    return layers.Conv2D(filters, size, **{"padding": "same", **options})


def up(size, strides, padding="valid", **options):
    return layers.Conv2DTranspose(5, size, strides, padding, **options)


# The layers, and what `explain` says of the last one that has a window.
CHAINS = {
    "both sides": (
        lambda: [bn(), layers.ReLU(), conv(), bn(), layers.Activation("swish")],
        "batch norm + relu + convolution + batch norm + silu",
    ),
    "two": (
        lambda: [conv(), bn(), layers.ReLU(), conv(2, strides=2, use_bias=False)],
        "batch norm + relu + convolution",
    ),
    "frozen": (
        lambda: [conv(1), bn(trainable=False), layers.ReLU(6.0)],
        "convolution + batch norm + relu6",
    ),
    "own relu": (lambda: [conv(activation="relu", dilation_rate=20)], "convolution"),
    "own swish": (lambda: [conv(activation="swish", groups=2)], "convolution"),
    "own mish": (lambda: [conv(activation="mish")], "convolution"),
    "padded": (
        lambda: [bn(), layers.ZeroPadding2D(((0, 1), (2, 3))), conv(padding="valid")],
        "batch norm + padding + convolution",
    ),
    "separable": (
        lambda: [layers.SeparableConv2D(7, 3), bn()],
        "depthwise + convolution + batch norm",
    ),
    "transposed": (
        lambda: [bn(), layers.ReLU(), up(2, 2, use_bias=False), bn()],
        "batch norm + relu + convolution + batch norm",
    ),
    "transposed with gaps": (lambda: [up(2, 3)], "convolution"),
    "transposed, same": (lambda: [up(3, 2, "same"), up(4, 2, "same")], "convolution"),
    "transposed, same, odd": (
        lambda: [up(2, 1, "same"), up((5, 1), (3, 2), "same")],
        "convolution",
    ),
    "transposed, dilated": (lambda: [layers.Conv2DTranspose(4, 3, dilation_rate=2)], "convolution"),
    "max": (
        lambda: [conv(), bn(), layers.ReLU(), layers.MaxPooling2D()],
        "batch norm + relu + pooling",
    ),
    "max, same": (lambda: [bn(), layers.MaxPooling2D(3, 2, "same")], "batch norm + pooling"),
    "max, padded": (
        lambda: [layers.ZeroPadding2D(1), layers.MaxPooling2D(3, 2)],
        "padding + pooling",
    ),
    "padded, then same": (
        lambda: [layers.ZeroPadding2D(1), layers.AveragePooling2D(3, 2, "same")],
        "pooling",
    ),
    "padded, then transposed": (lambda: [layers.ZeroPadding2D(1), up(3, 2)], "convolution"),
    "max, gaps": (lambda: [layers.MaxPooling2D((1, 2), (2, 3))], "pooling"),
    "average": (lambda: [layers.ReLU(), layers.AveragePooling2D(3, 2)], "relu + pooling"),
    "average, same": (lambda: [layers.AveragePooling2D((3, 2), 1, "same")], "pooling"),
    "average, same, strided": (lambda: [layers.AveragePooling2D(4, 3, "same")], "pooling"),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(name):
    if name == "transposed, dilated" and lacks_onednn():
        pytest.skip("The stock layer needs oneDNN for this.")
    make, words = CHAINS[name]
    model = scramble(stack((13, 30, 6), *make()))
    assert_accelerates(model, normal((3, 13, 30, 6)), run=fastest, engine="native")
    windowed = [row for row in kf.explain(model).rows if "norm" not in row.layer]
    assert (windowed[-1].fused, windowed[-1].engine) == (words, "native")


@pytest.mark.parametrize("activation", ["linear", "relu", "swish"])
def test_a_frozen_norm_and_its_residual_go_into_the_write(ran, activation):
    def body(x):
        y = bn(trainable=False)(conv(filters=6)(x))
        return layers.Activation(activation)(layers.Add()([x, y]))

    model = functional(body, (5, 7, 6))
    assert_accelerates(model, normal((3, 5, 7, 6)), run=fastest, engine="native")
    assert ran == [("native", "convolution")]


def test_a_residual_of_one_sample_broadcasts():
    def make():
        x, residual = keras.Input((5, 7, 6)), keras.Input((5, 7, 6))
        return scramble(keras.Model([x, residual], bn()(conv(filters=6)(x)) + residual))

    stock, fast = make(), kf.accelerate(make(), "native")
    if BACKEND == "tensorflow":
        import tensorflow as tf

        fast = tf.function(fast, input_signature=[[tf.TensorSpec((None, 5, 7, 6))] * 2])
    for sizes in ((2, 2), (4, 1), (1, 5)):
        inputs = [tensor(array((size, 5, 7, 6), size)) for size in sizes]
        with kf.kernels():
            assert_close(fast(inputs), stock(inputs))


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_sequences(policy):
    keras.config.set_dtype_policy(policy)
    model = stack(
        (None, 3),
        layers.Conv1D(20, 3, padding="causal", dilation_rate=2), bn(), layers.Activation("swish"),
        layers.AveragePooling1D(2), layers.Conv1DTranspose(4, 3, 2, "same"),
    )  # fmt: skip
    tolerance = 1e-4 if policy == "float32" else 8e-2
    assert_accelerates(scramble(model), normal((2, 41, 3)), engine="native", tolerance=tolerance)
    assert {row.engine for row in kf.explain(model).rows} == {"native"}


def test_channels_first():
    first = {"data_format": "channels_first"}
    models = [
        scramble(stack(shape, conv(**options), layers.MaxPooling2D(**options)))
        for shape, options in (((3, 6, 8), first), ((6, 8, 3), {}))
    ]
    x = array((2, 6, 8, 3))
    actual = kf.accelerate(models[0], "native")(x.transpose(0, 3, 1, 2))
    assert_close(ops.moveaxis(actual, 1, 3), models[1](x))


def test_a_tie_goes_where_the_stock_layer_sends_it():
    model = stack((6, 7, 2), layers.MaxPooling2D(3, 2, "same"))
    assert_accelerates(model, -ops.ones((1, 6, 7, 2)), engine="native")


def accelerated(shape, layer, **options):
    return kf.accelerate(scramble(stack(shape, layer)), "native", **options)


def test_a_nan_stays_in_its_image():
    model, x = accelerated((6, 6, 64), conv(filters=64)), array((30, 6, 6, 64))
    expected = wide(model(x))
    x[7, 5, 5] = np.nan
    actual = wide(model(x))
    assert np.isnan(actual[7, 5, 5]).all()
    assert_same([np.delete(actual, 7, 0)], [np.delete(expected, 7, 0)])


def test_the_future_does_not_touch_the_past():
    model, x = accelerated((None, 64), layers.Conv1D(64, 3, padding="causal")), array((4, 400, 64))
    expected = wide(model(x))
    x[:, 201:] *= 1e6
    assert_same([wide(model(x))[:, :201]], [expected[:, :201]])


def test_winograd_can_be_turned_off():
    x, models = array((4, 16, 16, 64)), {}
    for winograd in (True, False):
        models[winograd] = accelerated(x.shape[1:], conv(filters=64), winograd=winograd)
    kernel, bias = models[True].get_weights()
    direct = convolve(
        Conv(Window(), Window(), True, winograd=False), *map(tensor, (x, kernel, bias))
    )
    assert_same([models[False](x)], [direct])
    assert (wide(models[True](x)) != wide(direct)).any()


def test_no_weight_is_ever_stale():
    model, x = accelerated((16, 16, 32), layer := conv(filters=32)), array((4, 16, 16, 32))
    before = model.predict_on_batch(x) - layer.bias.numpy()
    layer.kernel.assign(2 * layer.kernel)
    assert_close(model.predict_on_batch(x) - layer.bias.numpy(), 2 * before)


def test_moments_beside_a_large_mean():
    model = stack((9, 9, 4), layer := conv(1, 4), layers.BatchNormalization(epsilon=1e-7))
    layer.set_weights([np.eye(4, dtype="float32")[None, None], np.zeros(4, "float32")])
    x = array((64, 9, 9, 4), mean=1000)
    x[0] += 300  # A task's first guess at the mean is far off.
    expected = oracles.norm(x, np.ones(4), np.zeros(4), x, epsilon=1e-7)[0][0]
    assert_close(kf.accelerate(model, "native")(x, training=True), expected)


def test_auto_leaves_a_layer_to_the_framework_where_that_wins(ran, monkeypatch):
    def row_of(shape, layer):
        model = kf.accelerate(stack(shape, layer))
        ran.kernels.clear()
        model(array((1, *shape)))
        (row,) = kf.explain(model).rows
        assert (row.engine == "native") == bool(ran.kernels)
        return row

    if library.instruction_set() != "baseline":
        assert row_of((16, 16, 32), conv()).engine == "native"
        assert "small" in row_of((4, 4, 3), conv()).note
        assert "narrow" in row_of((16, 16, 32), conv(groups=4)).note
    monkeypatch.setattr(library, "instruction_set", lambda: "baseline")
    assert "AVX2" in row_of((16, 16, 32), conv()).note


@pytest.mark.parametrize(
    ("parts", "engine"),
    [
        (lambda: [layers.Conv2D(64, 3)], "native"),
        (lambda: [layers.Conv2D(64, 1, activation="relu")], "native"),
        (lambda: [layers.Conv2D(64, 1), layers.BatchNormalization()], "native"),
        (lambda: [layers.MaxPooling2D()], "native"),
        (lambda: [layers.Conv2D(64, 1)], "stock"),
        (lambda: [layers.Conv2D(64, 3, 2)], "stock"),
        (lambda: [layers.Dense(1024)], "stock"),
    ],
)
def test_on_arm_auto_takes_what_saves_arithmetic_or_passes(parts, engine, monkeypatch):
    monkeypatch.setattr(library, "instruction_set", lambda: "neon")
    assert kf.explain(kf.accelerate(stack((32, 32, 32), *parts()))).rows[0].engine == engine


def test_inside_time_distributed():
    model = scramble(stack((3, 6, 6, 4), layers.TimeDistributed(conv(activation="relu"))))
    assert_accelerates(model, normal((2, 3, 6, 6, 4)), run=fastest, engine="native")


def test_one_trace_serves_every_size():
    stock, fast = (
        scramble(stack((None, None, 3), conv(strides=2), layers.MaxPooling2D(), up(3, 2, "same")))
        for _ in range(2)
    )
    kf.accelerate(fast)
    for shape in ((2, 9, 12, 3), (1, 20, 5, 3), (3, 7, 7, 3)):
        assert_close(fast.predict_on_batch(array(shape)), stock(array(shape)))


@pytest.mark.skipif(BACKEND == "jax", reason="there the kernels are called as a trace is lowered")
def test_a_frozen_kernel_gets_no_gradient_and_an_image_none(ran):
    model = stack((6, 6, 3), conv(), conv(trainable=False))
    kf.accelerate(model, "native").compile("sgd", "mse")
    x, y = array((2, 6, 6, 3)), array((2, 6, 6, 20))
    if BACKEND == "torch":
        model.train_on_batch(x, y)
        called = ran.kernels
    else:
        called = kernels_run_by(lambda: model.train_on_batch(x, y))
    assert (called.count("conv_kernel_gradient"), called.count("conv_input_gradient")) == (1, 1)


def kernels_run_by(step):
    """Those that are left in TensorFlow's graph once it has been optimized."""
    from tensorflow.python.eager import context

    with context.collect_graphs(optimized=True) as graphs:
        step()
    kernels = (node for graph in graphs for node in graph.node if "Fusednorm" in node.op)
    return [node.attr["signature"].s.decode().partition(";")[0] for node in kernels]


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("has_instructions", [False, True])
def test_half_precision_goes_by_the_processor(native, policy, has_instructions, monkeypatch):
    monkeypatch.setattr(library, "multiplies_in", lambda dtype: has_instructions)
    monkeypatch.setattr(backend, "uses_half_instructions", lambda: True, raising=False)
    model = scramble(stack((16, 16, 32), layers.Conv2D(32, 3, activation="relu", dtype=policy)))
    x = normal((2, 16, 16, 32))
    expected = model(x)
    (row,) = kf.explain(kf.accelerate(model)).rows
    assert ("half precision" in row.note) == (row.engine == "stock") == has_instructions
    assert_close(model(x), expected, 2e-2 if policy == "mixed_bfloat16" else 3e-3)
