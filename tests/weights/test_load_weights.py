"""`load_weights`, on files that other frameworks wrote."""

import shutil
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import keras_fusednorm as kf
from tests import legacy
from tests.helpers import (
    PUBLIC,
    array,
    assert_close,
    assert_same,
    canonical,
    normal,
    scramble,
    wide,
)
from tests.loading import refused, write_checkpoint, write_tf1

TEXTGENRNN = PUBLIC / "textgenrnn"


def test_there_are_cases():
    assert len(legacy.NAMES) >= 27


@pytest.mark.parametrize("name", legacy.NAMES)
def test_every_legacy_case(name):
    case = legacy.Case(name)
    convnet = case.facts["architecture"]["family"] == "convnet"
    for kind in ("stock", "packed", "fused")[: 3 if convnet else 2]:
        model = case.model(kind)
        report = kf.load_weights(model, case.path, case.facts["scope"], case.forget_bias)
        assert (report.format, report.missing) == (case.facts["format"], [])
        case.check(model)
    if "two_scopes" not in name:  # With nothing to go by but the file.
        model = case.model("packed", named=False)
        kf.load_weights(model, case.path, forget_bias=case.forget_bias)
        case.check(model)


@pytest.mark.parametrize(
    "name", ["tf115_opaque_lstm_2l_bi", "tf18_opaque_gru_2l", "tf115_lstm_3l_adam"]
)
def test_a_cudnn_buffer_is_a_packed_layers_buffer(name):
    case = legacy.Case(name)
    spec = case.facts["architecture"]
    kind = {"lstm": kf.PackedLSTM, "gru": kf.PackedGRU}[spec["mode"]]
    layer = kind(spec["units"], spec["num_layers"], spec["bidirectional"], True, True)
    layer.build(case.io["x"].shape)
    layer.buffer.assign(case.io["flat"])
    y, *states = layer(case.io["x"])
    expected = np.stack([case.io[key] for key in ("h", "c") if key in case.io], axis=1)
    assert_close(
        [y, np.reshape([*map(wide, states)], expected.shape)], [case.io["y"], expected], 1e-5
    )


@pytest.mark.skipif(
    not TEXTGENRNN.exists(), reason="the textgenrnn model is not beside the checkout"
)
@pytest.mark.parametrize("kind", [layers.LSTM, kf.PackedLSTM])
def test_textgenrnn(kind):
    class Attention(keras.Layer):
        def build(self, shape):
            self.vector = self.add_weight((shape[-1], 1), name="vector")

        def call(self, x):
            return keras.ops.sum(x * keras.ops.softmax(x @ self.vector, axis=1), axis=1)

    path, expected = TEXTGENRNN / "textgenrnn_weights.hdf5", np.load(TEXTGENRNN / "expected.npz")
    ids = keras.Input((40,), dtype="int32")
    x = layers.Embedding(465, 100)(ids)
    first = kind(128, return_sequences=True)(x)
    second = kind(128, return_sequences=True)(first)
    probs = layers.Dense(465, "softmax")(Attention()(layers.Concatenate()([x, first, second])))
    model = keras.Model(ids, [first, second, probs])
    assert kf.load_weights(model, path).left_over == []
    for actual, key in zip(model(expected["ids"]), ("rnn_1", "rnn_2", "probs")):
        np.testing.assert_allclose(wide(actual), expected[key], atol=1e-4)

    stack = kf.PackedLSTM(128, 2, return_sequences=True)
    stack.build((None, 40, 100))
    assert len(kf.load_weights(stack, path, strict=False).left_over) == 4
    np.testing.assert_allclose(wide(stack(expected["x"])), expected["rnn_2"], atol=1e-4)


def test_the_report():
    case = legacy.Case("tf115_lstm_3l_adam")
    model = case.model("packed")
    model.compile("adam", "mse")
    with pytest.warns(kf.OptimizerStateWarning, match="TensorFlow 1"):
        report = kf.load_weights(model, case.path)
    assert len(report.loaded) == 9 and len(report.converted) == 3
    assert any(key.endswith("opaque_kernel/Adam") for key in report.left_over)
    assert "forget_bias=0.0 (the default of cudnn_compatible_lstm_cell)" in str(report)


