"""Every kernel on every engine, against float64 formulas and finite differences."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_fusednorm as kf
from tests import frameworks, oracles
from tests.helpers import (
    TOLERANCE,
    assert_close,
    dtype_of,
    normal,
    tensor,
    wide,
    with_gradients,
)

ACTIVATIONS = [None, "relu", "relu6", "leaky_relu", "silu", "hard_silu"]
DTYPES = list(TOLERANCE)


def check_norm(engine, shape, axis, dtype="float32", activation=None, groups=0, residual=False):
    x, channels = normal(shape, dtype, mean=3, std=2), shape[axis]
    parameters = "float64" if dtype == "float64" else "float32"
    gamma, beta = normal(channels, parameters, 1, std=2), normal(channels, parameters, 2)
    extra = [normal(shape, dtype, 3)] if residual else []
    options = {"axis": axis, "activation": activation}

    def oracle(dy):
        return oracles.norm(
            x, gamma, beta, dy, groups=groups, residual=(extra or [None])[0], **options
        )

    def fused(x, gamma, beta, residual=None):
        if groups:
            return kf.ops.group_norm(
                x, gamma, beta, groups=groups, residual=residual, engine=engine, **options
            ).y
        return kf.ops.batch_norm(x, gamma, beta, residual=residual, engine=engine, **options).y

    dy = normal(shape, dtype, 4)
    dy = oracles.off_the_kinks(dy, oracle(dy)[1])
    actual = with_gradients(fused, [x, gamma, beta, *extra], dy=dy)
    assert dtype_of(actual[0]) == dtype_of(actual[1]) == dtype
    assert_close(actual, oracle(dy)[0], TOLERANCE[dtype])


def check_lrn(engine, shape, axis, size, dtype="float32", beta=0.75):
    x, dy = normal(shape, dtype, std=2), normal(shape, dtype, 1)
    actual = with_gradients(
        lambda x: kf.ops.local_response_norm(x, size, 1.5, 0.3, beta, axis=axis, engine=engine),
        [x],
        dy=wide(dy),
    )
    assert_close(actual, oracles.lrn(x, dy, size, 1.5, 0.3, beta, axis), TOLERANCE[dtype])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual", [False, True])
def test_batch_norm(bn_engine, activation, residual):
    check_norm(bn_engine, (5, 6, 7, 19), -1, activation=activation, residual=residual)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("axis", [1, -1])
def test_batch_norm_in_half_precision(bn_engine, dtype, axis):
    check_norm(bn_engine, (4, 9, 5, 17), axis, dtype, "relu6", residual=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "axis", "groups"), [((3, 5, 4, 12), -1, 4), ((2, 6, 9, 5), 1, 2)]
)
def test_group_norm(engine, dtype, shape, axis, groups):
    check_norm(engine, shape, axis, dtype, "swish", groups, residual=axis == 1)


@pytest.mark.parametrize("size", [1, 2, 4, 5, 40])
@pytest.mark.parametrize("axis", [1, -1])
def test_lrn(own_engine, size, axis):
    check_lrn(own_engine, (2, 7, 3, 11), axis, size)


# Between them these reach every way that the native code cuts a tensor up: folded rows and their
# remainder, strips of wide rows, planes and pieces of planes, one and many tiles and bundles.
NATIVE_SHAPES = [
    *(((67, channels), 1, 0) for channels in (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 129)),
    ((50021, 3), 1, 0), ((3001, 67), 1, 0), ((300, 1100), 1, 0), ((40, 70, 49), 1, 0),
    ((3, 5, 17), 1, 0), ((9, 20, 1000), 1, 0), ((1, 2, 70001), 1, 0), ((5, 33, 2), 0, 0),
    ((3, 900, 96), 2, 32), ((1, 5000, 40), 2, 4), ((2, 20, 1320), 2, 33), ((4000, 40), 1, 5),
    ((3, 12, 4099), 1, 3), ((2, 30, 6, 7), 2, 2), ((2, 6, 3), 1, 1),
]  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES)
def test_native_norm_on_every_layout(isa, dtype):
    for index, (shape, axis, groups) in enumerate(NATIVE_SHAPES):
        activation, residual = ACTIVATIONS[index % 6], index % 5 < 2
        check_norm("native", shape, axis, dtype, activation, groups, residual)


@pytest.mark.parametrize("dtype", DTYPES)
def test_native_lrn_on_every_layout(isa, dtype):
    shapes = [
        ((9000, 3), 1),
        ((70, 97), 1),
        ((3, 40, 999), 1),
        ((2, 2500), 1),
        ((5, 6, 7), 1),
        ((9,), 0),
    ]
    for index, (shape, axis) in enumerate(shapes):
        check_lrn(
            "native", shape, axis, 2 + index, dtype, beta=[0.75, 0.5, -0.3, 0.0, 2.0, 1.0][index]
        )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_native_half_conversions_are_exact(isa, dtype):
    """Every value survives the trip through float32, and every product rounds as NumPy's does."""
    kind = getattr(ml_dtypes, dtype, np.float16)
    with np.errstate(all="ignore"):
        x = np.arange(1 << 16, dtype="uint16").view(kind).astype("float32")[:, None]
        x = x[~((np.abs(x) < 1e-37) & (x != 0))[:, 0]]  # Some frameworks flush these.
        for gamma in (1.0, 1.5, 0.7, 300.0):
            y = kf.ops.batch_norm(
                tensor(x, dtype), [gamma], [0.0], [0.0], [1.0], epsilon=0, engine="native"
            ).y
            np.testing.assert_array_equal(wide(y), wide((x * np.float32(gamma)).astype(kind)))


