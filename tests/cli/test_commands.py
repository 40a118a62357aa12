import gzip
import json
import os
import re
import shutil
import signal
import statistics
import struct
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from keras_fusednorm.cli import idx
from tests import legacy
from tests.frameworks import BACKEND
from tests.helpers import array, assert_close, canonical, python, scramble, stack
from tests.loading import write_checkpoint, write_tf1

H5 = legacy.FOLDER / "tfkeras_bn_h5_model" / "model.h5"


def write_idx(folder, zipped, count=60):
    for prefix, split in zip(("train", "t10k"), idx.load()):
        for kind, values in zip(
            ("images-idx3", "labels-idx1"), (split[0][:count, ::2, ::2], split[1][:count])
        ):
            data = (
                struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
                + values.tobytes()
            )
            (folder / f"{prefix}-{kind}-ubyte{'.gz' * zipped}").write_bytes(
                gzip.compress(data) if zipped else data
            )


@pytest.mark.slow
@pytest.mark.everywhere
def test_the_demo_learns_and_restores(cli, native):
    out = cli("demo", "--epochs", 2)
    assert "Engine: native" in out and "Zalando" in out and "500 of 500" in out
    assert all(float(accuracy) > 55 for accuracy in re.findall(r"ms +([\d.]+)%", out))
    assert len(re.findall(r"ms +([\d.]+)%", out)) == 2


@pytest.mark.slow
@pytest.mark.portable
def test_the_demo_on_other_data(cli, tmp_path):
    write_idx(tmp_path, zipped=False)
    assert "60 of 60" in cli("demo", "--data", tmp_path, "--network", "mobile")


@pytest.mark.parametrize("zipped", [False, True])
def test_bad_data(cli, zipped, tmp_path):
    assert "no train-images-idx3-ubyte" in cli("demo", "--data", tmp_path, status=1)
    write_idx(tmp_path, zipped)
    assert idx.load(tmp_path)[0][0].shape == (60, 14, 14)
    images = next(tmp_path.glob("train-images*"))
    for content, message in [
        (images.read_bytes()[:500], "truncated"),
        (b"<html>" * 9, "not an IDX file"),
        (struct.pack(">4I", 0x803, 1 << 31, 28, 28), "The limit is"),
    ]:
        images.write_bytes(content)
        assert message in cli("demo", "--data", tmp_path, status=1)


@pytest.mark.slow
def test_bench_times_a_model_of_the_users(cli, tmp_path):
    stack((None, 8), layers.DepthwiseConv1D(3), layers.BatchNormalization()).save(
        tmp_path / "m.keras"
    )
    assert "--shape" in cli("bench", tmp_path / "m.keras", status=1)
    out = cli("bench", tmp_path / "m.keras", "--shape", "4x9x8", "--rounds", 1, "--json")
    (suite,) = json.loads(out)["suites"].values()
    times = [row["results"] for row in suite["rows"]]
    ratio = statistics.geometric_mean(t["stock"]["ms"] / t["fused"]["ms"] for t in times)
    assert len(times) == 2 and suite["speedup"] == {"stock": pytest.approx(ratio)}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["inspect", H5]])
def test_the_command_prints_only_its_own_words(arguments):
    command = [
        sys.executable,
        Path(sys.executable).with_name("keras-fusednorm"),
        *map(str, arguments),
    ]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout and not result.stderr


@pytest.mark.parametrize("name", legacy.NAMES)
def test_inspect(cli, name):
    case = legacy.Case(name)
    out, spec = cli("inspect", case.path), case.facts["architecture"]
    assert f"format: {case.facts['format']}\n" in out
    if "opaque" in name:
        assert f"({case.io['flat'].size},)" in out
    else:
        assert (
            "batch norm"
            if spec["family"] == "convnet"
            else f"{spec['input_size']} inputs, {spec['units']} units"
        ) in out


@pytest.mark.parametrize("name", legacy.NAMES)
def test_convert(cli, name, tmp_path):
    case, out = legacy.Case(name), tmp_path / "out.weights.h5"
    options = ["--scope", case.facts["scope"]] if "two_scopes" in name else []
    options += [] if case.forget_bias is None else ["--forget-bias", case.forget_bias]
    if ("_bn_" in name and "h5_model" not in name) or "opaque" in name:
        assert "--model" in cli("convert", case.path, out, status=1)
        case.model("packed").save(tmp_path / "m.keras")
        options = ["--model", tmp_path / "m.keras"]
    cli("convert", case.path, out, *options)
    stock = case.model()
    if "opaque" in name:  # The twin of a packed stack is a Sequential of its own.
        stock = keras.Sequential(
            [keras.Input(stock.input_shape[1:]), keras.Sequential(stock.layers)]
        )
    stock.load_weights(out)
    case.check(stock)


