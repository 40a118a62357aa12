"""Which saved weight goes where: a load is exact, or is refused."""

import ast
import contextlib
import pathlib
import random
import re
import shutil

import h5py
import keras
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import keras_fusednorm as kf
from tests import legacy
from tests.frameworks import BACKEND
from tests.helpers import PUBLIC, array, assert_close, assert_same, canonical, scramble, stack
from tests.loading import refused, scramble_old, write_checkpoint, write_tf1


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def denses(*names):
    return stack((3,), *(layers.Dense(3, name=name) for name in names))


def save(model, how):
    if how == "checkpoint":
        return write_checkpoint(model, "c")
    if how == "state dict":
        return kf.to_state_dict(model)
    if how == "export":
        if BACKEND != "tensorflow":
            pytest.skip("needs TensorFlow's export")
        model.export(how, verbose=False)
    elif how == "m.safetensors":
        safetensors.numpy.save_file(kf.to_state_dict(model), how)
    elif how == "tf1":
        write_tf1(how, {f"{w.path.split('/')[-2]}/{w.name}": w.numpy() for w in model.weights})
    else:
        (model.save_weights if how == "m.weights.h5" else model.save)(how)
    return how


FORMATS = [
    "m.weights.h5",
    "m.keras",
    "m.h5",
    "checkpoint",
    "export",
    "tf1",
    "state dict",
    "m.safetensors",
]


def build(k, plan, named, made, frozen):
    """Layers of equal shapes, some in a nested model, and made in any order."""
    kinds = [k.layers.Dense, k.layers.BatchNormalization, k.layers.LayerNormalization]
    parts = {}
    for i in sorted(range(len(plan)), key=lambda _: made.random() if made else 0):
        options = {"units": 3} if plan[i] == 0 else {"epsilon": 1e-5}
        parts[i] = kinds[plan[i]](
            **options, name=f"{'zyxwvu'[i]}{i}" if named[i] else None, trainable=not frozen[i]
        )
    ordered = [parts[i] for i in range(len(plan))]
    nested = k.Sequential([k.Input((3,)), *ordered[1:-1]])
    return k.Sequential([k.Input((3,)), ordered[0], nested, ordered[-1]]), ordered


FLAGS = st.lists(st.booleans(), min_size=6, max_size=6)


@pytest.mark.parametrize("how", [*FORMATS, "old.h5", "old_weights.h5", "old_weights"])
@settings(max_examples=8)
@given(
    st.lists(st.sampled_from([0, 0, 1, 2]), min_size=4, max_size=6),
    FLAGS,
    FLAGS,
    FLAGS,
    st.integers(0, 99),
)
def test_random_models_load_exactly_or_loudly(how, plan, named, frozen, frozen_now, seed):
    old = how.startswith("old")
    k = pytest.importorskip("tf_keras") if old else keras
    named = [True] * 6 if seed % 3 == 0 else named
    # TensorFlow 1 numbers its layers as they are applied.
    source, expected = build(k, plan, named, how != "tf1" and random.Random(seed), frozen)
    (scramble_old if old else scramble)(source)
    if old:
        (source.save if how == "old.h5" else source.save_weights)(how)
    model, found = build(keras, plan, named, random.Random(-seed - 100), frozen_now)
    must_be_exact = all(named) or how in (
        "m.weights.h5",
        "m.keras",
        "checkpoint",
        "export",
        "old.h5",
        "old_weights",
    )
    with contextlib.nullcontext() if must_be_exact else contextlib.suppress(kf.CheckpointError):
        kf.load_weights(model, how if old else save(source, how))
        assert_same(
            *([w for layer in side for w in layer.get_weights()] for side in (found, expected))
        )


@pytest.mark.parametrize("how", FORMATS)
def test_names_decide(how):
    path = save(old := scramble(denses(*"abc")), how)
    kf.load_weights(new := denses(*"cab"), path)
    assert_same(*([w for n in "abc" for w in m.get_layer(n).get_weights()] for m in (new, old)))
    report = kf.load_weights(new := denses("b", "c", "head"), path, strict=False)
    assert report.missing == ["head/kernel", "head/bias"]
    assert_same(new.get_weights()[:4], old.get_weights()[2:])


