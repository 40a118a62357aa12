"""The files that earlier releases wrote still open, whole."""

import keras
import numpy as np
import pytest
import safetensors.numpy

import keras_fusednorm as kf
from checkpoints import generate, release_0_2
from tests.frameworks import BACKEND
from tests.helpers import assert_close, assert_same
from tests.layers.test_layers import PUBLIC_LAYERS
from tests.models import all_stock


def test_every_public_layer_has_a_golden_file():
    written = {path.name for folder in (generate.V1, generate.V2) for path in folder.iterdir()}
    assert set(PUBLIC_LAYERS) <= set(generate.CASES) == written


def restore(model, folder):
    if BACKEND != "tensorflow":
        pytest.skip("only TensorFlow restores its checkpoints")
    checkpoint = pytest.importorskip("tensorflow").train.Checkpoint(model=model)
    return checkpoint.read(str(folder / "checkpoint"))


FOLDERS = sorted([*generate.V1.iterdir(), *generate.V2.iterdir()])


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parent.name}-{path.name}")
@pytest.mark.parametrize("how", ["checkpoint", "checkpoint first", "h5", "keras", "load_weights"])
def test_golden_files_open(folder, how, tmp_path):
    model = generate.build(folder.name)
    if how == "checkpoint":
        restore(model, folder).assert_consumed()
    elif how == "checkpoint first":
        model.compile(type(model.optimizer).from_config(model.optimizer.get_config()), "mse")
        status = restore(model, folder)
        model.optimizer.build(model.trainable_weights)
        status.assert_consumed()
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
    if folder.parent == generate.V2:
        model.save_weights(again := tmp_path / "again.weights.h5")
        (model := generate.build(folder.name, as_stock=True)).load_weights(again)
    if how != "load_weights" or folder.parent == generate.V2:
        assert_golden_slots(model.optimizer)


def assert_golden_slots(optimizer):
    assert_same(optimizer.variables, generate.golden_slots(optimizer))


@pytest.mark.parametrize("case", generate.V2_CASES)
@pytest.mark.parametrize("how", ["checkpoint", "h5"])
def test_the_twin_takes_a_packed_layers_optimizer(case, how):
    model, folder = generate.build(case, as_stock=True), generate.V2 / case
    if how == "checkpoint":
        restore(model, folder).assert_consumed()
    else:
        model.load_weights(folder / "model.weights.h5")
    assert_golden_slots(model.optimizer)


def assert_as_in_0_2(model, name):
    assert_close(model(release_0_2.INPUT), np.load(release_0_2.FOLDER / "outputs.npz")[name])


@pytest.mark.skipif(np.lib.NumpyVersion(keras.__version__) < "3.16.0", reason="a later Keras's")
@pytest.mark.parametrize("name", ["dropout_on_one_layer", "backward_stack", "wrapped_stack"])
def test_a_packed_layer_that_is_now_refused_still_opens(name, tmp_path):
    assert_as_in_0_2(model := keras.saving.load_model(release_0_2.FOLDER / f"{name}.keras"), name)
    model.save(tmp_path / "again.keras")
    assert_as_in_0_2(keras.saving.load_model(tmp_path / "again.keras"), name)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow restores its checkpoints")
def test_a_checkpoint_of_merged_layers_restores_into_the_model_that_wrote_it():
    checkpoint = pytest.importorskip("tensorflow").train.Checkpoint(model=release_0_2.shortened())
    checkpoint.read(str(release_0_2.FOLDER / "shortened")).assert_consumed()
    assert_as_in_0_2(checkpoint.model, "shortened")


def test_a_flattened_image_that_0_2_exported_comes_back_and_can_be_mended(cli, tmp_path):
    model, old = release_0_2.flattening(), release_0_2.FOLDER / "flattening.safetensors"
    model.save(empty := tmp_path / "model.keras")
    kf.load_weights(model, old, flatten="channels_last")
    assert_as_in_0_2(model, "flattening")
    cli(
        "convert",
        old,
        new := tmp_path / "new.safetensors",
        "--model",
        empty,
        "--flatten",
        "channels_last",
    )
    kf.load_weights(model := release_0_2.flattening(), new)
    assert_as_in_0_2(model, "flattening")
    names = {f"attn.{n}": f"attn/{n}" for n in ("query", "key", "value", "attention_output")}
    assert (
        kf.to_state_dict(release_0_2.flattening(), names).keys()
        == safetensors.numpy.load_file(old).keys()
    )


@pytest.mark.skipif(np.lib.NumpyVersion(keras.__version__) < "3.16.0", reason="a later Keras's")
@pytest.mark.parametrize("case", ["fuse", "fuse_pre_add"])
@pytest.mark.parametrize("rewrite", [kf.unfuse, kf.fold, kf.fuse, kf.accelerate])
def test_norms_that_absorbed_their_neighbours_can_be_rewritten(case, rewrite):
    model = rewrite(keras.saving.load_model(generate.V1 / case / "model.keras"))
    assert_close(model(generate.INPUT), np.load(generate.V1 / case / "output.npy"))
    assert all_stock(model) == (rewrite in (kf.unfuse, kf.fold))
