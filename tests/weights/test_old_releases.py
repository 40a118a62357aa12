"""Whole models that Keras 1.2 and 2.2 wrote give the outputs that they gave there."""

import shutil

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from tests.frameworks import BACKEND
from tests.helpers import DATA, array, assert_close, stack, wide
from tests.loading import refused

FOLDER = DATA / "old_releases"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.h5")), ids=lambda path: path.stem)
def test_the_old_outputs(path, tmp_path):
    with h5py.File(path) as file:
        x, *expected = (np.asarray(value) for value in file["example"].values())
    (model := kf.load_model(path)).save(tmp_path / "new.keras")
    for each in (model, keras.saving.load_model(tmp_path / "new.keras")):
        # On a CPU, TensorFlow convolves with channels first only under XLA.
        each.compile(jit_compile=BACKEND != "torch")
        assert_close(keras.tree.flatten(each.predict_on_batch(x)), expected)


def test_wide_noise_keeps_its_width():
    model, x = kf.load_model(FOLDER / "keras2.2.4_tensorflow_cells.h5"), array((400, 5, 3))
    assert np.std(wide(model(x, training=True)[1]) - x) == pytest.approx(2.5, 0.05)


def test_a_model_built_by_hand_is_refused_where_keras_3_computes_something_else():
    conv = stack((7, 8, 2), layers.Conv2D(3, (4, 2), padding="same"))
    refused(conv, FOLDER / "keras2.2.4_theano_windows.h5", "as Theano applied it", scope="conv2d_1")
    upsampling = stack(
        (7, 8, 2),
        layers.Conv2D(3, (4, 2), padding="same"),
        layers.UpSampling2D(interpolation="bilinear"),
    )
    refused(upsampling, FOLDER / "keras2.2.4_tensorflow_windows.h5", "half-pixel", scope="conv2d_1")
    gru = layers.GRU(2, "tanh", "hard_sigmoid", reset_after=False, return_sequences=True)
    text = stack((6,), layers.Embedding(9, 3, mask_zero=True), layers.Bidirectional(gru))
    names = {"embedding_1": text.layers[0].name, "bidirectional_1": text.layers[1].name}
    refused(
        text, FOLDER / "keras2.2.4_tensorflow_masks.h5", "masked step", names=names, strict=False
    )


def test_a_version_that_had_two_kinds_of_upsampling_is_a_doubt(tmp_path):
    path = shutil.copy(FOLDER / "keras2.2.4_tensorflow_windows.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file["model_weights"].attrs["keras_version"] = "2.2.4-tf"
    with pytest.raises(kf.CheckpointError, match="two kinds"):
        kf.load_model(path)
    assert kf.load_model(path, accept="setting").built