def test_names_that_contradict_the_order_are_loud():
    path = save(old := scramble(denses(*"abc")), "m.weights.h5")
    refused(denses(*"bcd"), path, "Nothing tells which")
    kf.load_weights(new := denses(*"bcd"), path, names={"a": "d"})
    assert_same(new.get_weights(), old.get_weights()[2:] + old.get_weights()[:2])
    refused(new, path, "`names` has 'q'", names={"q": "d"})
    refused(new, path, "no such layer", ValueError, names={"a": "q"})


@pytest.mark.parametrize("names", [("x", "y"), ("fc0", "fc1"), ("fc1", "head"), (None, None)])
def test_a_renamed_model_loads_in_order(names):
    path = save(old := scramble(denses("fc1", "fc2")), "m.weights.h5")
    report = kf.load_weights(new := denses(*names), path, accept="guess")
    assert_same(new.get_weights(), old.get_weights())
    assert bool(report.guesses) == (names == ("fc0", "fc1"))


@pytest.mark.parametrize("how", ["m.weights.h5", "m.h5", "checkpoint"])
def test_automatic_names_do_not_overrule_the_structure(how):
    path = save(old := scramble(denses("dense", "dense_1")), how)
    kf.load_weights(new := denses("dense_1", "dense"), path)
    assert_same(new.get_weights(), old.get_weights())


@pytest.mark.parametrize("how", ["checkpoint", "state dict"])
def test_attributes_are_names_too(how):
    class Affine(keras.Model):
        def __init__(self, order):
            super().__init__()
            for name in order:
                setattr(self, name, self.add_weight((3,), trainable=name == "gain"))
                setattr(self, f"{name}_layer", dense := layers.Dense(3))
                dense.build((None, 3))
            self.built = True

        def call(self, x):
            return self.gain_layer(x) * self.gain + self.shift_layer(x * self.shift)

    old, new = scramble(Affine(["shift", "gain"])), Affine(["gain", "shift"])
    kf.load_weights(new, save(old, how))
    assert_close(new(array((2, 3))), old(array((2, 3))))


def test_a_guess_is_refused_with_the_names_that_settle_it():
    path = write_tf1("tf1", {f"up{i}/kernel": array((3, 3), i) for i in (3, 2, 1)})
    model = stack((3,), *(layers.Dense(3, use_bias=False) for _ in "abc"))
    message = refused(model, path, r"(?s)order of the numbers.*accept=\('guess',\)$")
    names = ast.literal_eval(re.search("names=(.*)", message)[1])
    assert not kf.load_weights(model, path, names=names).guesses
    assert_same(model.get_weights(), [array((3, 3), i) for i in (1, 2, 3)])
    assert "A guess" in str(kf.load_weights(model, path, accept="guess"))


@pytest.mark.parametrize(
    "keys",
    [
        ["dense/kernel", "dense_1/kernel", "dense_10/kernel"],
        ["net/Block/fc/kernel", "net/Block_1/fc/kernel", "net/Block_2/fc/kernel"],
        ["features.0.weight", "features.2.0.weight", "features.10.weight"],
    ],
)
def test_numbers_that_a_framework_gave_are_certain_along_a_chain(keys):
    values = {key: array((3, 3), i) for i, key in reversed(list(enumerate(keys)))}
    source = write_tf1("tf1", values) if "/" in keys[0] else {k: v.T for k, v in values.items()}
    kf.load_weights(model := stack((3,), *(layers.Dense(3, use_bias=False) for _ in keys)), source)
    assert_same(model.get_weights(), [values[key] for key in keys])
    x = keras.Input((3,))
    branches = keras.Model(x, [layers.Dense(3, use_bias=False)(x) for _ in keys])
    refused(branches, source, "guess")


def test_fusing_may_reorder_branches_but_never_swaps_their_weights():
    def make(fused):
        x = keras.Input((3,))
        main, side = layers.Dense(3)(x), layers.Activation("tanh")(layers.Dense(3)(x))
        if fused:
            main = kf.FusedBatchNormalization(activation="relu")(main)
        else:
            main = layers.ReLU()(layers.BatchNormalization()(main))
        return keras.Model(x, layers.Concatenate()([side, main]))

    old, new = scramble(make(False)), make(True)
    kf.load_weights(new, save(old, "m.weights.h5"), accept="guess")
    assert_close(new(array((2, 3))), old(array((2, 3))))