def test_native_swish_over_the_whole_range(isa):
    z = tensor(np.r_[-3e38, -1e4, np.linspace(-110, 110, 4001), 1e4, 3e38][:, None], "float32")
    y, dz = with_gradients(
        lambda z: kf.ops.batch_norm(z, None, None, [0.0], [1.0], epsilon=0, activation="swish").y,
        [z],
        dy=np.ones(z.shape),
    )
    value, slope = oracles.activate("swish", wide(z))
    np.testing.assert_allclose(wide(y), value, rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(wide(dz), slope, atol=2e-6)


@st.composite
def layouts(draw, lowest_axis):
    shape = draw(st.lists(st.integers(1, 9), min_size=2, max_size=5))
    axis = draw(st.integers(lowest_axis, len(shape) - 1))
    shape[axis] = draw(st.sampled_from([1, 2, 3, 6, 12, 17, 32, 33]))
    return tuple(shape), axis - draw(st.sampled_from([0, len(shape)]))


@settings(max_examples=15)
@given(layouts(0), st.sampled_from(DTYPES), st.sampled_from(ACTIVATIONS), st.booleans())
def test_batch_norm_property(engine, layout, dtype, activation, residual):
    check_norm(engine, *layout, dtype, activation, residual=residual)


@settings(max_examples=15)
@given(layouts(1), st.sampled_from(DTYPES), st.sampled_from(ACTIVATIONS), st.integers(1, 12))
def test_group_norm_property(engine, layout, dtype, activation, groups):
    shape, axis = layout
    check_norm(engine, shape, axis, dtype, activation, int(np.gcd(groups, shape[axis])))


@settings(max_examples=15)
@given(layouts(0), st.sampled_from(DTYPES), st.integers(1, 9))
def test_lrn_property(own_engine, layout, dtype, size):
    check_lrn(own_engine, *layout, size, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_batch_norm_by_finite_differences(bn_engine, activation):
    dtype = "float32" if bn_engine == "cudnn" else "float64"

    def fused(x, gamma, beta, residual):
        return kf.ops.batch_norm(
            x, gamma, beta, activation=activation, residual=residual, engine=bn_engine
        )

    inputs = [normal(s, dtype, i) for i, s in enumerate([(4, 2, 3), 3, 3, (4, 2, 3)])]
    assert kf.testing.check_gradients(fused, inputs).error < 5e-3


@pytest.mark.parametrize("activation", [None, "relu", "swish"])
def test_given_statistics_by_finite_differences(engine, activation):
    def frozen(x, gamma, beta, mean, root):
        return kf.ops.batch_norm(
            x, gamma, beta, mean, root**2 + 1, activation=activation, engine=engine
        )

    inputs = [normal(s, "float64", i) for i, s in enumerate([(4, 3), 3, 3, 3, 3])]
    assert kf.testing.check_gradients(frozen, inputs).error < 1e-6


def test_mask_by_finite_differences(engine):
    frameworks.keep_float64()
    layer = kf.FusedBatchNormalization(activation="swish", engine=engine, dtype="float64")
    mask = ops.convert_to_tensor([[True, True, False], [True, False, True]])
    assert kf.testing.check_gradients(layer, normal((2, 3, 2), "float64"), mask=mask).error < 1e-6


@pytest.mark.parametrize("kind", ["group", "lrn"])
def test_other_layers_by_finite_differences(own_engine, kind):
    frameworks.keep_float64()
    common = {"engine": own_engine, "dtype": "float64"}
    layer = (
        kf.FusedGroupNormalization(2, activation="swish", swish_scale=1.7, **common)
        if kind == "group"
        else kf.LocalResponseNormalization(4, 1.0, 0.5, **common)
    )
    assert kf.testing.check_gradients(layer, normal((2, 3, 6), "float64")).error < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mistake", ["no variance term", "unbiased count", "nan"])
def test_the_checker_catches_a_wrong_formula(dtype, mistake):
    def wrong(x):
        centered = x - ops.mean(x, 0)
        variance = ops.sum(centered * centered, 0) / 8
        share = {"no variance term": 0, "unbiased count": 8 / 7, "nan": 1}[mistake]
        variance = ops.stop_gradient(variance) + share * (variance - ops.stop_gradient(variance))
        hidden = ops.where(x > 9, x * ops.sqrt(x - 9), 0 * x) if mistake == "nan" else 0
        return centered * (variance + 1e-3) ** -0.5 + hidden

    with pytest.raises(AssertionError, match=r"inputs\[0\].*worst element is \(\d, \d\)"):
        kf.testing.check_gradients(wrong, normal((8, 3), dtype))


def test_the_checker_leaves_a_layer_as_it_was():
    layer = kf.FusedBatchNormalization(activation="relu")
    layer.build((None, 3))
    before = layer.get_weights()
    kf.testing.check_gradients(layer, normal((8, 3)))
    np.testing.assert_array_equal(layer.get_weights(), before)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_grad_is_the_gradient(bn_engine, training):
    x, residual, dy, gamma, beta = (
        normal(s, seed=i) for i, s in enumerate([(6, 5, 3)] * 3 + [3, 3])
    )
    options = {"activation": "relu", "engine": bn_engine}
    _, mean, variance, _ = kf.ops.batch_norm(x, engine=bn_engine)
    given = () if training else (mean, variance)
    expected = with_gradients(
        lambda x, g, b, r: kf.ops.batch_norm(x, g, b, *given, residual=r, **options).y,
        [x, gamma, beta, residual],
        dy=dy,
    )
    actual = kf.ops.batch_norm_grad(
        dy, x, gamma, beta, mean, variance, training=training, residual=residual, **options
    )
    assert_close(actual, expected[1:])


def test_lrn_known_values(own_engine):
    x, options = tensor([1.0, 2, 3, 4]), {"size": 3, "k": 1, "beta": 0.5, "engine": own_engine}
    y = kf.ops.local_response_norm(x, alpha=1, **options)
    dx = kf.ops.local_response_norm_grad(ops.ones(4), x, alpha=1, **options)
    np.testing.assert_allclose(wide(y), [0.40825, 0.51640, 0.54772, 0.78446], atol=1e-5)
    np.testing.assert_allclose(wide(dx), [0.30578, 0.01675, -0.06599, 0.00240], atol=1e-5)
    assert_close(kf.ops.local_response_norm(x, alpha=3, average=True, **options), y)
