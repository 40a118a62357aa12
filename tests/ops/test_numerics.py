"""Inputs of the kinds that break normalization layers."""

import numpy as np
import pytest
from keras import ops

import keras_fusednorm as kf
from tests import oracles
from tests.helpers import (
    assert_close,
    assert_same,
    dtype_of,
    normal,
    tensor,
    wide,
    with_gradients,
)

NAN = float("nan")


def column(values, dtype="float32"):
    return tensor(np.reshape(values, (-1, 1)), dtype)


def train(engine, x, weights=None, mask=None, dy=None, **options):
    """The output, the gradients and the moving statistics; with momentum 0, the batch's own."""
    layer = kf.FusedBatchNormalization(engine=engine, **{"momentum": 0.0, **options})
    layer.build(x.shape)
    for name, value in (weights or {}).items():
        getattr(layer, name).assign(np.float32(value))
    y, dx, dgamma, dbeta = with_gradients(
        lambda x: layer(x, training=True, mask=mask), [x], layer.trainable_weights, dy
    )
    stats = np.array(layer.get_weights()[2:]).squeeze()
    return type(
        "Step",
        (),
        {"y": wide(y), "dtype": dtype_of(y), "grads": [dx, dgamma, dbeta], "stats": stats},
    )


def exact(x, **options):
    channels = x.shape[options.get("axis", -1)]
    return oracles.norm(
        x, np.ones(channels), np.zeros(channels), normal(x.shape, seed=99), **options
    )[0]


@pytest.mark.parametrize(("mean", "std"), [(100, 0.01), (1e6, 0.1)])
@pytest.mark.parametrize("axis", [1, -1])
def test_large_mean_small_variance(bn_engine, mean, std, axis):
    x = normal((32, 4, 16, 4), mean=mean, std=std)
    step = train(bn_engine, x, epsilon=1e-7, axis=axis)
    assert_close([step.y, *step.grads], exact(x, epsilon=1e-7, axis=axis), 1e-4)


@pytest.mark.parametrize("enabled", [True, False], ids=["kernels", "plain"])
@pytest.mark.parametrize("kind", ["batch", "frozen", "group"])
def test_large_mean_on_every_path(run, enabled, kind):
    x = normal((2, 32, 32, 8), mean=500, std=0.05)
    mean, variance = wide(x).mean((0, 1, 2)).astype("float32"), wide(x).var((0, 1, 2))
    layer = (
        kf.FusedGroupNormalization(2, epsilon=1e-7)
        if kind == "group"
        else kf.FusedBatchNormalization(epsilon=1e-7)
    )
    layer.build(x.shape)
    expected = exact(x, epsilon=1e-7, groups=2 * (kind == "group"))[0]
    if kind == "frozen":
        layer.set_weights([np.ones(8), np.zeros(8), mean, variance])
        expected = (wide(x) - mean) / np.sqrt(variance + 1e-7)
    with kf.kernels(enabled):
        assert_close(run(lambda: layer(x, training=kind != "frozen")), expected)


@pytest.mark.parametrize("constant", [1e15, -3e38, 0.1])
@pytest.mark.parametrize("size", [3, 1001])
def test_a_constant_gives_beta(bn_engine, constant, size):
    step = train(bn_engine, column([constant] * size), {"beta": [0.5]})
    assert (step.y == 0.5).all()
    assert list(step.stats) == [np.float32(constant), 0]


def test_a_constant_gives_beta_in_group_norm(engine):
    y = kf.ops.group_norm(
        ops.full((2, 77, 6), 1e15), beta=ops.full((6,), 0.5), groups=2, engine=engine
    ).y
    assert (wide(y) == 0.5).all()


@pytest.mark.parametrize("position", [0, 190, 530, 870])
def test_outliers_where_the_first_guess_looks(bn_engine, position):
    x = wide(normal((1000, 2), mean=5))
    x[[position, 190, 530]] = 3000
    x = tensor(x, "float32")
    step = train(bn_engine, x)
    assert_close([step.y, *step.grads], exact(x))


def test_millions_of_values_per_channel(bn_engine):
    x = tensor(np.random.default_rng(0).uniform(10, 11, (4, 1024, 1024, 3)), "float32")
    step = train(bn_engine, x)
    assert_close([step.y, *step.grads], exact(x), 5e-5)


def test_one_value_per_channel(bn_engine):
    step = train(bn_engine, tensor([[[[2.0, -3.0]]]]), {"beta": [0.5, 1]}, momentum=0.99)
    assert_close([step.y.ravel(), step.stats[1]], [np.array([0.5, 1]), np.array([0.99, 0.99])])
    np.testing.assert_allclose(step.grads[0], np.zeros((1, 1, 1, 2)), atol=2e-6)


def test_the_moving_variance_is_biased(bn_engine):
    step = train(bn_engine, tensor(np.reshape([2.0, 4, 6, 8], (4, 1, 1, 1))), momentum=0.9)
    assert_close(step.stats, np.array([0.5, 1.4]))


@pytest.mark.parametrize("shape", [(0, 4, 4, 3), (2, 0, 3)])
def test_an_empty_batch_changes_nothing(bn_engine, shape):
    step = train(bn_engine, ops.zeros(shape), {"moving_mean": [1, 2, 3]}, activation="relu")
    assert step.y.shape == shape
    assert_same([*step.grads[1:], step.stats], [np.zeros(3), np.zeros(3), [[1.0, 2, 3], [1, 1, 1]]])


