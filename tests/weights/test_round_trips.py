"""Random models of this package's layers are saved in every format, and opened in every way."""

import random

import keras
import pytest
from keras import layers

import keras_fusednorm as kf
from tests.frameworks import BACKEND
from tests.helpers import array, assert_close, scramble

X = array((2, 5, 4))


def recurrent(draw):
    kind = draw.choice([kf.PackedLSTM, kf.PackedGRU, kf.PackedSimpleRNN])
    bidirectional, depth = draw.random() < 0.5, draw.choice([1, 1, 2])
    return kind(
        2 if bidirectional else 4,
        depth,
        bidirectional,
        return_sequences=True,
        return_state=draw.random() < 0.3,
        use_bias=draw.random() < 0.8,
        activation=draw.choice(["tanh", "tanh", "relu"]),
        go_backwards=depth == 1 and not bidirectional and draw.random() < 0.3,
    )


def normalizing(draw):
    activation = draw.choice([None, "relu"])
    return draw.choice([
        lambda: kf.PackedBatchNormalization(activation=activation, scale=draw.random() < 0.7),
        lambda: kf.FusedBatchNormalization(activation=activation),
        lambda: kf.FusedGroupNormalization(2, activation=activation),
        kf.FusedLayerNormalization,
        kf.FusedRMSNormalization,
        lambda: layers.Dense(4),
    ])()  # fmt: skip


def network(seed):
    draw, states = random.Random(seed), []
    x = inputs = keras.Input((5, 4))
    for make in draw.sample([recurrent, recurrent, normalizing, normalizing], 3):
        x, *own = keras.tree.flatten(make(draw)(x))
        states += own
    model = keras.Model(inputs, [x, *states])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.mark.parametrize("number", range(4))
def test_every_file_opens_in_every_way(number, fresh_seed, tmp_path):
    seed = fresh_seed + number
    source = scramble(network(seed))
    expected, whole, weights = source(X), tmp_path / "a.keras", tmp_path / "a.weights.h5"
    source.save(whole), source.save_weights(weights)
    files, opened = [whole, weights], [keras.saving.load_model(whole), kf.load_model(whole)]
    for file in files:
        opened.append(network(seed))
        opened[-1].load_weights(file)
    if BACKEND == "tensorflow":
        checkpoint = pytest.importorskip("tensorflow").train.Checkpoint
        files.append(checkpoint(model=source).save(tmp_path / "c"))
        opened.append(network(seed))
        checkpoint(model=opened[-1]).restore(files[-1]).assert_consumed()
    for file in (*files, source.get_state_tree()):
        opened.append(network(seed))
        assert kf.load_weights(opened[-1], file).optimizer == "carried over"
    for model in (*opened, kf.fold(opened[1])):
        assert_close(keras.tree.flatten(model(X)), keras.tree.flatten(expected), 1e-4)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_packed_stacks_recorded_activation_is_compared(bidirectional, tmp_path):
    source, target = (
        keras.Sequential([keras.Input((5, 4)), kf.PackedGRU(2, 2, bidirectional, activation=name)])
        for name in ("relu", "tanh")
    )
    source.save(tmp_path / "a.keras")
    with pytest.raises(kf.CheckpointError, match="activation is relu"):
        kf.load_weights(target, tmp_path / "a.keras")


def test_a_slip_of_ours_is_not_called_damage(monkeypatch, tmp_path):
    network(0).save(tmp_path / "a.keras")
    monkeypatch.setattr(kf.weights.readers.configs, "WRAPPERS", None)
    with pytest.raises(kf.CheckpointError, match="does not expect") as caught:
        kf.load_model(tmp_path / "a.keras")
    assert "damaged" not in str(caught.value)
