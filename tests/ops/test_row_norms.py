"""Layer norm and RMS norm, against float64 formulas, finite differences and the stock layers."""

import warnings

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_fusednorm as kf
from tests import oracles
from tests.frameworks import BACKEND, keep_float64
from tests.helpers import (
    TOLERANCE,
    assert_close,
    assert_same,
    dtype_of,
    joined,
    normal,
    scramble,
    tensor,
    wide,
    with_gradients,
)  # fmt: skip

KINDS = ["layer", "rms", "scaled"]
FUSED = [kf.FusedLayerNormalization, kf.FusedRMSNormalization]


def normalize(kind, x, gamma=None, beta=None, **options):
    if kind == "rms":
        return kf.ops.rms_norm(x, gamma, **options)
    return kf.ops.layer_norm(x, gamma, beta, rms_scaling=kind == "scaled", **options)


def check(engine, kind, shape, axes, dtype="float32", adds=False):
    real, sizes = "float64" if dtype == "float64" else "float32", [shape[a] for a in sorted(axes)]
    x, other, dy, dsum = (normal(shape, dtype, seed, mean=1) for seed in range(4))
    gamma, beta = normal(sizes, real, 4), normal(sizes, real, 5)
    options = {"axis": list(axes), "epsilon": 0.01, "engine": engine}

    def fused(x, gamma, beta, other=None):
        return joined(normalize(kind, x, gamma, beta, pre_add=other, return_sum=adds, **options))

    actual = with_gradients(
        fused, [x, gamma, beta, *[other] * adds], dy=joined([dy, *[dsum] * adds])
    )
    total = wide(x + other if adds else x)
    y, dx, dgamma, dbeta = oracles.row_norm(kind, total, gamma, beta, dy, axes, 0.01)
    dx += wide(dsum) * adds
    outputs = np.concatenate([y.ravel(), *[total.ravel()] * adds])
    assert dtype_of(actual[0]) == dtype_of(actual[1]) == dtype
    assert_close(actual, [outputs, dx, dgamma, dbeta, *[dx] * adds], TOLERANCE[dtype])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axes", [(3,), (1,), (1, 3), (2, 3), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.matrix
def test_any_axes(engine, kind, axes, adds):
    check(engine, kind, (2, 4, 4, 4), axes, adds=adds)


@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.matrix
def test_native_on_every_width(isa, dtype):
    shapes = [(9, 1), (70, 3), (5, 7), (5, 16), (33, 17), (3001, 67), (131, 1023), (9, 20011)]
    for index, shape in enumerate(shapes):
        check("native", KINDS[index % 3], shape, (1,), dtype, adds=index % 2 == 1)


@settings(max_examples=10)
@given(st.data(), st.sampled_from(KINDS), st.sampled_from(list(TOLERANCE)), st.booleans())
def test_property(engine, data, kind, dtype, adds):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 18]), min_size=1, max_size=4))
    axes = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
    check(engine, kind, tuple(shape), tuple(axes), dtype, adds)


@pytest.mark.parametrize("kind", FUSED)
def test_by_finite_differences(engine, kind):
    keep_float64()
    layer, inputs = (
        kind(engine=engine, dtype="float64"),
        [normal((3, 5), "float64", i) for i in range(2)],
    )
    assert kf.testing.check_gradients(layer, inputs, return_sum=True).error < 1e-6


OPTIONS = [
    (layers.LayerNormalization, {"axis": [1, 3], "center": False}),
    (layers.LayerNormalization, {"axis": 1, "scale": False, "epsilon": 0.5}),
    (layers.LayerNormalization, {"rms_scaling": True, "scale": False}),
    (layers.LayerNormalization, {"gamma_regularizer": "l2", "beta_constraint": "non_neg"}),
    (layers.RMSNormalization, {}),
    (layers.RMSNormalization, {"axis": [-2, -1], "epsilon": 0.5}),
]


