"""The cross-entropy's kernel, against the stock model's own steps."""

import keras
import numpy as np
import pytest
from keras import layers, losses

import keras_fusednorm as kf
from tests.helpers import array, assert_close, scramble

pytestmark = pytest.mark.usefixtures("native")
CLASSES = 301
IDS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0], [5, 0, 0, 0, 0], [3, 5, 8, 9, 7]], "int32")
LABELS = (IDS * 37) % CLASSES
ONE_HOT = np.eye(CLASSES, dtype="float32")[LABELS]
Sparse, Dense = losses.SparseCategoricalCrossentropy, losses.CategoricalCrossentropy


def network(head, mask_zero=False, scale=1.0):
    ids = keras.Input((5,), dtype="int32")
    x = layers.Embedding(10, 8, mask_zero=mask_zero)(ids)
    x = layers.Dense(CLASSES, "softmax" if head == "own" else None, name="head")(x)
    ends = {"activation": layers.Activation("softmax"), "layer": layers.Softmax()}
    model = scramble(keras.Model(ids, ends[head](x) if head in ends else x))
    kernel = model.get_layer("head").kernel
    kernel.assign(kernel * scale)
    return model


def compare(make, loss, y, weights=None):
    def history(model):
        model.compile(keras.optimizers.SGD(0.5), loss(), weighted_metrics=["accuracy"])
        steps = [model.train_on_batch(IDS, y, weights) for _ in range(3)]
        return np.array([*steps, model.test_on_batch(IDS, y, weights)]), model.weights

    (figures, ours), (expected, stock) = history(kf.accelerate(make())), history(make())
    np.testing.assert_allclose(figures, expected, 2e-5)
    assert_close(ours, stock)


CASES = {
    "sparse": (Sparse, {}, LABELS),
    "column": (Sparse, {}, LABELS[..., None]),
    "summed": (Sparse, {"reduction": "sum"}, LABELS.astype("float32")),
    "ignored": (Sparse, {"ignore_class": 0}, LABELS),
    "ignored filler": (Sparse, {"ignore_class": -1}, np.where(IDS > 0, LABELS, -1)),
    "one hot": (Dense, {}, ONE_HOT),
    "smoothed": (Dense, {"label_smoothing": 0.1}, ONE_HOT),
    "soft and padded": (Dense, {}, np.abs(array(ONE_HOT.shape)) * (IDS > 0)[..., None] / 300),
}


@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_on_logits(name, mask_zero, ran):
    kind, options, y = CASES[name]
    weights = np.abs(array(IDS.shape)) if mask_zero else None
    compare(lambda: network(None, mask_zero), lambda: kind(True, **options), y, weights)
    assert "cross_entropy_backward" in ran.kernels


@pytest.mark.parametrize("scale", [1.0, 60.0])  # Keras clips the probabilities of the second.
@pytest.mark.parametrize("head", ["own", "activation", "layer"])
@pytest.mark.parametrize("name", ["sparse", "smoothed"])
def test_after_a_softmax(name, head, scale, ran):
    kind, options, y = CASES[name]
    compare(lambda: network(head, scale=scale), lambda: kind(**options), y)
    assert "cross_entropy_backward" in ran.kernels


@pytest.mark.parametrize("head", ["own", "activation", "layer"])
def test_after_a_masked_softmax(head):
    compare(
        lambda: network(head, mask_zero=head != "layer"), lambda: Sparse(ignore_class=0), LABELS
    )


@pytest.mark.parametrize("name", ["sparse_categorical_crossentropy", "categorical_crossentropy"])
def test_by_name(name, ran):
    compare(lambda: network("own"), lambda: name, LABELS if "sparse" in name else ONE_HOT)
    assert "cross_entropy_backward" in ran.kernels


def test_a_subclass_stays_stock(ran):
    class Doubled(Sparse):
        def call(self, y_true, y_pred):
            return 2 * super().call(y_true, y_pred)

    compare(lambda: network(None), lambda: Doubled(True), LABELS)
    assert "cross_entropy_forward" not in ran.kernels


def test_a_label_beyond_the_classes_ends_as_in_the_stock_model():
    def outcome(model):
        model.compile("sgd", Sparse(True))
        try:
            return round(float(model.train_on_batch(IDS, LABELS + 200)), 4)
        except Exception:
            return "refused"

    assert outcome(kf.accelerate(network(None))) == outcome(network(None))


def test_a_class_that_is_ruled_out_with_minus_infinity():
    def make():
        model = network(None)
        bias = model.get_layer("head").bias
        bias.assign(np.where(np.arange(CLASSES) == 1, -1e9, 0).astype("float32"))
        return model

    compare(make, lambda: Sparse(True), LABELS)
