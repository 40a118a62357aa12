"""The files that earlier releases wrote still open, whole."""

import keras
import numpy as np
import pytest

import keras_fusednorm as kf
from checkpoints import generate
from tests.frameworks import BACKEND
from tests.helpers import assert_close, assert_same
from tests.test_layers import PUBLIC_LAYERS


def test_every_public_layer_has_a_golden_file():
    assert (
        set(PUBLIC_LAYERS)
        <= set(generate.CASES)
        == {path.name for path in generate.FOLDER.iterdir()}
    )


@pytest.mark.parametrize("case", generate.CASES)
@pytest.mark.parametrize("how", ["checkpoint", "h5", "keras", "load_weights"])
def test_golden_files_open(case, how):
    folder, model = generate.FOLDER / case, generate.build(case)
    if how == "checkpoint":
        if BACKEND != "tensorflow":
            pytest.skip("only TensorFlow restores its checkpoints")
        pytest.importorskip("tensorflow").train.Checkpoint(model=model).read(
            str(folder / "checkpoint")
        ).assert_consumed()
    elif how == "h5":
        model.load_weights(folder / "model.weights.h5")
    elif how == "keras":
        if np.lib.NumpyVersion(keras.__version__) < "3.16.0":
            pytest.skip("Keras does not open the configs of its own later releases")
        model = keras.saving.load_model(folder / "model.keras")
    else:
        pytest.importorskip("tensorflow")
        assert kf.load_weights(model, folder / "checkpoint").left_over == []

    weights = generate.named_weights(model)
    assert_same(
        list(weights.values()),
        [generate.golden_value(name, w.shape) for name, w in weights.items()],
    )
    assert_close(model(generate.INPUT), np.load(folder / "output.npy"))
    if how != "load_weights":
        slots = {f"optimizer/{i}": v for i, v in enumerate(model.optimizer.variables) if v.ndim}
        assert_same(
            list(slots.values()),
            [generate.golden_value(name, v.shape) for name, v in slots.items()],
        )