def test_forget_bias():
    case = legacy.Case("tf115_lstmcell_forget_bias")
    default, given_half = case.model(), case.model()
    assert "forget_bias=1.0 (the default of lstm_cell)" in str(kf.load_weights(default, case.path))
    kf.load_weights(given_half, case.path, forget_bias=0.25)
    assert_close(
        default.get_weights()[2] - given_half.get_weights()[2], np.repeat([0, 0.75, 0, 0], 6)
    )


def test_a_forget_bias_that_has_to_be_assumed_is_a_guess():
    case = legacy.Case("tf18_object_lstm_1l")
    refused(model := case.model(), case.path, "forget_bias=0 is assumed")
    assert kf.load_weights(model, case.path, accept="guess").guesses
    case.check(model)


def test_paths_as_people_give_them(tmp_path, monkeypatch):
    case = legacy.Case("tf18_lstm_1l")
    folder = tmp_path / "run [1] é"
    folder.mkdir()
    for file in case.path.parent.glob(f"{case.path.name}.*"):
        shutil.copy(file, folder / file.name.replace(case.path.name, "net.ckpt-7"))
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    prefix = folder / "net.ckpt-7"
    paths = [
        prefix,
        str(prefix),
        f"{folder}/",
        f"{prefix}.index",
        f"{prefix}.data-00000-of-00001",
        f"~/{folder.name}",
    ]
    for path in paths:
        kf.load_weights(model := case.model(), path)
        case.check(model)

    write_tf1(tmp_path / "net.ckpt-9", {"other": [1.0]})
    for file in tmp_path.glob("net.*"):
        file.rename(folder / file.name)
    refused(model, folder, "several checkpoints.*net.ckpt-7, net.ckpt-9")
    (folder / "checkpoint").write_text('model_checkpoint_path: "/elsewhere/net.ckpt-7"\n')
    for path in (folder, folder / "checkpoint"):
        assert kf.load_weights(model, path).format == "tf1-name"
    refused(model, folder / "net.ckpt", "net.ckpt-7", FileNotFoundError)


def test_two_scopes_of_which_one_fits():
    case = legacy.Case("tf115_gru_cells_two_scopes_adam")
    kf.load_weights(model := case.model(), case.path)
    case.check(model)
    refused(model, case.path, "no weights under.*seq2seq/encoder", scope="decoder")


@pytest.mark.parametrize("scopes", [("encoder", "encoder_1"), ("a/source", "b/target")])
@pytest.mark.parametrize("strict", [True, False])
def test_two_scopes_that_fit_equally(scopes, strict, tmp_path):
    shapes = {"kernel": (5, 8), "bias": 8}
    tensors = {
        f"{s}/rnn/lstm_cell/{n}": np.full(shape, i)
        for i, s in enumerate(scopes)
        for n, shape in shapes.items()
    }
    path, model = (
        write_tf1(tmp_path / "m", tensors),
        keras.Sequential([keras.Input((None, 3)), kf.PackedLSTM(2)]),
    )
    refused(model, path, f"'{scopes[0]}', '{scopes[1]}'", strict=strict)
    kf.load_weights(model, path, scopes[1])
    assert (canonical(model)[0] == 1).all()


@pytest.mark.parametrize(
    "name", ["tf18_gru_2l", "tf18_object_lstm_3l", "keras224_lstm_2l_weights", "tf18_opaque_gru_2l"]
)
@pytest.mark.parametrize(
    "change", [{"units": 7}, {"num_layers": 1}, {"num_layers": 4}, {"bidirectional": True}], ids=str
)
def test_other_sizes(name, change):
    case = legacy.Case(name)
    refused(
        case.model("packed", **change),
        case.path,
        "shapes that the model needs|more layers than the model",
    )


def test_two_directions_are_not_two_layers(tmp_path):
    source = keras.Sequential([keras.Input((5, 3)), layers.Bidirectional(layers.LSTM(3))])
    source.save_weights(tmp_path / "a.weights.h5")
    refused(
        keras.Sequential([keras.Input((5, 3)), kf.PackedLSTM(3, 2)]),
        tmp_path / "a.weights.h5",
        "backward",
    )


