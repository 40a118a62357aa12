"""A slot reaches the variable that it was saved for, or nothing is carried."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, assert_same, canonical, scramble, stack
from tests.loading import refused
from tests.weights.test_matching import save

FILES = ["m.keras", "m.weights.h5", "checkpoint"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(names="abc", frozen="", optimizer=keras.optimizers.Adam, **options):
    model = stack((3,), *(layers.Dense(3, name=n, trainable=n not in frozen) for n in names))
    model.compile(optimizer(**options), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def marked(model):
    """Each slot holds a number that says whose it is."""
    for slot in model.optimizer.variables[2:]:
        slot.assign(np.full(slot.shape, owner(slot), "float32"))
    return model


def owner(slot):
    return ord(slot.name.split("_")[-3]) + len(slot.shape) / 4


FROZEN = st.sampled_from(["", "a", "b", "c", "ab", "ac", "bc"])


@pytest.mark.parametrize("how", FILES)
@pytest.mark.filterwarnings("ignore::keras_fusednorm.OptimizerStateWarning")
@settings(max_examples=12)
@given(FROZEN, FROZEN, st.sampled_from(["abc", "abc", "cab"]))
def test_slots_reach_their_own_variables_or_none(how, then, now, order):
    path = save(marked(make("abc", then)), how)
    report = kf.load_weights(new := make(order, now), path)
    can_tell = how != "m.weights.h5" or (not then and order == "abc")
    assert (report.optimizer == "carried over") == (can_tell and set(then) <= set(now))
    for slot in new.optimizer.variables[2:]:
        assert (slot.numpy() == owner(slot) * (report.optimizer == "carried over")).all()


def test_shapes_alone_may_tell_what_was_frozen():
    def fine_tuned():
        model = stack(
            (3,), layers.Dense(3, trainable=False), layers.BatchNormalization(), layers.Dense(2)
        )
        model.compile("adam", "mse")
        return model

    (old := fine_tuned()).train_on_batch(array((4, 3)), array((4, 2)))
    kf.load_weights(new := fine_tuned(), save(old, "m.weights.h5"))
    assert_same(new.optimizer.variables, old.optimizer.variables)


def test_slots_that_cannot_be_taken_apart_need_the_same_frozen_layers():
    path = save(make(frozen="a", optimizer=keras.optimizers.Adafactor), "m.keras")
    same, other = (make(frozen=f, optimizer=keras.optimizers.Adafactor) for f in "ab")
    assert kf.load_weights(same, path).optimizer == "carried over"
    with pytest.warns(kf.OptimizerStateWarning, match="the same layers"):
        kf.load_weights(other, path)


def test_an_optimizer_that_is_asked_for_gets_its_state_or_an_error():
    model, path = make(), save(scramble(make(optimizer=keras.optimizers.RMSprop)), "m.keras")
    refused(model, path, "belongs to.*optimizer=False", optimizer=keras.optimizers.Adam())
    refused(model, kf.to_state_dict(model), "not in the file", optimizer=model.optimizer)
    refused(model, path, "must be a Keras optimizer", TypeError, optimizer="adam")


def test_the_learning_rate_is_kept_or_its_change_is_reported():
    path, model = save(marked(make(learning_rate=0.5)), "m.keras"), make(learning_rate=0.25)
    assert not kf.load_weights(model, path, optimizer=False).notes
    assert_same(model.optimizer.variables, make(learning_rate=0.25).optimizer.variables)
    assert "learning rate has changed from 0.25 to the file's, 0.5" in str(
        kf.load_weights(model, path)
    )


@pytest.mark.parametrize("how", FILES)
@pytest.mark.parametrize("from_ours", [False, True])
def test_forms_that_move_layers_go_both_ways_with_the_optimizer(how, from_ours):
    def build(ours):
        if ours:
            parts = [kf.PackedLSTM(3, 2), kf.FusedBatchNormalization(activation="relu")]
        else:
            parts = [
                layers.LSTM(3, return_sequences=True),
                layers.LSTM(3),
                layers.BatchNormalization(),
                layers.ReLU(),
            ]
        model = stack((4, 3), *parts, layers.Dense(2))
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse", jit_compile=False)
        return model

    old, new, data = (
        scramble(build(from_ours)),
        build(not from_ours),
        (array((6, 4, 3)), array((6, 2))),
    )
    old.train_on_batch(*data)
    assert kf.load_weights(new, save(old, how)).optimizer == "carried over"
    old.train_on_batch(*data), new.train_on_batch(*data)
    assert_close(canonical(new), canonical(old))