def test_a_partly_frozen_nested_model_follows_the_frozen_flags():
    k = pytest.importorskip("tf_keras")
    inner = [k.layers.Dense(3, trainable=False, name="a"), k.layers.Dense(3, name="b")]
    scramble_old(old := k.Sequential([k.Input((3,)), k.Sequential(inner)])).save_weights("old.h5")
    new = stack((3,), stack((3,), layers.Dense(3, trainable=False), layers.Dense(3)))
    assert "frozen" in kf.load_weights(new, "old.h5", accept="guess").guesses[0]
    assert_close(new(array((2, 3))), old(array((2, 3))).numpy())


def test_a_key_with_another_name_does_not_shift_its_neighbours():
    path = save(model := scramble(stack((3,), layers.BatchNormalization())), "m.weights.h5")
    with h5py.File(path, "r+") as file:
        file["layers/batch_normalization/vars"].move("0", "7")
    refused(model, path, "shapes that the model needs")


@pytest.mark.parametrize("kind", ["int8", "int4", "float8", "lora", "spectral", "nested lists"])
def test_what_keras_itself_loads(kind):
    if kind == "nested lists" and keras.version().startswith("3.12."):
        pytest.skip("this Keras leaves such layers out of its file")

    class Grid(keras.Layer):
        def __init__(self):
            super().__init__()
            self.rows = [[layers.Dense(8), layers.Dense(8)], [layers.Dense(8)]]

        def call(self, x):
            return self.rows[1][0](self.rows[0][1](self.rows[0][0](x)))

    def make(seed):
        dense = layers.Dense(4)
        wrapped = {"spectral": layers.SpectralNormalization(dense), "nested lists": Grid()}
        model = stack((8,), wrapped.get(kind, dense))
        if kind == "lora":
            dense.enable_lora(2)
        scramble(model, seed)
        if "8" in kind or "4" in kind:
            model.quantize(kind)
        return model

    path, ours, theirs = save(make(0), "m.weights.h5"), make(1), make(2)
    kf.load_weights(ours, path)
    theirs.load_weights(path)
    assert_same(ours.get_weights(), theirs.get_weights())


def test_quantized_weights_never_pass_for_plain_ones():
    (old := stack((8,), layers.Dense(4, use_bias=False))).quantize("int8")
    refused(stack((8,), layers.Dense(4)), save(old, "m.weights.h5"), "int8")


def test_a_folder_of_shards(tmp_path):
    old, new = (scramble(stack((64,), layers.Dense(64), layers.Dense(64)), s) for s in (0, 1))
    old.save_weights("m.weights.json", max_shard_size=2e-5)
    kf.load_weights(new, tmp_path)
    assert_same(new.get_weights(), old.get_weights())


def test_ghost_batch_norm():
    k = pytest.importorskip("tf_keras")
    old = k.Sequential([k.Input((3,)), k.layers.BatchNormalization(virtual_batch_size=2)])
    scramble_old(old).save_weights("old.h5")
    kf.load_weights(new := stack((3,), kf.PackedBatchNormalization()), "old.h5")
    assert_close(new(array((4, 3))), old(array((4, 3))).numpy())


def test_a_cell_with_a_projection_is_refused():
    """2 inputs and 4 units projected to 3 have the shapes of a plain cell on 1 input."""
    for cell in (
        {"lstm_cell/kernel": (5, 16), "lstm_cell/bias": 16, "lstm_cell/projection/kernel": (4, 3)},
        {"LSTMCell/W_0": (5, 16), "LSTMCell/B": 16, "LSTMCell/W_P_0": (4, 3)},
    ):
        tensors = {f"rnn/{key}": array(shape) for key, shape in cell.items()}
        path = write_tf1(next(iter(cell))[:5], tensors)  # Windows ignores a name's case.
        refused(stack((None, 1), layers.LSTM(4)), path, "projection")


def tensors_of(case):
    shutil.copytree(case.path.parent, "copy")  # On Windows, TensorFlow opens only ASCII paths.
    reader = pytest.importorskip("tensorflow").train.load_checkpoint(f"copy/{case.path.name}")
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def test_cells_as_tensorflow_0_named_them():
    case, old = legacy.Case("tf18_basiclstm_2l_forget_bias"), {}
    words = {
        "multi_rnn_cell/cell_": "MultiRNNCell/Cell",
        "rnn/": "RNN/",
        "basic_lstm_cell": "BasicLSTMCell/Linear",
        "kernel": "Matrix",
        "bias": "Bias",
    }
    for key, value in tensors_of(case).items():
        for word, before in words.items():
            key = key.replace(word, before)
        old[key] = value
    kf.load_weights(model := case.model(), write_tf1("tf0", old))
    case.check(model)


