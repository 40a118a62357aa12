"""`load_model`, with tf_keras as the oracle."""

import inspect
import json

import h5py
import keras
import numpy as np
import pytest

import keras_fusednorm as kf
from keras_fusednorm.walking import walk
from tests.helpers import PUBLIC, array, assert_close, python
from tests.loading import scramble_old

k, tf = pytest.importorskip("tf_keras"), pytest.importorskip("tensorflow")
L = k.layers
FLAT, STEPS, IMAGE, VOLUME = (4,), (5, 4), (6, 6, 4), (4, 4, 4, 2)
BY_RANK = {"1D": STEPS, "2D": IMAGE, "3D": VOLUME}
OLD = {"recurrent_activation": "hard_sigmoid"}

# The input and the arguments of each layer that needs more than its name says.
ARGUMENTS = {
    "Activation": (FLAT, "hard_sigmoid"),
    "AlphaDropout": (FLAT, 0.1),
    "Dropout": (FLAT, 0.1),
    "GaussianDropout": (FLAT, 0.1),
    "GaussianNoise": (FLAT, 0.1),
    "Dense": (STEPS, 3, "hard_sigmoid"),
    "EinsumDense": (FLAT, "ab,bc->ac", 3, "gelu", "c"),
    "GroupNormalization": (IMAGE, 2),
    "Bidirectional": (STEPS, L.GRU(3, return_sequences=True, **OLD), "sum"),
    "GRU": (STEPS, 3),
    "LSTM": (STEPS, 3, "tanh", "hard_sigmoid"),
    "SimpleRNN": (STEPS, 3, "hard_sigmoid"),
    "RNN": (
        STEPS,
        [L.LSTMCell(3, **OLD), L.GRUCell(2, reset_after=False, **OLD), L.SimpleRNNCell(2)],
    ),
    "TimeDistributed": (STEPS, L.BatchNormalization()),
    "SpectralNormalization": (FLAT, L.Dense(3)),
    "Permute": (STEPS, (2, 1)),
    "RepeatVector": (FLAT, 2),
    "Reshape": (STEPS, (-1, 2)),
    "Flatten": (IMAGE,),
    "Rescaling": (FLAT, 2.0, 1.0),
    "Resizing": (IMAGE, 4, 9),
    "CenterCrop": (IMAGE, 4, 4),
    "RandomBrightness": (IMAGE, 0.1),
    "RandomContrast": (IMAGE, 0.1),
    "RandomCrop": (IMAGE, 6, 6),
    "RandomFlip": (IMAGE,),
    "RandomRotation": (IMAGE, 0.1),
    "RandomTranslation": (IMAGE, 0.1, 0.1),
    "RandomZoom": (IMAGE, 0.1),
    "Discretization": (FLAT, [-0.5, 0.5]),
    "ReLU": (FLAT, 0.5, 0.1),
    "Embedding": ("ids", 9, 3),
    "CategoryEncoding": ("ids", 9),
    "Hashing": ("ids", 5),
    "Dot": ("two", 2),
    "MultiHeadAttention": ("attention", 2, 3),
    **{
        name: ("two",)
        for name in ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate")
    },
    "Attention": ("two", True),
    "AdditiveAttention": ("two",),
}
REFUSED = {
    "LocallyConnected1D": (STEPS, 2, 2),
    "LocallyConnected2D": (IMAGE, 2, 2),
    "RandomHeight": (IMAGE, 0.1),
    "RandomWidth": (IMAGE, 0.1),
    "Lambda": (FLAT, lambda x: x),
}
# Base classes and cells, which other cases hold, and layers that tf_keras writes to no .h5 file.
NOT_ALONE = {
    "Layer",
    "InputLayer",
    "Wrapper",
    "AbstractRNNCell",
    "GRUCell",
    "LSTMCell",
    "SimpleRNNCell",
    "StackedRNNCells",
    "DenseFeatures",
    "HashedCrossing",
    "IntegerLookup",
    "StringLookup",
    "TextVectorization",
}
NAMES = sorted(
    {c.__name__ for c in vars(L).values() if inspect.isclass(c) and issubclass(c, L.Layer)}
    - NOT_ALONE
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def of_one_layer(name):
    shape = BY_RANK.get(name.removesuffix("Transpose")[-2:], STEPS)
    shape = (3, *shape) if "ConvLSTM" in name else shape
    default = (
        [2]
        if name.startswith("Depthwise")
        else [2, 2]
        if "Conv" in name
        else [0.1] * ("Dropout" in name)
    )
    shape, *arguments = (ARGUMENTS | REFUSED).get(name, (shape, *default))
    layer = getattr(L, name)(*arguments)
    if shape in ("two", "attention"):
        x = [k.Input(STEPS), k.Input(STEPS)]
        return k.Model(x, layer(x) if shape == "two" else layer(*x))
    x = k.Input((5,), dtype="int32") if shape == "ids" else k.Input(shape)
    return k.Model(x, layer(x))


def data_for(old):
    def values(index, x):
        shape = [size or 2 for size in x.shape]
        return (
            np.tile(np.array([3, 1, 4, 0, 0], "int32"), (2, 1))
            if x.dtype.is_integer
            else array(shape, index)
        )

    return tf.nest.pack_sequence_as(old.input, [values(*item) for item in enumerate(old.inputs)])


def check(old, path="old.h5", **options):
    scramble_old(old).save(path)
    new = kf.load_model(path, **options)
    x = data_for(old)
    expected = [y.numpy() for y in tf.nest.flatten(old(x, training=False))]
    assert_close(keras.tree.flatten(new(x, training=False)), expected)
    if not options:
        assert all(type(layer).__module__.startswith("keras.") for _, layer in walk(new))
        new.save("new.keras")
        assert_close(
            keras.tree.flatten(keras.saving.load_model("new.keras")(x, training=False)), expected
        )
    return new


@pytest.mark.parametrize("name", NAMES)
def test_every_layer(name, monkeypatch):
    # tf_keras's own SpectralNormalization takes this from Keras 3.
    if name == "SpectralNormalization":
        monkeypatch.setattr(tf.compat.v2.keras.layers, "InputSpec", L.InputSpec)
    if name not in REFUSED:
        check(of_one_layer(name))
        return
    of_one_layer(name).save("old.h5")
    with pytest.raises(kf.CheckpointError, match=f"old.h5.*{name} layer.*custom_objects"):
        kf.load_model("old.h5")


def shared_and_nested(x):
    inner = k.Input(STEPS)
    frozen, last = L.Dense(4, trainable=False, name="conv1/a"), L.TimeDistributed(L.Dense(4))
    rest = k.Sequential(
        [L.BatchNormalization(), L.Bidirectional(L.LSTM(2, return_sequences=True)), last]
    )
    base, dense = (
        k.Model(inner, [rest(frozen(inner)), L.MultiHeadAttention(2, 2)(inner, inner)]),
        L.Dense(4, name="a/b"),
    )
    return {"first": base(dense(x))[1], "second": dense(base(dense(x))[0])}


def encoder_and_decoder(x):
    _, *states = L.Bidirectional(L.LSTM(3, return_state=True))(x)
    return L.Bidirectional(L.LSTM(3), backward_layer=L.LSTM(3, "relu", go_backwards=True))(
        x, initial_state=states
    )


def arithmetic(x):
    first, second = tf.split((1 - x) * 2 + x[:, :1] / 3, [1, -1], -1)
    y = tf.reshape(tf.concat([tf.nn.relu6(second), -first], -1), (tf.shape(x)[0], 2, -1))
    y = tf.matmul(y, y, transpose_b=True) * [1.0, 2.0]
    return [
        tf.reduce_mean(tf.cast(y > 0, "float32"), axis=1),
        y[..., ::2, None],
        tf.pad(y, [[0, 0], [1, 0], [0, 2]]),
    ]


GRAPHS = {
    "shared and nested": shared_and_nested,
    "encoder and decoder": encoder_and_decoder,
    "arithmetic": arithmetic,
    "mean of integers": lambda x: tf.cast(tf.reduce_mean(tf.cast(9 * x, "int32"), 1), "float32"),
    "time major": lambda x: L.Dense(2)(L.GRU(3, time_major=True, return_sequences=True)(x)),
    "groups": lambda x: L.Conv1D(4, 2, groups=2, padding="causal", kernel_regularizer="l2")(x),
    "layer as activation": lambda x: L.Dense(3, L.LeakyReLU(0.1), kernel_constraint="max_norm")(x),
    "norm over two axes": lambda x: L.LayerNormalization(axis=[1, 2])(x),
    "norm kept in inference": lambda x: L.BatchNormalization(axis=1)(x, training=False),
    "causal attention": lambda x: L.MultiHeadAttention(2, 2)(
        x, x, use_causal_mask=True, return_attention_scores=True
    ),
    "namesakes": lambda x: [
        tf.image.transpose(tf.expand_dims(x, -1)),
        tf.linalg.matrix_transpose(x),
        tf.nn.softmax(x, axis=None)[:, 1:],
    ],
    "values that Keras 3 forbids": lambda x: L.LeakyReLU(-0.5)(L.GaussianNoise(3.0)(x)),
    "synchronized": lambda x: L.experimental.SyncBatchNormalization()(x),
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("path", ["old.h5", "old.keras"])
def test_graphs(name, path):
    if (name, path) == ("arithmetic", "old.keras"):
        pytest.skip("Keras 2 writes no ellipsis into such a file")
    check(k.Model(x := k.Input(STEPS), GRAPHS[name](x)), path)


@pytest.mark.parametrize("function", [tf.image.flip_left_right, tf.compat.v1.where, tf.linalg.inv])
def test_a_function_that_is_not_mapped_is_refused(function):
    x = k.Input((4, 4, 4))
    arguments = (x > 0, x, -x) if function is tf.compat.v1.where else (x,)
    k.Model(x, function(*arguments)).save("old.h5")
    with pytest.raises(kf.CheckpointError, match="not translated"):
        kf.load_model("old.h5")


@pytest.mark.parametrize("first", ["LSTM", "Bidirectional", "Sequential", "Functional"])
def test_a_mask_reaches_every_layer(first):
    lower = L.LSTM(3, return_sequences=True)
    lower = {
        "LSTM": lambda: lower,
        "Bidirectional": lambda: L.Bidirectional(lower),
        "Sequential": lambda: k.Sequential([lower]),
        "Functional": lambda: k.Model(x := k.Input((5, 3)), lower(x)),
    }[first]()
    parts = [
        L.Embedding(9, 3, mask_zero=True),
        lower,
        L.TimeDistributed(L.Dense(3)),
        L.Dropout(0.1),
        L.GRU(2),
    ]
    check(k.Sequential([k.Input((5,), dtype="int32"), *parts]))


def test_custom_objects():
    def define(layer):
        class Scale(layer):
            def build(self, shape):
                self.gain = self.add_weight(name="gain", shape=(shape[-1],))

            def call(self, x):
                return x * self.gain

        return Scale

    def cubed(x):
        return x * x * x

    old = k.Sequential(
        [
            k.Input(FLAT),
            define(L.Layer)(),
            L.Lambda(lambda x: x + 1, name="more"),
            L.Dense(2, cubed),
        ]
    )
    given = {"Scale": define(keras.Layer), "more": lambda x: x + 1, "cubed": cubed}
    check(old, custom_objects=given)
    for name in given:
        with pytest.raises(kf.CheckpointError, match=f"custom_objects={{'{name}'"):
            kf.load_model("old.h5", {key: value for key, value in given.items() if key != name})


def write_keras1(config, weights):
    with h5py.File("old.h5", "w") as file:
        file.attrs.update(keras_version="1.2.2", model_config=json.dumps(config))
        root = file.create_group("model_weights")
        root.attrs["layer_names"] = list(weights)
        for name, values in weights.items():
            group = root.create_group(name)
            group.attrs["weight_names"] = [f"{name}_{role}" for role in values]
            group.update({f"{name}_{role}": value for role, value in values.items()})


def test_a_keras_1_model_from_theano():
    """The file is put together here, in Keras 1.2's layout, from the oracle's weights."""
    old = scramble_old(
        k.Sequential(
            [
                k.Input((5, 5, 2)),
                L.Conv2D(3, (3, 2), activation="relu"),
                L.BatchNormalization(),
                L.MaxPooling2D(1),
                L.Reshape((12, 3)),
                L.LSTM(2, return_sequences=True, **OLD),
                L.GRU(2, reset_after=False, **OLD),
                L.Dense(1),
            ]
        )
    )
    conv, norm, _, _, lstm, gru, dense = (layer.get_weights() for layer in old.layers)
    gated = {
        "output_dim": 2,
        "inner_activation": "hard_sigmoid",
        "inner_init": "orthogonal",
        "dropout_W": 0.0,
        "consume_less": "cpu",
        "input_dim": 3,
        "U_regularizer": {"name": "L1L2Regularizer", "l1": 0, "l2": 0.1},
    }
    config = {
        "Convolution2D": {
            "nb_filter": 3,
            "nb_row": 3,
            "nb_col": 2,
            "subsample": [1, 1],
            "border_mode": "valid",
            "dim_ordering": "tf",
            "activation": "relu",
            "bias": True,
            "init": "uniform",
            "batch_input_shape": [None, 5, 5, 2],
            "input_dtype": "float32",
        },
        "BatchNormalization": {"mode": 0, "axis": -1, "epsilon": 1e-3},
        "Dropout": {"p": 0.5},
        "Reshape": {"target_shape": [12, 3]},
        "LSTM": {**gated, "return_sequences": True, "forget_bias_init": "one"},
        "GRU": gated,
        "Dense": {
            "output_dim": 1,
            "input_dim": 2,
            "W_constraint": {"name": "MaxNorm", "m": 3, "axis": 0},
        },
    }

    def by_gate(values, gates):
        return {
            f"{p}_{g}": block
            for p, v in zip("WUb", values)
            for g, block in zip(gates, np.split(v, len(gates), -1))
        }

    write_keras1(
        {
            "class_name": "Sequential",
            "config": [{"class_name": c, "config": {"name": c, **v}} for c, v in config.items()],
        },
        {
            "Convolution2D": {"W": conv[0][::-1, ::-1], "b": conv[1]},
            "BatchNormalization": dict(zip(("gamma", "beta", "running_mean", "running_std"), norm)),
            "LSTM": by_gate(lstm, "ifco"),
            "GRU": by_gate(gru, "zrh"),
            "Dense": dict(zip("Wb", dense)),
        },
    )
    assert_close(kf.load_model("old.h5")(x := data_for(old)), old(x).numpy())


REAL = ["waste/keras_model.h5", "traffic/lstm.h5", "poreplex/demux-tetra-r4.hdf5"]


@pytest.mark.slow
@pytest.mark.skipif(not (PUBLIC / "old-models").exists(), reason="needs the public models")
def test_real_models_convert_and_open_without_this_package(cli):
    for index, name in enumerate(REAL):
        old = k.models.load_model(PUBLIC / "old-models" / name, compile=False)
        np.savez(f"{index}.npz", x=(x := data_for(old)), y=old(x))
        assert "guess" not in cli("convert", PUBLIC / "old-models" / name, f"{index}.keras")
    python("""
        import sys
        sys.modules["keras_fusednorm"] = None
        import keras, numpy as np
        for index in range(3):
            model, data = keras.saving.load_model(f"{index}.keras"), np.load(f"{index}.npz")
            np.testing.assert_allclose(model.predict(data["x"]), data["y"], atol=2e-5)
    """)
