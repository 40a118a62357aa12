"""The commands take the models that people have, in a process that has imported nothing yet."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, python, stack

MINE = """
import keras

class Doubler(keras.Layer):
    def call(self, x):
        return 2 * x

def my_loss(truth, guess):
    return keras.ops.mean(abs(truth - guess), -1)
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(line, status=0):
    words = [Path(sys.executable).with_name("keras-fusednorm"), *shlex.split(line)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.portable
def test_our_layers_and_the_users_own(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    python("""
        import keras, numpy as np, keras_fusednorm as kf, mine
        parts = [kf.PackedGRU(3, 2), kf.FusedBatchNormalization(activation="relu"), mine.Doubler()]
        model = keras.Sequential([keras.Input((4, 3)), *parts])
        model.compile(kf.GradientNormalization("adam", threshold=0.5), mine.my_loss)
        model.train_on_batch(np.ones((2, 4, 3)), np.ones((2, 3)))
        model.save("mine.keras")
    """, PYTHONPATH=str(tmp_path))  # fmt: skip
    error = command("explain mine.keras", status=1)
    assert "'Doubler'" in error and "--import MODULE" in error and error.count("\n") == 1
    assert "GRU" in command("explain mine.keras --import mine")
    assert "carried over" in command("convert mine.keras out.weights.h5 --import mine.py")
    assert "predict" in command("bench mine.keras --import mine --rounds 1")


def test_a_custom_loss_is_dropped_only_when_asked(cli):
    def my_loss(truth, guess):
        return keras.ops.mean(abs(truth - guess), -1)

    model = stack((3,), layers.Dense(2), layers.LayerNormalization(epsilon=1e-5))
    model.compile("adam", my_loss)
    model.train_on_batch(array((4, 3)), array((4, 2)))
    model.save("m.keras")
    assert "layer norm" in cli("explain", "m.keras")
    assert "carried over" in cli("convert", "m.keras", "out.weights.h5")  # It holds no loss.
    assert "--import MODULE" in cli("convert", "m.keras", "out.keras", status=1)
    assert "Optimizer state: not written" in cli("convert", "m.keras", "out.safetensors")
    assert "Optimizer state: not written" in cli(
        "convert", "m.keras", "bare.keras", "--no-optimizer"
    )


def test_convert_keeps_the_optimizer_or_refuses(cli):
    trained, untrained, other = (stack((3,), layers.Dense(2)) for _ in range(3))
    for model, name in ((trained, "adam"), (untrained, "adam"), (other, "rmsprop")):
        model.compile(name, "mae")
    trained.train_on_batch(array((4, 3)), array((4, 2)))
    trained.save("trained.keras"), untrained.save("untrained.keras"), other.save("other.keras")
    cli("convert", "untrained.keras", "out.keras")
    assert keras.saving.load_model("out.keras").loss == "mae"
    arguments = "convert", "trained.keras", "new.keras", "--model", "other.keras"
    assert "--no-optimizer" in cli(*arguments, status=1)
    cli(*arguments, "--no-optimizer")


def test_an_error_advises_flags_that_work(cli):
    state = {f"{name}.weight": array((3, 3), seed) for seed, name in enumerate(["a b1", "a b2"])}
    safetensors.numpy.save_file(
        state | {"n.weight": array(3), "extra.bias": array(7)}, "m.safetensors"
    )
    parts = [
        layers.Dense(3, use_bias=False),
        layers.Dense(3, use_bias=False),
        layers.RMSNormalization(),
    ]
    stack((3,), *parts).save("model.keras")
    words = ["convert", "m.safetensors", "out.keras", "--model", "model.keras"]
    error = cli(*words, status=1)
    assert "--no-strict" in error and error.endswith("--accept guess left_over epsilon\n")
    names = shlex.split(error.partition("say so with ")[2].splitlines()[0])
    cli(*words, *names, "--no-strict", "--accept", "epsilon")
    assert_close(
        keras.saving.load_model("out.keras").get_weights()[:2], [w.T for w in state.values()]
    )


def test_skip_and_names_shape_a_safetensors_file(cli):
    stack((3,), layers.Normalization(name="scaling"), layers.Dense(2, name="head")).save("m.keras")
    assert "--skip scaling" in cli("convert", "m.keras", "m.safetensors", status=1)
    cli("convert", "m.keras", "m.safetensors", "--skip", "scaling", "--names", "fc=head")
    assert safetensors.numpy.load_file("m.safetensors").keys() == {"fc.weight", "fc.bias"}


@pytest.mark.parametrize("name", ["out.safetensor", "out.kera", "out.weights", "out.weight.h5"])
def test_a_near_miss_of_an_ending(cli, name):
    assert "must end in" in cli("convert", "m.keras", name, status=1)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes, and few may make links")
def test_force_keeps_the_mode_and_follows_a_link(cli, tmp_path):
    (model := stack((3,), layers.Dense(2))).save("m.keras")
    (tmp_path / "store").mkdir()
    (real := tmp_path / "store" / "v1.keras").touch(0o600)
    (link := tmp_path / "latest.keras").symlink_to(real)
    cli("convert", "m.keras", link, "--force")
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert_close(kf.load_model(real)(np.ones((1, 3))), model(np.ones((1, 3))))


@pytest.mark.parametrize("ending", [".keras", ".weights.h5", ""])
def test_a_path_with_accents_and_brackets_is_written_twice_and_read(cli, tmp_path, ending):
    if not ending and keras.backend.backend() != "tensorflow":
        pytest.skip("only TensorFlow writes its checkpoints")
    (model := stack((3,), layers.Dense(2))).save("m.keras")
    for _ in range(2):
        cli("convert", "m.keras", path := tmp_path / "José [2]" / f"模型{ending}", "--force")
    kf.load_weights(other := stack((3,), layers.Dense(2)), path)
    assert_close(other.get_weights(), model.get_weights())


@pytest.mark.slow
@pytest.mark.portable
def test_a_console_that_is_not_utf_8():
    stack((3,), layers.Dense(2, name="模型")).save("m.keras")
    code = "import keras_fusednorm_launcher as k; k.main(['explain', 'm.keras'])"
    assert r"\u6a21\u578b" in python(code, PYTHONIOENCODING="cp1252").stdout


def test_bench_says_in_one_line_what_it_cannot_time(cli):
    stack((None, 8), layers.Dense(2)).save("m.keras")
    keras.Model(x := keras.Input((1,), dtype="string"), layers.Identity()(x)).save("text.keras")
    for words, cause in [(["m.keras", "--shape", "9x8"], "32xNx8"), (["text.keras"], "strings")]:
        error = cli("bench", *words, status=1)
        assert cause in error and error.count("\n") == 1