@pytest.mark.slow
def test_converted_files_open_without_this_package_and_keep_the_optimizer(cli, tmp_path):
    parts = [
        kf.PackedBatchNormalization(activation="relu"),
        kf.PackedLSTM(2, 2, True),
        kf.FusedBatchNormalization(),
    ]
    model = scramble(stack((5, 3), *parts))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    x, y = array((4, 5, 3)), array((4, 4))
    model.train_on_batch(x, y)
    model.save(tmp_path / "packed.keras")
    prefix = write_checkpoint(model, tmp_path / "packed")
    assert "carried over" in cli("convert", tmp_path / "packed.keras", tmp_path / "stock.keras")
    cli("convert", prefix, tmp_path / "new" / "stock", "--model", tmp_path / "packed.keras")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    python(
        """
        import os, sys
        sys.modules["keras_fusednorm"] = None
        import keras, numpy as np, tensorflow as tf
        os.chdir(sys.argv[1])
        model = keras.saving.load_model("stock.keras")
        model.train_on_batch(**np.load("data.npz"))
        first = model.get_weights()
        tf.train.Checkpoint(model=model).restore("new/stock").assert_consumed()
        model.train_on_batch(**np.load("data.npz"))
        np.savez("weights.npz", *first, *model.get_weights())
        """,
        tmp_path,
    )
    model.train_on_batch(x, y)
    assert_close(list(np.load(tmp_path / "weights.npz").values()), 2 * canonical(model))


DESTINATIONS = [
    "out.weights.h5",
    "out.keras",
    "out.safetensors",
    *["out"] * (BACKEND == "tensorflow"),
]


@pytest.mark.parametrize("name", DESTINATIONS)
def test_convert_never_overwrites_unasked(cli, name, tmp_path):
    cli("convert", legacy.Case("keras224_gru_1l_model").path, out := tmp_path / name)
    other = legacy.Case("keras224_lstm_1l_bi_model").path
    assert "--force" in cli("convert", other, out, status=1)
    assert "GRU" in cli("inspect", out)
    cli("convert", other, out, "--force")
    assert "LSTM" in cli("inspect", out)


@pytest.mark.slow
@pytest.mark.portable
def test_a_full_disk_leaves_nothing_behind(tmp_path):
    stack((90,), layers.Dense(900)).save(tmp_path / "m.keras")
    (tmp_path / "out.keras").write_text("kept")
    result = python(
        """
        import resource, sys
        from keras_fusednorm.cli.main import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        print({main(["convert", sys.argv[1], out, "--force"]) for out in sys.argv[2:]})
        """,
        tmp_path / "m.keras",
        *(tmp_path / folder / name for name in DESTINATIONS for folder in ("", "new/deeper")),
    )
    assert result.stdout == "{1}\n" and "Traceback" not in result.stderr
    assert result.stderr.count("was not written") == 2 * len(DESTINATIONS)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.keras", "out.keras"]
    assert (tmp_path / "out.keras").read_text() == "kept"


def test_sigterm_leaves_nothing_behind(cli, tmp_path, monkeypatch):
    def interrupted(model, path):
        path.write_text("half")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("keras_fusednorm.cli.writers._model", interrupted)
    with pytest.raises(SystemExit, match="143"):
        cli("convert", H5, tmp_path / "out.keras")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["out.onnx", "out.pt", "out.h5", "out.KERAS"])
def test_convert_refuses_a_format_that_it_does_not_write(cli, name, tmp_path):
    assert "must end in" in cli("convert", H5, tmp_path / name, status=1)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow writes its checkpoints")
def test_convert_writes_every_weight_or_refuses(cli, tmp_path):
    stack((4, 2), layers.RNN([layers.LSTMCell(3), layers.LSTMCell(3)])).save(tmp_path / "m.keras")
    assert "leaves" in cli("convert", tmp_path / "m.keras", tmp_path / "out", status=1)


def test_convert_keeps_the_config_of_a_model_of_cudnn_layers(cli, tmp_path):
    case = legacy.Case("keras224_lstm_1l_bi_model")
    with h5py.File(shutil.copy(case.path, tmp_path / "m.h5"), "r+") as file:
        config = np.asarray(file.attrs["model_config"]).astype(str).item()
        file.attrs["model_config"] = config.replace('"concat"', '"sum"')
    cli("convert", tmp_path / "m.h5", tmp_path / "m.keras")
    y = keras.saving.load_model(tmp_path / "m.keras")(case.io["x"])
    assert_close(y, sum(np.split(case.io["y"], 2, -1)))


def test_convert_guesses_nothing_and_runs_no_code(cli, tmp_path):
    out = tmp_path / "out.keras"
    assert "--activation" in cli("convert", legacy.Case("tf18_relu_1l_bi").path, out, status=1)
    assert "--scope" in cli(
        "convert", legacy.Case("tf115_gru_cells_two_scopes_adam").path, out, status=1
    )
    assert "No checkpoint" in cli("inspect", tmp_path / "nothing", status=1)
    model = keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: x), layers.Dense(1)])
    for name, message in (("code.h5", "--model"), ("code.keras", "Lambda")):
        model.save(tmp_path / name)
        assert message in cli("convert", tmp_path / name, out, status=1)
    assert not out.exists()


def test_names_in_a_file_cannot_drive_the_terminal(cli, tmp_path):
    write_tf1(tmp_path / "m", {"\x1b[2Jx/kernel": [[1.0]]})
    assert r"\x1b[2Jx" in cli("inspect", tmp_path / "m")