def test_a_buffer_under_another_name():
    case = legacy.Case("tf18_opaque_gru_2l")
    path = write_tf1("tf1", {"model/gru_params": case.io["flat"], "model/softmax_w": array((3, 3))})
    model = case.model()
    assert kf.load_weights(model, path, strict=False).left_over == ["model/softmax_w"]
    case.check(model)


@pytest.mark.parametrize("shards", [1, 2])
def test_v1_checkpoints(shards, tmp_path):
    case, tf = legacy.Case("tf18_lstm_1l"), pytest.importorskip("tensorflow")
    items, names = (
        list(tensors_of(case).items()),
        ["net", "net-00000-of-00002", "net-00001-of-00002"],
    )
    for index, name in enumerate(names[:1] if shards == 1 else names[1:]):
        keys, values = zip(*items[index::shards])
        tf.raw_ops.Save(filename=name, tensor_names=keys, data=values)
    for path in (tmp_path, "net", name):
        kf.load_weights(model := case.model(), path)
        case.check(model)
    (tmp_path / "checkpoint").write_text(
        f'model_checkpoint_path: "net{"-?????-of-00002" * (shards - 1)}"'
    )
    assert kf.load_weights(model, tmp_path).format == "tf1-name"


@pytest.mark.skipif(not (PUBLIC / "old-models").exists(), reason="needs the public models")
def test_keras_1_from_both_back_ends():
    def make():
        parts = [layers.BatchNormalization(axis=1, name="bn_0_freq")]
        for i, filters in enumerate((64, 128, 128, 128), 1):
            parts += [
                layers.Conv2D(filters, 3, padding="same", name=f"conv{i}"),
                layers.BatchNormalization(name=f"bn{i}"),
            ]
        parts += [layers.MaxPooling2D((96, 1)), layers.Reshape((-1, 128))]
        parts += [
            layers.GRU(
                32,
                "tanh",
                "hard_sigmoid",
                reset_after=False,
                return_sequences=i == 1,
                name=f"gru{i}",
            )
            for i in (1, 2)
        ]
        return stack((1440, 4, 1), *parts, layers.Dense(50, name="output"))

    models = {backend: make() for backend in ("TensorFlow", "Theano")}
    for backend, model in models.items():
        path = PUBLIC / f"old-models/music/music_tagger_crnn_weights_{backend.lower()}.h5"
        report = kf.load_weights(model, path)
        assert (report.format, report.left_over) == ("keras1-h5", [])
        assert [f"taken for {backend}" in note for note in report.notes] == [True]
    assert_same(*(model.get_weights() for model in models.values()))
    with h5py.File(path) as file:
        kernel = np.asarray(file["conv2/conv2_W"])[:, :, ::-1, ::-1].transpose(2, 3, 1, 0)
        assert_same([model.get_layer("conv2").kernel], [kernel])


@pytest.mark.parametrize(
    "how", ["m.weights.h5", "m.keras", "m.h5", "checkpoint", "m.safetensors", "m.pt"]
)
def test_damage_is_an_error_that_names_the_file(how, tmp_path):
    def make():
        return scramble(stack((2, 3), layers.GRU(3), layers.BatchNormalization(epsilon=1e-5)))

    if how == "m.pt":
        torch = pytest.importorskip("torch")
        torch.save({k: torch.from_numpy(v) for k, v in kf.to_state_dict(make()).items()}, how)
    path, model, rng, errors = (
        how if how == "m.pt" else save(make(), how),
        make(),
        random.Random(0),
        0,
    )
    for file in [file for file in tmp_path.iterdir() if file.name != "checkpoint"]:
        whole = file.read_bytes()
        for trial in range(40):
            data, at, before = bytearray(whole), rng.randrange(len(whole)), canonical(model)
            data[at : None if trial % 4 == 0 else at + 4] = rng.randbytes(4)
            file.write_bytes(data)
            try:
                kf.load_weights(model, path)
            except kf.CheckpointError as error:
                errors += 1
                assert str(path) in str(error)
                assert_same(canonical(model), before)
        file.write_bytes(whole)
    assert errors >= 10


def test_a_zip_of_an_unknown_version_is_damage():
    model = stack((3,), layers.Dense(2))
    data = bytearray(pathlib.Path(path := save(model, "m.keras")).read_bytes())
    data[data.rindex(b"PK\x01\x02") + 6] = 113  # The version that is needed to extract.
    pathlib.Path(path).write_bytes(data)
    refused(model, path, "m.keras.*zip file version")
