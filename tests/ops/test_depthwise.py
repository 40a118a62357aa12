"""Depthwise convolution against a float64 formula, and its chains against the stock layers."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_fusednorm as kf
from tests import oracles
from tests.frameworks import keep_float64
from tests.helpers import (
    TOLERANCE,
    assert_close,
    assert_same,
    normal,
    scramble,
    tensor,
    wide,
    with_gradients,
)
from tests.models import assert_accelerates, functional, step_of


def check(engine, shape, size, strides, dilations, padding, multiplier=1, dtype="float32"):
    real = "float64" if dtype == "float64" else "float32"
    x, kernel = normal(shape, dtype), normal((*size, shape[-1], multiplier), real, 1)
    bias = normal(shape[-1] * multiplier, real, 2)
    y, backward = oracles.depthwise(x, kernel, bias, strides, dilations, padding)
    dy = normal(y.shape, dtype, 3)
    options = {"strides": strides, "dilation_rate": dilations, "padding": padding, "engine": engine}
    actual = with_gradients(
        lambda *a: kf.ops.depthwise_conv(*a, **options), [x, kernel, bias], dy=dy
    )
    assert_close(actual, [y, *backward(dy)], TOLERANCE[dtype])


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 2))

    def each(lowest, highest):
        return draw(st.tuples(*[st.integers(lowest, highest)] * rank))

    size, strides, dilations = each(1, 5), each(1, 4), each(1, 3)
    padding = draw(st.sampled_from(["same", list(zip(each(0, 4), each(0, 4)))]))
    least = [
        1 if padding == "same" else max((k - 1) * d + 1 - sum(padding[i]), 1)
        for i, (k, d) in enumerate(zip(size, dilations))
    ]
    shape = (
        draw(st.integers(1, 3)),
        *np.add(least, each(0, 11)).tolist(),
        draw(st.sampled_from([1, 3, 16, 21])),
    )
    return shape, size, strides, dilations, padding, draw(st.sampled_from([1, 1, 2, 3]))


@settings(max_examples=40)
@given(geometries(), st.sampled_from(list(TOLERANCE)))
def test_native_property(isa, geometry, dtype):
    check("native", *geometry, dtype)


@settings(max_examples=6)
@given(geometries())
def test_property(own_engine, geometry):
    check(own_engine, *geometry)


# Between them these reach every way that the native code cuts a tensor up: strips of channels,
# bands of one image's rows, tiles across a long row, and many images in one task.
LARGE = [
    ((2, 9, 7, 600), (3, 3), (1, 1), (1, 1), "same"),
    ((1, 70, 41, 24), (5, 3), (2, 2), (1, 1), "same"),
    ((1, 67, 300, 5), (3, 4), (1, 3), (4, 1), [(2, 0), (1, 5)]),
    ((3, 1500, 19), (3,), (1,), (200,), [(400, 0)]),
    ((2, 999, 8), (31,), (2,), (1,), "same"),
    ((300, 3, 3, 40), (7, 7), (1, 1), (1, 1), "same"),
    ((2, 5, 5, 4), (2, 2), (100, 100), (1, 1), "same"),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.matrix
def test_native_on_every_cut(isa, dtype):
    for geometry in LARGE:
        check("native", *geometry, dtype=dtype)


def test_by_finite_differences(own_engine):
    inputs = [normal(s, "float64", i) for i, s in enumerate([(2, 4, 5, 2), (3, 2, 2, 2), 4])]
    worst = kf.testing.check_gradients(
        kf.ops.depthwise_conv, inputs, strides=2, padding="same", engine=own_engine, max_elements=20
    )
    assert worst.error < 1e-6


def test_an_empty_batch(native):
    results = with_gradients(
        kf.ops.depthwise_conv, [ops.zeros((0, 4, 4, 2)), ops.ones((3, 3, 2, 1))]
    )
    assert_same(results, [np.zeros(s) for s in [(0, 2, 2, 2), (0, 4, 4, 2), (3, 3, 2, 1)]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": np.ones((3, 3, 5, 1))}, "`kernel` must have shape"),
        ({"kernel": np.ones((9, 3, 2, 1))}, "larger than the padded input"),
        ({"bias": np.ones(3)}, "`bias` must have shape"),
        ({"strides": 0}, "`strides`"),
        ({"padding": "full"}, "`padding`"),
        ({"padding": [(1, -1), (0, 0)]}, "`padding`"),
        ({"x": np.ones((4, 2), "float32")}, "rank 3 or 4"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        kf.ops.depthwise_conv(
            **{"x": ops.ones((1, 4, 4, 2)), "kernel": np.ones((3, 3, 2, 1)), **change}
        )


def bn(**options):
    return layers.BatchNormalization(momentum=0.7, **options)


def dw(size=3, **options):
    return layers.DepthwiseConv2D(size, **{"padding": "same", "use_bias": False, **options})


def swish():
    return layers.Activation("swish")


FIRST = {"data_format": "channels_first"}
# The layers, and what `explain` says of the convolution.
CHAINS = {
    "whole": (
        lambda: [bn(), layers.ReLU(6.0), dw(), bn(), swish()],
        "batch norm + relu6 + depthwise + batch norm + silu",
    ),
    "padded": (
        lambda: [
            bn(),
            swish(),
            layers.ZeroPadding2D(((0, 1), (2, 1))),
            dw(5, strides=2, padding="valid"),
            bn(scale=False),
        ],
        "batch norm + silu + padding + depthwise + batch norm",
    ),
    "padded twice": (lambda: [layers.ZeroPadding2D(1), dw(4, strides=2)], "padding + depthwise"),
    "biased": (
        lambda: [bn(center=False), dw(use_bias=True), bn(), swish()],
        "batch norm + depthwise + batch norm + silu",
    ),
    "frozen": (
        lambda: [
            bn(trainable=False),
            swish(),
            dw(use_bias=True),
            bn(trainable=False),
            layers.LeakyReLU(),
        ],
        "batch norm + silu + depthwise + batch norm + leaky_relu(0.3)",
    ),
    "activations": (lambda: [layers.ReLU(), dw(use_bias=True), swish()], "relu + depthwise + silu"),
    "own activation": (lambda: [dw(activation="relu"), bn()], "depthwise"),
    "other activation": (lambda: [dw(activation="mish", dilation_rate=2)], "depthwise"),
    "multiplier": (lambda: [bn(), dw(depth_multiplier=2), bn()], "depthwise + batch norm"),
    "groups": (lambda: [layers.Conv2D(12, (2, 3), groups=6), bn()], "depthwise + batch norm"),
    "separable": (
        lambda: [swish(), layers.SeparableConv2D(4, 3, activation="tanh"), bn()],
        "silu + depthwise",
    ),
    "norm over rows": (lambda: [bn(axis=1), dw(), bn(axis=2)], "depthwise"),
    "sequence": (
        lambda: [
            layers.Reshape((42, 6)),
            bn(),
            layers.ZeroPadding1D((2, 0)),
            layers.DepthwiseConv1D(3, 2),
            bn(),
        ],
        "batch norm + padding + depthwise + batch norm",
    ),
    "causal": (
        lambda: [
            layers.Reshape((42, 6)),
            layers.Conv1D(6, 3, padding="causal", dilation_rate=2, groups=6),
        ],
        "depthwise",
    ),
    "separable sequence": (
        lambda: [layers.Reshape((42, 6)), layers.SeparableConv1D(3, 2, depth_multiplier=2)],
        "depthwise",
    ),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.matrix
def test_chains(native, run, ran, name, training):
    make, expected = CHAINS[name]
    model = scramble(keras.Sequential([keras.Input((7, 6, 6)), *make()]))
    assert_accelerates(model, normal((4, 7, 6, 6), mean=1), training, run)
    assert [row.fused for row in kf.explain(model).rows if "depthwise" in row.fused] == [expected]
    assert ran.count(("native", "depthwise_conv")) == 1
    assert len(ran) == len(kf.explain(model).rows) - expected.count("batch norm")


@pytest.mark.parametrize("engine_name", ["xla", "reference"])
def test_a_chain_on_the_other_engines(engine_name):
    if reason := kf.engines.why_missing(engine_name):
        pytest.skip(reason)
    model = scramble(keras.Sequential([keras.Input((7, 6, 6)), *CHAINS["padded"][0]()]))
    assert_accelerates(model, normal((4, 7, 6, 6)), engine=engine_name)


def test_channels_first(native):
    """TensorFlow has no such kernel on a CPU, so the stock model here has its channels last."""
    last = scramble(
        keras.Sequential([keras.Input((7, 6, 3)), bn(), layers.ZeroPadding2D(1), dw(), bn()])
    )
    first = keras.Sequential(
        [
            keras.Input((3, 7, 6)),
            bn(axis=1),
            layers.ZeroPadding2D(1, **FIRST),
            dw(**FIRST),
            bn(axis=1),
        ]
    )
    first.set_weights(last.get_weights())
    kf.accelerate(first)
    x = normal((4, 7, 6, 3))
    actual = with_gradients(
        lambda x: ops.ravel(ops.moveaxis(first(ops.moveaxis(x, 3, 1), training=True), 1, 3)),
        [x],
        first.trainable_weights,
    )
    assert_close([*actual, *first.non_trainable_weights], step_of(last, x, True), 1e-4)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_chain_in_mixed_precision(native, policy):
    def make():
        return scramble(keras.Sequential([keras.Input((7, 6, 6)), *CHAINS["padded"][0]()]))

    exact = make()
    keras.config.set_dtype_policy(policy)
    mixed = kf.accelerate(make())
    x = normal((4, 7, 6, 6), mixed.compute_dtype)
    assert_close(
        step_of(mixed, x, True),
        step_of(exact, ops.cast(x, "float32"), True),
        2 * TOLERANCE[mixed.compute_dtype],
    )


@pytest.mark.parametrize("name", ["whole", "frozen"])
def test_a_chain_by_finite_differences(native, name):
    keep_float64()
    keras.config.set_dtype_policy("float64")
    model = kf.accelerate(
        scramble(keras.Sequential([keras.Input((4, 3, 2), dtype="float64"), *CHAINS[name][0]()]))
    )
    assert (
        kf.testing.check_gradients(model, normal((2, 4, 3, 2), "float64"), max_elements=12).error
        < 1e-6
    )


@pytest.mark.parametrize("kind", ["large mean", "outlier row", "constant"])
def test_the_statistics_that_a_convolution_gathers(isa, kind):
    x = wide(
        normal((3, 400, 5, 4), mean=1000 * (kind == "large mean"), std=0.05 * (kind != "constant"))
    )
    x[:, 0] += 1e4 * (kind == "outlier row")
    x = tensor(x + 1e15 * (kind == "constant"))
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            dw(1, depthwise_initializer="ones"),
            layers.BatchNormalization(epsilon=1e-7),
        ]
    )
    expected = oracles.norm(x, np.ones(4), np.zeros(4), x, epsilon=1e-7)[0][0]
    assert_close(kf.accelerate(model)(x, training=True), expected)


def test_what_the_kernel_does_not_cover_runs_as_stock(ran):
    convolution = layers.Conv2D(6, 3, groups=6)
    model = kf.accelerate(
        keras.Sequential([keras.Input((7, 6, 6)), convolution, layers.Conv2D(6, 1, groups=2)])
    )
    convolution.enable_lora(2)
    x = normal((2, 7, 6, 6))
    actual = scramble(model)(x)
    assert not ran and [(row.engine, "lora" in row.note) for row in kf.explain(model).rows] == [
        ("stock", True),
        ("stock", False),
    ]
    assert_same([actual], [kf.accelerate(model, enabled=False)(x)])


def squeeze_and_excite(x, spelling):
    rank, channels = len(x.shape) - 2, x.shape[-1]
    pool, convolution = (getattr(layers, f"{n}{rank}D") for n in ("GlobalAveragePooling", "Conv"))
    x = convolution(channels, 1)(x)
    if spelling != "mobilenet":
        scale = layers.Reshape((*[1] * rank, channels))(pool()(x))
        scale = convolution(channels, 1, activation="sigmoid")(
            convolution(2, 1, activation="swish")(scale)
        )
        return [layers.Multiply()([x, scale]), x if spelling == "probed" else 2 * x]
    scale = layers.ReLU()(convolution(2, 1, use_bias=False)(pool(keepdims=True)(x)))
    return layers.ReLU(6.0)(convolution(channels, 1)(scale) + 3.0) * (1 / 6) * x


@pytest.mark.parametrize("spelling", ["efficientnet", "mobilenet", "probed"])
@pytest.mark.parametrize("shape", [(3, 5, 4, 19), (2, 1, 3, 1100), (3, 300, 3)])
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.matrix
def test_squeeze_and_excite(own_engine, run, ran, spelling, shape, policy):
    keras.config.set_dtype_policy(policy)
    model = functional(lambda x: squeeze_and_excite(x, spelling), (None, *shape[2:]))
    for weight in model.weights:  # Wide layers would saturate.
        weight.assign(weight * min(1, 4 / shape[-1]))
    tolerance = 1e-4 if policy == "float32" else 6e-2
    assert_accelerates(model, normal(shape), run=run, engine=own_engine, tolerance=tolerance)
    # No other tensor may stand in for an output, so there the pooling is left to Keras.
    assert [op for _, op in ran].count("gate") == (1 if spelling == "probed" else 2)


def test_a_gate_leaves_a_mask_to_the_stock_layers(ran):
    def body(x):
        x = layers.Masking()(x)
        return layers.Multiply()([x, layers.GlobalAveragePooling1D(keepdims=True)(x)])

    assert_accelerates(functional(body, (3, 2)), tensor([[[1, 2], [3, 5], [0, 0]]]))
    assert not ran
