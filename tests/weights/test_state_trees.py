"""A state tree, and the folder of Keras's Orbax callback, load like any file."""

import keras
import pytest
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, assert_same, canonical, scramble, stack

X, Y = array((4, 5, 4)), array((4, 4))
SEQUENCES = {"return_sequences": True}


def network(is_packed, seed, **options):
    packed = [
        kf.PackedBatchNormalization(),
        kf.PackedLSTM(4, 2, **SEQUENCES, **options),
        kf.PackedGRU(2, bidirectional=True),
    ]
    stock = [
        layers.BatchNormalization(),
        *(layers.LSTM(4, **SEQUENCES, **options) for _ in range(2)),
        layers.Bidirectional(layers.GRU(2)),
    ]
    model = stack((5, 4), *(packed if is_packed else stock), layers.Dense(4), layers.Dense(4))
    model.compile(keras.optimizers.Adagrad(0.1), "mse", run_eagerly=True)
    return scramble(model, seed)


def assert_goes_on(target, source, report):
    assert report.optimizer == "carried over" and not report.guesses
    for model in (source, target):
        model.train_on_batch(X, -Y)
    assert_close(canonical(target), canonical(source))


@pytest.mark.parametrize(("writer", "reader"), [(True, False), (False, True), (True, True)])
def test_a_tree_in_any_order(writer, reader):
    def reversed_keys(tree):
        return (
            {k: reversed_keys(tree[k]) for k in reversed(tree)} if isinstance(tree, dict) else tree
        )

    source, target = network(writer, 1), network(reader, 2)
    source.train_on_batch(X, Y)
    assert_goes_on(target, source, kf.load_weights(target, reversed_keys(source.get_state_tree())))


def test_a_layout_that_only_the_model_knows():
    source, target = (stack((5, 4), kf.PackedGRU(3, 2, True, use_bias=False)) for _ in range(2))
    scramble(source).compile("sgd")
    kf.load_weights(target, source.get_state_tree())
    assert_same(canonical(target), canonical(source))


def test_branches_that_only_numbers_tell_apart_are_a_guess():
    def branches():
        x = keras.Input((4,))
        return keras.Model(x, layers.Dense(4)(x) - layers.Dense(4)(x))

    (source := branches()).compile("sgd")
    kf.load_weights(source, source.get_state_tree())
    with pytest.raises(kf.CheckpointError, match="guess"):
        kf.load_weights(branches(), source.get_state_tree())


@pytest.mark.slow
def test_the_folder_of_the_orbax_callback(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    source, target = network(True, 1), network(False, 2)
    callback = keras.callbacks.OrbaxCheckpoint(tmp_path, max_to_keep=2, save_on_background=False)
    source.fit(X, Y, epochs=2, verbose=0, callbacks=[callback])
    assert kf.load_weights(network(True, 3), tmp_path / "0").format == "keras3-orbax"
    with pytest.raises(kf.CheckpointError, match="activation is tanh"):
        kf.load_weights(network(False, 2, activation="relu"), tmp_path)
    assert_goes_on(target, source, kf.load_weights(target, tmp_path))