@pytest.mark.parametrize("shape", [(0, 4, 6), (2, 0, 6)])
def test_empty_input_to_the_other_layers(own_engine, shape):
    engine = own_engine
    layer = kf.FusedGroupNormalization(2, engine=engine)
    layer.build(shape)
    assert_same(
        with_gradients(layer, [ops.zeros(shape)], layer.weights),
        [np.zeros(shape)] * 2 + [np.zeros(6)] * 2,
    )
    lrn = kf.LocalResponseNormalization(engine=engine)
    assert_same(with_gradients(lrn, [ops.zeros(shape)]), [np.zeros(shape)] * 2)


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "swish", "hard_silu"])
@pytest.mark.parametrize("bad", [NAN, float("inf")])
def test_a_nan_stays_in_its_channel(bn_engine, activation, bad):
    step = train(bn_engine, tensor([[bad, 1], [0, 3]]), activation=activation)
    assert np.isnan(step.y[:, 0]).all()
    assert_close(step.y[:, 1], oracles.activate(activation, np.array([-1, 1]) / np.sqrt(1.001))[0])
    assert all(np.isfinite(wide(gradient)[..., 1]).all() for gradient in step.grads)


def test_a_nan_stays_in_its_group_or_window(own_engine):
    engine = own_engine
    x = np.ones((2, 6), "float32")
    x[0, 5] = NAN
    y = kf.ops.group_norm(x, groups=2, activation="relu", engine=engine).y
    assert np.argwhere(np.isnan(wide(y))).tolist() == [[0, 3], [0, 4], [0, 5]]
    y, dx = with_gradients(kf.LocalResponseNormalization(3, engine=engine), [x])
    assert np.argwhere(np.isnan(wide(y))).tolist() == [[0, 4], [0, 5]]
    assert np.argwhere(np.isnan(wide(dx))).tolist() == [[0, 3], [0, 4], [0, 5]]


def test_zero_and_negative_gamma(bn_engine):
    weights = {"gamma": [0, -2], "beta": [1, 1]}
    x = tensor([[-1.0, -1], [1, 1]])
    step = train(bn_engine, x, weights, dy=np.array([[1, 1], [0, 0]]), activation="relu")
    assert_close([step.y, step.grads[1]], [np.array([[1, 2.999], [1, 0]]), np.full(2, -0.9995)])


@pytest.mark.parametrize(
    ("values", "dtype", "policy", "stats"),
    [
        ([-1000, 1000] * 64, "float16", "mixed_float16", [0, 1e6]),
        ([10, 12] * 2048, "bfloat16", "mixed_bfloat16", [11, 1]),
        ([7e4, 9e4], "float32", "mixed_float16", [8e4, 1e8]),
    ],
)
def test_half_precision(bn_engine, values, dtype, policy, stats):
    step = train(bn_engine, column(np.float32(values), dtype), dtype=policy)
    assert step.dtype == policy.removeprefix("mixed_") and dtype_of(step.grads[1]) == "float32"
    assert step.y.ravel().tolist() == [-1, 1] * (len(values) // 2)
    assert_close(step.stats, np.array(stats, "float64"))


def test_the_other_layers_do_not_narrow_their_input(own_engine):
    x, common = tensor([[7e4, 9e4]]), {"dtype": "mixed_float16", "engine": own_engine}
    assert wide(kf.FusedGroupNormalization(1, **common)(x)).tolist() == [[-1, 1]]
    assert_close(
        kf.LocalResponseNormalization(**common)(x), oracles.lrn(x, x, 5, 2, 1e-4, 0.75)[0], 1e-3
    )


@pytest.mark.parametrize("padding", [50.0, NAN])
@pytest.mark.parametrize("tiled", [False, True])
def test_padding_never_reaches_the_statistics(bn_engine, padding, tiled):
    x = np.array([[1, 3, padding], [padding] * 3], "float32")[..., None]
    mask = np.array([[True, True, False], [False] * 3])
    if tiled:
        x, mask = np.tile(x[:, :, None], (1, 1, 4, 1)), mask[..., None]
    dy = wide(normal(x.shape)) * mask[..., None]
    step = train(
        bn_engine, tensor(x), mask=ops.convert_to_tensor(mask), dy=dy, activation="leaky_relu"
    )
    assert_close(step.stats, np.array([2.0, 1]))
    assert_close(step.y, oracles.activate("leaky_relu", (wide(x) - 2) / np.sqrt(1.001))[0])
    assert all(np.isfinite(wide(gradient)).all() for gradient in step.grads)


def test_nothing_left_after_masking(bn_engine):
    step = train(bn_engine, ops.ones((2, 3, 1)), mask=ops.zeros((2, 3), "bool"))
    assert np.isfinite(step.y).all() and list(step.stats) == [0, 1]


def test_a_frozen_layer(bn_engine):
    layer = kf.FusedBatchNormalization(trainable=False, engine=bn_engine)
    layer.build((2, 1))
    results = with_gradients(
        lambda x: layer(x, training=True), [column([10, 20])], dy=np.ones((2, 1))
    )
    assert_close(results, [column([9.995, 19.99]), column([0.9995] * 2)])
    assert_same(layer.get_weights()[2:], [[0.0], [1.0]])


@pytest.mark.parametrize("training", [True, False])
def test_runs_repeat_bit_for_bit(bn_engine, training):
    layer = kf.FusedBatchNormalization(activation="relu", engine=bn_engine)
    x = normal((16, 32, 32, 8))
    layer.build(x.shape)
    runs = [
        with_gradients(lambda x: layer(x, training=training), [x], layer.trainable_weights)
        for _ in range(5)
    ]
    for other in runs[1:]:
        assert_same(other, runs[0])
