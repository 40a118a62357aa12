"""`explain` tells what runs, and leaves out nothing that does real work."""

import keras
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from tests.helpers import array, stack

pytestmark = pytest.mark.usefixtures("native")


def test_it_opens_with_the_share_that_runs_on_kernels():
    """The second layer has three times the weights, and a padding that is not known."""
    parts = [layers.Conv2D(32, 3, padding="same"), layers.Conv2D(96, 3, padding="same")]
    model = kf.accelerate(stack((16, 16, 32), *parts))
    parts[1].padding = "SAME"
    explanation = kf.explain(model)
    assert [(row.engine, row.share) for row in explanation.rows] == [
        ("native", 0.25),
        ("stock", 0.75),
    ]
    assert explanation.share == 0.25 and "25% of the arithmetic" in explanation.splitlines()[0]


def test_a_layer_without_a_kernel_is_listed():
    model = stack(
        (2, 4, 8, 8, 8), layers.ConvLSTM3D(8, 3, name="heavy"), layers.LayerNormalization()
    )
    heavy = kf.explain(kf.accelerate(model)).rows[0]
    assert (heavy.layer, heavy.engine) == ("heavy", "stock") and heavy.share > 0.99


def test_a_product_between_layers_is_listed():
    x = keras.Input((64, 64))
    model = kf.accelerate(keras.Model(x, layers.LayerNormalization()(ops.matmul(x, x))))
    assert kf.explain(model).share == pytest.approx(1 / 65)


def test_it_claims_no_kernel_that_never_runs(ran):
    class OwnScores(layers.MultiHeadAttention):
        def call(self, query, value, key=None):
            q, k, v = self.query_dense(query), self.key_dense(value), self.value_dense(value)
            scores = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k))
            return self.output_dense(ops.einsum("bhqk,bkhd->bqhd", scores, v))

    x = keras.Input((16, 32))
    model = kf.accelerate(keras.Model(x, OwnScores(2, 16, name="own")(x, x)))
    model(array((1, 16, 32)), training=True)
    assert not ran.kernels and kf.explain(model).share == 0


@pytest.mark.parametrize("units", [1, 4096])
def test_it_promises_only_what_accelerate_does(units):
    model = stack((8, 1024), layers.Dense(units))
    (before,) = kf.explain(model).rows
    (after,) = kf.explain(kf.accelerate(model)).rows
    assert ("gives it a kernel" in before.note) == (after.engine == "native") == (units > 1)
