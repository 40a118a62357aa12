"""With default arguments, a model computes what the saved one did, or the load is refused."""

import zipfile

import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from tests.frameworks import BACKEND
from tests.helpers import array, assert_close, assert_same, scramble, stack
from tests.loading import refused, scramble_old
from tests.weights.test_matching import save

X = array((2, 6, 6))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# The kind of doubt, and the layers with or without the difference, in any Keras.
DIFFERENCES = {
    "activation": ("activation", lambda k, on: [k.Dense(3, "relu" if on else "tanh"), k.Dense(2)]),
    "activation layer": ("activation", lambda k, on: [k.Dense(3), *[k.ReLU()] * on, k.Dense(2)]),
    "slope": ("activation", lambda k, on: [k.Dense(3), k.LeakyReLU(0.1 if on else 0.2)]),
    "gates": ("activation", lambda k, on: [k.GRU(3, "tanh", "tanh" if on else "sigmoid")]),
    "epsilon": ("epsilon", lambda k, on: [k.BatchNormalization(epsilon=0.1 if on else 1e-3)]),
    "axis": ("setting", lambda k, on: [k.LayerNormalization(1 if on else -1)]),
    "strides": ("setting", lambda k, on: [k.Conv1D(3, 1, 1 + on)]),
    "dilation": ("setting", lambda k, on: [k.Conv1D(3, 2, dilation_rate=1 + on)]),
    "padding": ("padding", lambda k, on: [k.Conv1D(3, 3, padding="causal" if on else "same")]),
    "direction": ("setting", lambda k, on: [k.LSTM(3, go_backwards=on)]),
    "merging": ("setting", lambda k, on: [k.Bidirectional(k.GRU(3), "sum" if on else "mul")]),
    "pooling": ("setting", lambda k, on: [k.Dense(3), k.MaxPooling1D(2 + on)]),
}


@pytest.mark.parametrize("name", DIFFERENCES)
@pytest.mark.parametrize("how", ["m.keras", "m.h5", "old.h5", "old.keras"])
def test_a_recorded_setting_that_differs(name, how):
    kind, parts = DIFFERENCES[name]
    k = pytest.importorskip("tf_keras") if how.startswith("old") else keras
    old = k.Sequential([k.Input((6, 6)), k.Sequential([k.Input((6, 6)), *parts(k.layers, True)])])
    (scramble if k is keras else scramble_old)(old).save(how)
    kf.load_weights(same := stack((6, 6), *parts(layers, True)), how)
    assert_close(same(X), old(X) if k is keras else old(X).numpy())
    refused(other := stack((6, 6), *parts(layers, False)), how, rf"accept=\('{kind}',\)$")
    assert kf.load_weights(other, how, accept=kind).warnings


@pytest.mark.portable
def test_a_saved_model_records_its_settings_too():
    k = pytest.importorskip("tf_keras")
    old = k.Sequential(
        [
            k.Input((6, 6)),
            k.layers.Dense(3),
            k.layers.ReLU(),
            k.layers.BatchNormalization(epsilon=0.1),
        ]
    )
    old.save("saved")
    refused(
        stack((6, 6), layers.Dense(3), layers.BatchNormalization()),
        "saved",
        "(?s)relu.*epsilon is 0.1",
    )


SPELLINGS = [
    lambda: [layers.BatchNormalization(), layers.ReLU()],
    lambda: [layers.BatchNormalization(), layers.Dropout(0.1), layers.Activation("relu")],
    lambda: [kf.FusedBatchNormalization(activation="relu")],
    lambda: [kf.PackedBatchNormalization(activation="relu")],
]


@pytest.mark.parametrize("saved", range(len(SPELLINGS)))
@pytest.mark.parametrize("how", ["m.keras", "m.h5"])
def test_an_activation_is_the_same_inside_a_layer_or_after_it(saved, how):
    def make(parts):
        return stack((6, 6), *parts, layers.Dense(2))

    save(old := scramble(make(SPELLINGS[saved]())), how)
    for parts in SPELLINGS:
        kf.load_weights(new := make(parts()), how)
        assert_close(new(X), old(X))
    refused(make([layers.BatchNormalization()]), how, "is relu, and the model's is linear")


@pytest.mark.parametrize(
    "head", [lambda: [layers.Dense(3, "sigmoid")], lambda: [layers.Dense(3), layers.Softmax()]]
)
def test_only_a_head_may_drop_its_softmax_or_sigmoid(head):
    assert not kf.load_weights(
        stack((4,), layers.Dense(3)), save(stack((4,), *head()), "m.keras")
    ).warnings
    path = save(stack((4,), *head(), layers.Dense(2)), "m.keras")
    refused(stack((4,), layers.Dense(3), layers.Dense(2)), path, "activation")


