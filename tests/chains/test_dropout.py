"""Dropout by itself drops the very values that the stock layer drops."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from tests.frameworks import BACKEND
from tests.helpers import array, assert_close, stack, wide, with_gradients

pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.parametrize("seed", [None, 7, 2**31 - 1])
@pytest.mark.parametrize(("shape", "rate"), [((3, 41, 67), 0.5), ((2, 70_001), 0.1), ((1, 3), 0.9)])
def test_three_calls(shape, rate, seed, ran):
    x = array(shape)
    x.flat[::50] = np.nan

    def calls(prepare):
        keras.utils.set_random_seed(1)
        model = prepare(stack(shape[1:], layers.Dropout(rate, seed=seed)))
        return [t for _ in range(3) for t in with_gradients(lambda x: model(x, training=True), [x])]

    ours, stock = calls(lambda model: kf.accelerate(model, "native")), calls(lambda model: model)
    assert all(np.array_equal(wide(a) == 0, wide(b) == 0) for a, b in zip(ours, stock))
    assert_close(ours, stock, 2e-7)
    assert "dropout" in ran.kernels
    assert ("dropout_choice" in ran.kernels) == (BACKEND != "torch")


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_in_fit_with_a_last_batch_that_is_smaller(policy):
    def losses(prepare):
        keras.utils.set_random_seed(1)
        model = prepare(stack((None, 300), layers.Dropout(0.5, dtype=policy), layers.Dense(1)))
        model.compile("sgd", "mse")
        return model.fit(array((7, 9, 300)), array((7, 9, 1)), 4, 2, verbose=0).history["loss"]

    np.testing.assert_allclose(losses(kf.accelerate), losses(lambda model: model), 1e-5)
