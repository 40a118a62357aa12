"""A `.weights.h5` file of a packed model has the optimizer of its twin."""

import keras
import pytest
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, canonical, scramble, stack

PAIRS = {
    "lstm": (lambda: kf.PackedLSTM(4), lambda: layers.LSTM(4)),
    "gru": (
        lambda: kf.PackedGRU(2, bidirectional=True),
        lambda: layers.Bidirectional(layers.GRU(2)),
    ),
}


@pytest.mark.parametrize(("name", "wrapped"), [("lstm", False), ("gru", True)])
@pytest.mark.parametrize("writer", [0, 1])
def test_training_goes_on(name, wrapped, writer, tmp_path):
    x, y, models = array((6, 5, 3)), array((6, 2)), []
    for kind in (writer, 1 - writer):
        model = scramble(stack((5, 3), layers.Dense(3), PAIRS[name][kind](), layers.Dense(2)), kind)
        optimizer = keras.optimizers.Adagrad(0.1, use_ema=True)
        model.compile(
            keras.optimizers.LossScaleOptimizer(optimizer) if wrapped else optimizer, "mse"
        )
        model.train_on_batch(x, y)
        models.append(model)
    source, target = models
    source.save_weights(path := tmp_path / "model.weights.h5")
    target.load_weights(path)
    for model in models:
        model.train_on_batch(x, -y)
    assert_close(canonical(target), canonical(source))