@pytest.mark.parametrize(("stock_class", "options"), OPTIONS, ids=str)
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.matrix
def test_drop_in(run, stock_class, options, policy, tmp_path):
    if BACKEND == "torch" and keras.version().startswith("3.12.") and options.get("axis") == 1:
        pytest.skip("there the stock layer normalizes only over the last axes")
    keras.config.set_dtype_policy(policy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*rms_scaling")
        made = [
            kind(**options) for kind in (stock_class, getattr(kf, f"Fused{stock_class.__name__}"))
        ]
    stock, fused = (keras.Sequential([keras.Input((3, 4, 5)), layer]) for layer in made)
    scramble(stock).save_weights(tmp_path / "m.weights.h5")
    fused.load_weights(tmp_path / "m.weights.h5")
    x = normal((2, 3, 4, 5), stock.compute_dtype, mean=1)
    actual, expected = (run(lambda m=m: with_gradients(m, [x], m.weights)) for m in (fused, stock))
    assert list(map(dtype_of, actual)) == list(map(dtype_of, expected))
    assert_close(
        [*actual, *fused.losses], [*expected, *stock.losses], TOLERANCE[stock.compute_dtype]
    )


@pytest.mark.parametrize("kind", FUSED)
def test_pre_add_in_a_model_that_is_saved(kind, tmp_path):
    x, position = keras.Input((3, 4)), normal((1, 3, 4))
    y, total = kind()(x, pre_add=layers.Dense(4)(x), return_sum=True)
    model = scramble(keras.Model(x, kind()(y * total, pre_add=x[:, :1])))
    model.save(tmp_path / "m.keras")
    assert_close(
        keras.saving.load_model(tmp_path / "m.keras")(position), kf.unfuse(model)(position)
    )
    with pytest.raises(ValueError, match="`pre_add` must have shape"):
        kind()(position, pre_add=position[:, :2])


def test_a_mask_passes_beside_pre_add():
    x = layers.Masking()(tensor([[[1, 2], [0, 0]]]))
    for output in kf.FusedLayerNormalization()(x, pre_add=x, return_sum=True):
        assert_close(layers.GlobalAveragePooling1D()(output), output[:, 0])


def test_a_large_mean(engine):
    x, dy = normal((8, 512), mean=1000, std=0.05), normal((8, 512), seed=1)
    actual = with_gradients(lambda x: kf.ops.layer_norm(x, epsilon=1e-7, engine=engine), [x], dy=dy)
    expected = oracles.row_norm("layer", x, np.ones(512), np.zeros(512), dy, (1,), 1e-7)
    # PyTorch's kernel, which the stock layer calls too, keeps a mean in one float32.
    assert_close(actual, expected[:2], 2e-3 if engine == "cudnn" else TOLERANCE["float32"])


@pytest.mark.parametrize("where", [(0,), (102, 256), (102, 256, 511)], ids=str)
def test_outliers_where_the_first_guess_looks(engine, where):
    x = wide(normal((2, 512), mean=5))
    x[:, where] = 3000
    expected = oracles.row_norm("layer", tensor(x), np.ones(512), np.zeros(512), x, (1,), 1e-3)[0]
    assert_close(kf.ops.layer_norm(tensor(x), engine=engine), expected)


@pytest.mark.parametrize("width", [1, 5, 1001])
def test_a_constant_row_gives_beta(engine, width):
    y = kf.ops.layer_norm(ops.full((2, width), 1e15), beta=ops.full((width,), 0.5), engine=engine)
    assert (wide(y) == 0.5).all()


@pytest.mark.parametrize("kind", FUSED)
@pytest.mark.parametrize("values", [[-1000, 1000] * 64, [-7e4, 7e4]])
def test_squares_do_not_overflow_float16(engine, kind, values):
    y = kind(dtype="mixed_float16", engine=engine)(
        tensor([values], "float16" if len(values) > 2 else "float32")
    )
    assert dtype_of(y) == "float16" and wide(y).ravel().tolist() == [-1, 1] * (len(values) // 2)


@pytest.mark.parametrize("rows", [1001, 2000003])
def test_weight_gradients_do_not_drift(own_engine, rows):
    layer = kf.FusedLayerNormalization(engine=own_engine)
    layer.build((None, 3))
    dbeta = with_gradients(layer, [normal((rows, 3))], layer.weights, np.full((rows, 3), 0.1))[3]
    assert_close(dbeta, np.full(3, rows / 10))


def test_rms_scaling_is_not_rms_norm(engine):
    x = tensor([range(10)])
    last = [normalize(kind, x, engine=engine)[0, -1] for kind in ("scaled", "rms")]
    np.testing.assert_allclose([wide(value) for value in last], [3.133, 1.686], atol=1e-3)
    assert (kf.FusedLayerNormalization().epsilon, kf.FusedRMSNormalization().epsilon) == (
        1e-3,
        1e-6,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_nan_and_nothing(engine, kind):
    def step(x):
        return with_gradients(lambda x, g: normalize(kind, x, g, engine=engine), [x, ops.ones(3)])

    y, dx, dgamma = map(wide, step(ops.zeros((2, 3))))
    assert not y.any() and np.isfinite(dx).all() and not dgamma.any()
    y, dx, _ = map(wide, step(tensor([[np.nan, 1, 2], [0, 1, 2]])))
    assert np.isnan(y).tolist() == np.isnan(dx).tolist() == [[True] * 3, [False] * 3]
    assert_same(step(ops.zeros((0, 3))), [np.zeros((0, 3))] * 2 + [np.zeros(3)])


def test_a_stock_rms_norm_over_inner_axes_is_left_alone():
    model = scramble(keras.Sequential([keras.Input((4, 4)), layers.RMSNormalization(1)]))
    x = normal((2, 4, 4))
    expected = model(x)
    with pytest.warns(UserWarning, match="left"):
        assert_same([kf.fuse(model)(x), kf.accelerate(model)(x)], [expected] * 2)
    assert "inner axes" in kf.explain(model)