def test_gamma_is_never_taken_for_beta():
    case = legacy.Case("tf18_bn_slim_no_gamma")
    entries = [
        {**e, "config": {**e["config"], "scale": True, "center": False}}
        if e["class"] == "BatchNormalization"
        else e
        for e in case.facts["architecture"]["layers"]
    ]
    refused(case.model(layers=entries), case.path, "gamma")


def test_not_strict_loads_what_fits():
    case = legacy.Case("keras224_lstm_2l_weights")
    model = case.model()
    model.add(layers.Dense(2, name="head"))
    refused(model, case.path, "head")
    assert kf.load_weights(model, case.path, strict=False).missing == ["head/kernel", "head/bias"]
    case.check(keras.Sequential(model.layers[:-1]))


@pytest.mark.parametrize(
    "name",
    [
        "tf115_bn_layers_adam",
        "tfkeras_bn_checkpoint_adam",
        "tfkeras_bn_h5_model",
        "tfkeras_bn_savedmodel",
    ],
)
@pytest.mark.parametrize("share", [0, 0.5, 0.98])
def test_truncated_files(name, share, tmp_path):
    case = legacy.Case(name)
    model = case.model()
    for index, file in enumerate(
        f
        for f in (legacy.FOLDER / name).rglob("*")
        if f.suffix in (".index", ".h5") or ".data-" in f.name
    ):
        copy = Path(shutil.copytree(legacy.FOLDER / name, tmp_path / str(index)))
        data = file.read_bytes()
        (copy / file.relative_to(legacy.FOLDER / name)).write_bytes(data[: int(share * len(data))])
        refused(model, copy / case.facts["path"], "truncated")


def test_hdf5_that_lies_or_points_elsewhere(tmp_path):
    model, path = keras.Sequential([keras.Input((3,)), layers.Dense(2)]), tmp_path / "a.weights.h5"
    key = "layers/dense/vars/1"
    (tmp_path / "other.bin").write_bytes(bytes(8))
    for message, replace in {
        "declares shape": lambda f: f.create_dataset(key, (1 << 40,), "f4", chunks=(1024,)),
        "link": lambda f: f.__setitem__(key, h5py.ExternalLink("other.h5", "/x")),
        "another file": lambda f: f.create_dataset(
            key, (2,), "f4", external=[(tmp_path / "other.bin", 0, 8)]
        ),
    }.items():
        model.save_weights(path)
        with h5py.File(path, "a") as file:
            del file[key]
            replace(file)
        refused(model, path, message)
    (tmp_path / "notes.txt").write_text("hello")
    refused(model, tmp_path / "notes.txt", "not a checkpoint")


@given(
    st.lists(st.sampled_from(["model", "rnn", "tower_0", "编码器", "enc.1"]), max_size=3),
    st.sampled_from([1, 2, 12]),
)
def test_other_scopes_and_depths(tmp_path_factory, scopes, depth):
    """Twelve cells, since cell_10 sorts before cell_2 as text."""
    rng, tensors, x = np.random.default_rng(0), {}, array((2, 1, 2))
    expected = x[:, 0]
    for level in range(depth):
        key = "/".join([*scopes, f"rnn/multi_rnn_cell/cell_{level}/basic_rnn_cell"])
        kernel, bias = rng.normal(size=(4, 2)), rng.normal(size=2)
        tensors |= {f"{key}/kernel": kernel, f"{key}/bias": bias}
        expected = np.tanh(expected @ kernel[:2] + bias)
    layer = kf.PackedSimpleRNN(2, depth)
    layer.build(x.shape)
    kf.load_weights(layer, write_tf1(tmp_path_factory.mktemp("tf1") / "m", tensors))
    assert_close(layer(x), expected)


