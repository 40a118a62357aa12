"""TensorFlow restores by position. Where one of our layers has moved the others, it raises."""

import pytest
import tensorflow as tf
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, assert_same, scramble, stack

SEQUENCES = {"return_sequences": True}
# One of our layers, and the several that it stands for.
MERGED = {
    "batch norm": (
        lambda: [kf.FusedBatchNormalization(activation="relu")],
        lambda: [layers.BatchNormalization(), layers.ReLU()],
    ),
    "packed batch norm": (
        lambda: [kf.PackedBatchNormalization(activation="relu")],
        lambda: [layers.BatchNormalization(), layers.ReLU()],
    ),
    "group norm": (
        lambda: [kf.FusedGroupNormalization(2, activation="swish")],
        lambda: [layers.GroupNormalization(2), layers.Activation("swish")],
    ),
    "stack": (
        lambda: [kf.PackedLSTM(4, 2, **SEQUENCES)],
        lambda: [layers.LSTM(4, **SEQUENCES), layers.LSTM(4, **SEQUENCES)],
    ),
}


@pytest.mark.parametrize("name", MERGED)
@pytest.mark.parametrize("nested", [False, True])
def test_a_restore_that_would_shift_layers_sets_nothing(name, nested, tmp_path):
    def make(parts):
        model = stack((5, 4), layers.Dense(4), *parts(), layers.Dense(2))
        return stack((5, 4), model) if nested else model

    ours, stock = map(make, MERGED[name])
    path, before = (
        tf.train.Checkpoint(model=scramble(stock)).save(tmp_path / "c"),
        ours.get_weights(),
    )
    with pytest.raises(kf.CheckpointError, match="load_weights"):
        tf.train.Checkpoint(model=ours).restore(path)
    assert_same(ours.get_weights(), before)
    kf.load_weights(ours, path)
    assert_close(ours(array((2, 5, 4))), stock(array((2, 5, 4))))


def test_a_model_may_be_shorter_than_the_file(tmp_path):
    def parts():
        return [layers.Dense(4), kf.FusedBatchNormalization(activation="relu")]

    whole, base = scramble(stack((4,), *parts(), layers.Dense(2))), stack((4,), *parts())
    path = tf.train.Checkpoint(model=whole).save(tmp_path / "c")
    tf.train.Checkpoint(model=base).restore(path).expect_partial()
    assert_same(base.get_weights(), whole.get_weights()[:-2])