def test_a_backward_stack_never_loads_into_one_that_reverses_at_every_level():
    cells = layers.RNN([layers.LSTMCell(3), layers.LSTMCell(3)], go_backwards=True)
    packed = kf.PackedLSTM(3, 2, go_backwards=True, reverse_every_layer=True)
    old, new = stack((6, 6), cells), stack((6, 6), packed)
    for how in ("m.keras", "m.weights.h5"):
        refused(new, save(old, how), "go_backwards")


@pytest.mark.parametrize("how", ["old.h5", "old.keras", "weights.h5", "weights"])
def test_the_old_hard_sigmoid_is_made_up_for(how):
    k = pytest.importorskip("tf_keras")

    def parts(k):
        return [k.LSTM(3, "tanh", "hard_sigmoid"), k.Dense(2, "hard_sigmoid")]

    old = scramble_old(k.Sequential([k.Input((6, 6)), *parts(k.layers)]))
    (old.save if how.startswith("old") else old.save_weights)(how)
    kf.load_weights(new := stack((6, 6), *parts(layers)), how)
    assert_close(new(X), old(X).numpy())


def test_hard_sigmoid_is_refused_where_the_file_shows_no_version():
    k = pytest.importorskip("tf_keras")
    k.Sequential([k.Input((3,)), k.layers.Dense(2, "hard_sigmoid")]).save("old.keras")
    weights = zipfile.ZipFile("old.keras").extract("model.weights.h5")
    refused(stack((3,), layers.Dense(2, "hard_sigmoid")), weights, "Keras 2 or Keras 3")


@pytest.mark.parametrize("how", ["m.weights.h5", "m.h5", "checkpoint", "tf1", "state dict"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_layer_that_the_model_lacks_is_left_over(how, nested):
    def make(*after):
        dense = layers.Dense(3, name="fc")
        return stack((3,), stack((3,), dense) if nested else dense, *after)

    path = save(old := scramble(make(layers.LayerNormalization(epsilon=1e-5))), how)
    refused(new := make(), path, r"accept=\('left_over',\)$")
    for options in ({"strict": False}, {"accept": "left_over"}):
        assert len(kf.load_weights(scramble(new, 1), path, **options).left_over) >= 2
        assert_same(new.get_weights(), old.get_weights()[:2])


@pytest.mark.parametrize("own", ["fc", "fc.base_layer"])
def test_an_adapter_that_was_never_merged_is_refused_even_by_a_partial_load(own):
    shapes = {
        f"{own}.weight": (3, 4),
        "fc.lora_A.default.weight": (2, 4),
        "fc.lora_B.default.weight": (3, 2),
    }
    state = {key: array(shape) for key, shape in shapes.items()}
    refused(
        stack((4,), layers.Dense(3, use_bias=False, name="fc")), state, "merge it", strict=False
    )


@pytest.mark.parametrize("how", ["m.weights.h5", "checkpoint"])
def test_metrics_and_states_are_no_weights(how):
    class Net(keras.Model):
        def __init__(self, trains):
            super().__init__()
            self.rnn = layers.LSTM(2, stateful=trains, dropout=0.1)
            if trains:
                self.loss_tracker, self.auc_metric = keras.metrics.Mean(), keras.metrics.AUC()

        def call(self, x):
            return self.rnn(x)

    old, new = Net(True), Net(False)
    old(X), new(X)
    kf.load_weights(new, save(old, how))
    assert_same(new.get_weights(), old.get_weights())


@pytest.mark.skipif(BACKEND != "tensorflow", reason="text layers need TensorFlow")
def test_a_text_layer_gets_its_idf_weights_and_must_have_the_same_vocabulary():
    def make(words, idf):
        text = layers.TextVectorization(output_mode="tf_idf")
        text.set_vocabulary(list(words), idf_weights=np.float32(idf))
        return stack((1,), text, layers.Dense(2), dtype="string")

    old, x = make("ab", [1, 5]), keras.ops.convert_to_tensor([["a b b"]], "string")
    for how in ("m.weights.h5", "m.keras"):
        kf.load_weights(new := make("ab", [2, 2]), save(old, how))
        assert_close(new(x), old(x))
    refused(make("ba", [2, 2]), "m.keras", "another vocabulary")