def test_tf1_plain_gru_fits_only_reset_before(tmp_path):
    rng, x, h = np.random.default_rng(0), array((2, 1, 3)), array((2, 2), seed=1)
    shapes = {
        "gates/kernel": (5, 4),
        "gates/bias": 4,
        "candidate/kernel": (5, 2),
        "candidate/bias": 2,
    }
    w = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    path = write_tf1(tmp_path / "m", {f"rnn/gru_cell/{name}": value for name, value in w.items()})
    r, u = np.split(
        1 / (1 + np.exp(-(np.c_[x[:, 0], h] @ w["gates/kernel"] + w["gates/bias"]))), 2, 1
    )
    expected = u * h + (1 - u) * np.tanh(
        np.c_[x[:, 0], r * h] @ w["candidate/kernel"] + w["candidate/bias"]
    )

    stock, packed = layers.GRU(2, reset_after=False), kf.PackedGRU(2)
    stock(x), packed(x)
    kf.load_weights(stock, path)
    assert_close(stock(x, initial_state=[keras.ops.convert_to_tensor(h)]), expected)
    refused(packed, path, "no conversion exists")


def test_tf1_layers_of_one_shape_go_by_name_or_are_refused(tmp_path):
    roles = ("gamma", "beta", "moving_mean", "moving_variance")
    path = write_tf1(
        tmp_path / "m",
        {f"{s}/BatchNorm/{r}": [i + 1.0] for i, s in enumerate(["stem", "head"]) for r in roles},
    )

    def model(*names):
        return keras.Sequential(
            [keras.Input((1,)), *(kf.FusedBatchNormalization(name=n) for n in names)]
        )

    refused(model("a", "b"), path, "Nothing tells which")
    kf.load_weights(named := model("stem_BatchNorm", "head_BatchNorm"), path)
    assert np.ravel(named.get_weights()).tolist() == [1] * 4 + [2] * 4


@pytest.mark.parametrize("how", ["h5", "keras", "sharded", "checkpoint"])
def test_keras_3_files(how, tmp_path):
    def build():
        inner = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dense(4)])
        x = keras.Input((5, 4))
        y = layers.MultiHeadAttention(2, 2)(
            inner(layers.Normalization()(x)), layers.DepthwiseConv1D(1)(x)
        )
        return keras.Model(x, layers.Dense(4)(y))

    source, target = scramble(build()), build()
    source.layers[1].weights[1].assign(np.full(4, 2.0))
    source.layers[1].finalize_state()
    if how == "checkpoint":
        path = write_checkpoint(source, tmp_path / "c")
    elif how == "sharded":
        source.save_weights(path := tmp_path / "a.weights.json", max_shard_size=2e-7)
    else:
        path = tmp_path / {"h5": "a.weights.h5", "keras": "a.keras"}[how]
        (source.save if how == "keras" else source.save_weights)(path)
    kf.load_weights(target, path)
    assert_same(
        [*canonical(target), target(normal((2, 5, 4)))],
        [*canonical(source), source(normal((2, 5, 4)))],
    )


@pytest.mark.parametrize("format", ["h5", "tf", "savedmodel"])
def test_other_keras_2_models(format, tmp_path):
    keras2 = pytest.importorskip("tf_keras")

    def build(k, recurrent):
        inner = k.Sequential([k.layers.Dense(4), k.layers.BatchNormalization(), k.layers.Dense(4)])
        tail = [k.layers.SeparableConv1D(4, 1), k.layers.LayerNormalization(), k.layers.Dense(4)]
        return k.Sequential([k.Input((5, 4)), inner, *recurrent, *tail])

    source = build(
        keras2,
        [
            keras2.layers.Bidirectional(keras2.layers.GRU(2, return_sequences=True))
            for _ in range(2)
        ],
    )
    source.set_weights([np.random.uniform(0.1, 1, w.shape) for w in source.weights])
    path = str(tmp_path / {"h5": "m.h5", "tf": "m", "savedmodel": "saved"}[format])
    source.save(path) if format == "savedmodel" else source.save_weights(path)
    target = build(keras, [kf.PackedGRU(2, 2, True, True)])
    # An .h5 file of weights alone does not tell which layers of a nested model were frozen.
    kf.load_weights(target, path, accept=["guess"] * (format == "h5"))
    assert_close(target(array((2, 5, 4))), source(array((2, 5, 4))).numpy())
