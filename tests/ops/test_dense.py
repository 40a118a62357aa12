"""Dense layers: against float64 formulas and the stock layers."""

import math

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm import engines
from keras_fusednorm.ops.activations import Activation
from keras_fusednorm.ops.conv.op import Dense
from keras_fusednorm.ops.windows.settings import Stage, Window
from tests.frameworks import BACKEND, fastest
from tests.helpers import array, assert_close, normal, scramble, stack, tensor, wide, with_gradients
from tests.models import assert_accelerates, functional

pytestmark = pytest.mark.usefixtures("native")


def product(*inputs, activation=Activation()):  # noqa: B008
    op = Dense(Window(), Window(), False, after=Stage("out_", None, activation))
    return engines.run("native", op, dict(zip(("x", "kernel", "bias"), inputs)))["y"]


@pytest.mark.matrix
@pytest.mark.parametrize("rows", [(1,), (2, 2), (5,), (3, 2, 2, 2, 11)])
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (37, 530), (3100, 19)])
def test_accuracy(isa, rows, depth, width):
    inputs = [normal((*rows, depth)), normal((depth, width), seed=1), normal(width, seed=2)]
    x, kernel, bias = map(wide, inputs)
    dy = wide(array((*rows, width), 3))
    flat = dy.reshape(-1, width)
    expected = [x @ kernel + bias, dy @ kernel.T, x.reshape(-1, depth).T @ flat, flat.sum(0)]
    assert_close(with_gradients(product, inputs, dy=dy), expected, 3e-6)


@pytest.mark.parametrize("by_tanh", [0.0, 1.0])
def test_gelu_and_its_slope(isa, by_tanh):
    def exact(z):
        if by_tanh:
            return z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2
        return z * np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2

    z = wide(tensor([*np.linspace(-12, 12, 997), -1e4, 1e4]))[:, None]
    y, slope = with_gradients(
        lambda x: product(x, ops.ones((1, 1)), activation=Activation("gelu", by_tanh)),
        [tensor(z)],
        dy=np.ones_like(z),
    )
    np.testing.assert_allclose(wide(y), exact(z), 3e-7, 6e-7)
    np.testing.assert_allclose(wide(slope), (exact(z + 1e-5) - exact(z - 1e-5)) / 2e-5, 0, 2e-6)


def test_finite_differences():
    inputs = [normal(shape, "float64", seed=len(shape)) for shape in ((2, 3, 4), (4, 5), (5,))]
    gelu = Activation("gelu")
    kf.testing.check_gradients(lambda *a: product(*a, activation=gelu), inputs, max_elements=10)


def rows_of(model):
    return [(row.fused, row.engine) for row in kf.explain(model).rows if "dense" in row.layer]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(7,), (3, 7)])
def test_it_chains_with_batch_norms(shape, training):
    def body(x):
        y = layers.ReLU()(layers.BatchNormalization()(layers.Dense(20)(x)))
        y = layers.BatchNormalization()(layers.Dense(7, use_bias=False)(y))
        return layers.Dense(3, "gelu")(ops.gelu(x + y))

    model = functional(body, shape)
    assert_accelerates(model, normal((9, *shape)), training, fastest, "native")
    assert rows_of(model)[1:] == [
        ("batch norm + relu + dense + batch norm's statistics", "native"),
        ("dense", "native"),
    ]


@pytest.mark.parametrize(
    ("equation", "output", "bias_axes", "engine"),
    [
        ("abcd,de->abce", (3, 4, 6), "e", "native"),
        ("abcd,cde->abe", (3, 6), None, "native"),
        ("...d,dxy->...xy", (2, 6), "xy", "native"),
        ("abcd,xdy->abcxy", (3, 4, 2, 6), "yx", "native"),
        ("abcd,dxy->abcxy", (3, 4, 2, 6), "x", "stock"),
        ("abcd,cde->abce", (3, 4, 6), "e", "stock"),
        ("abcd,ce->abed", (3, 6, 5), None, "stock"),
    ],
)
def test_einsum_dense(equation, output, bias_axes, engine):
    model = scramble(stack((3, 4, 5), layers.EinsumDense(equation, output, "softmax", bias_axes)))
    assert_accelerates(model, normal((2, 3, 4, 5)), engine="native")
    assert rows_of(model)[0][1] == engine


def test_a_layer_that_changes_after_accelerate(ran):
    stock, fast = (scramble(stack((8,), layers.Dense(6, "relu"))) for _ in range(2))
    kf.accelerate(fast, "native")
    x = normal((5, 8))
    for model in (stock, fast):
        model.layers[0].enable_lora(2)
        scramble(model)
    expected, actual = (with_gradients(m, [x], m.trainable_weights) for m in (stock, fast))
    assert_close(actual, expected)
    assert ran == [("native", "dense")]

    for model in (stock, fast):
        model.quantize("int8")
    assert_close(fast(x), stock(x))
    assert len(ran) == 1 and "quantized" in kf.explain(fast).rows[0].note


def test_a_mask_passes_through():
    def network():
        return scramble(stack((4, 3), layers.Masking(), layers.Dense(5), layers.GRU(2)))

    x = array((2, 4, 3))
    x[0, 2:] = 0
    assert_close(kf.accelerate(network(), "native")(x), network()(x))


def test_auto_leaves_a_small_one_to_the_framework(ran):
    model = stack((70, 512), layers.Dense(512), layers.Dense(10))
    assert_accelerates(model, normal((1, 70, 512)), run=fastest)
    large, small = kf.explain(model).rows
    assert (large.engine, small.engine) == ("native", "stock") and "small" in small.note
    assert ran == [("native", "dense")]


def test_auto_takes_single_rows_on_tensorflow_alone():
    (row,) = kf.explain(kf.accelerate(stack((4096,), layers.Dense(4096)))).rows
    assert row.engine == ("native" if BACKEND == "tensorflow" else "stock")


def test_a_wrong_width_is_refused_as_by_keras():
    model = kf.accelerate(keras.Sequential([layers.Dense(3)]), "native")
    model(array((2, 4)))
    with pytest.raises(ValueError, match="shape"):
        model(array((2, 5)))
