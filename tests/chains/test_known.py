"""A rule takes only the layers that it knows. Any other gives the stock result, with a reason."""

import functools

import keras
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm.chains import rules
from tests.frameworks import only_on
from tests.helpers import array, assert_close, python, scramble, stack
from tests.models import functional

pytestmark = pytest.mark.usefixtures("native")
IMAGES, TOKENS = array((2, 6, 6, 8)), array((2, 6, 8))


class Attends(keras.Layer):
    def __init__(self, attention, **options):
        super().__init__()
        self.attention, self.options = attention, options

    def call(self, x):
        return self.attention(x, x, **self.options)


# One layer of each class that has a kernel of its own, and its input.
LAYERS = {
    "batch": (layers.BatchNormalization, IMAGES),
    "group": (functools.partial(layers.GroupNormalization, 2), IMAGES),
    "layer": (layers.LayerNormalization, IMAGES),
    "rms": (layers.RMSNormalization, IMAGES),
    "conv": (functools.partial(layers.Conv2D, 4, 3), IMAGES),
    "transposed": (functools.partial(layers.Conv1DTranspose, 4, 3), TOKENS),
    "depthwise": (functools.partial(layers.DepthwiseConv2D, 3), IMAGES),
    "separable": (functools.partial(layers.SeparableConv1D, 4, 3), TOKENS),
    "dense": (functools.partial(layers.Dense, 4), TOKENS),
    "einsum": (functools.partial(layers.EinsumDense, "abc,cd->abd", (None, 4)), TOKENS),
    "max": (layers.MaxPooling2D, IMAGES),
    "average": (functools.partial(layers.AveragePooling1D, 2), TOKENS),
    "lstm": (functools.partial(layers.LSTM, 3), TOKENS),
    "gru": (functools.partial(layers.GRU, 3), TOKENS),
    "rnn": (lambda: layers.RNN(layers.SimpleRNNCell(3)), TOKENS),
    "attention": (functools.partial(layers.MultiHeadAttention, 2, 4), TOKENS),
    "grouped": (functools.partial(layers.GroupQueryAttention, 4, 2, 1), TOKENS),
}


def built(name):
    make, x = LAYERS[name]
    layer = make()
    layer(*[keras.KerasTensor(x.shape)] * (2 if name in ("attention", "grouped") else 1))
    return layer


def why_stock(layer):
    return rules.of(layer).why_stock(layer)


@pytest.mark.parametrize("name", LAYERS)
def test_the_stock_layers_are_known(name):
    assert why_stock(built(name)) is None


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("method", ["__init__", "get_config"])
def test_an_option_that_a_later_keras_adds(name, method, monkeypatch):
    layer = built(name)
    config = layer.get_config()
    later = {
        "__init__": lambda self, use_magic=False, **kwargs: None,
        "get_config": lambda self: {**config, "use_magic": True},
    }
    monkeypatch.setattr(type(layer), method, later[method])
    assert "`use_magic`" in why_stock(layer)


@pytest.mark.parametrize("where", ["layer", "subclass", "keras"])
@pytest.mark.parametrize("name", LAYERS)
def test_each_method_that_a_rule_stands_in_for(name, where):
    stock = type(built(name))
    for method in rules.of(built(name)).known.methods:
        original = getattr(stock, method, None)
        if not callable(original):
            continue
        layer, other = built(name), functools.wraps(original)(lambda *args, **kwargs: None)
        with pytest.MonkeyPatch.context() as patch:
            if where == "subclass":
                object.__setattr__(layer, "__class__", type("Mine", (stock,), {method: other}))
            else:
                patch.setattr(layer if where == "layer" else stock, method, other)
            assert method in why_stock(layer)


def assert_left_alone(layer, x, words, change=lambda layer: None, training=False):
    """The change is made after `accelerate` and a first call, as in a notebook."""
    model = kf.accelerate(scramble(stack(x.shape[1:], layer)), "native")
    model(x)
    change(layer)
    actual, rows = model(x, training=training), kf.explain(model).rows
    assert_close(actual, kf.accelerate(model, enabled=False)(x, training=training), 1e-4)
    assert any(row.engine == "stock" and words in row.note for row in rows), rows


def setting(name, value):
    return lambda layer: setattr(layer, name, value)


@pytest.mark.parametrize("kind", [layers.MaxPooling2D, layers.AveragePooling2D])
def test_padding_in_capitals(kind):
    assert_left_alone(kind(3, 2, "same"), IMAGES, "`padding='SAME'`", setting("padding", "SAME"))


def test_a_convolution_op_that_is_set_on_one_layer():
    change = setting("convolution_op", lambda x, kernel: ops.conv(x, kernel / ops.std(kernel)))
    assert_left_alone(layers.Conv2D(4, 3), IMAGES, "`convolution_op` has been replaced", change)


@pytest.mark.parametrize(("name", "option"), [("conv", "use_bias"), ("batch", "center")])
def test_a_weight_that_is_switched_off(name, option):
    assert_left_alone(LAYERS[name][0](), IMAGES, f"`{option}` has changed", setting(option, False))


def test_a_momentum_that_is_a_tensor():
    change = setting("momentum", ops.array(0.5))
    assert_left_alone(layers.BatchNormalization(), IMAGES, "its `momentum`", change, training=True)


def test_an_attention_subclass_with_a_causal_mask_of_its_own():
    class Prefix(layers.MultiHeadAttention):
        def _compute_causal_mask(self, query, value=None):
            return ops.logical_or(super()._compute_causal_mask(query, value), ops.arange(6) < 4)

    layer = Attends(Prefix(2, 8, dropout=0.1), use_causal_mask=True)
    assert_left_alone(layer, TOKENS, "`_compute_causal_mask` is defined by a subclass")


def test_an_attention_layer_whose_dropout_has_a_noise_shape():
    def change(layer):
        layer.attention._dropout_layer.noise_shape = (1, 1, 6, 6)

    layer = Attends(layers.MultiHeadAttention(2, 8, dropout=0.1))
    assert_left_alone(layer, TOKENS, "noise_shape", change)


@pytest.mark.parametrize("engine", ["auto", "native"])
@pytest.mark.parametrize("name", ["conv", "separable", "dense", "einsum"])
def test_an_activation_that_is_taken_off(name, engine):
    make, x = LAYERS[name]
    model = stack(x.shape[1:], layer := make(activation="softmax"))
    layer.activation = None
    expected = model(x)
    assert_close(kf.accelerate(model, engine)(x), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda relu: layers.Conv2D(4, 3, activation=relu),
        lambda relu: layers.Dense(4, activation=relu),
        lambda relu: kf.FusedBatchNormalization(activation=relu),
        layers.Activation,
    ],
    ids=["conv", "dense", "fused", "activation"],
)
def test_the_penalty_of_a_layer_that_is_given_as_an_activation(make):
    relu = layers.ReLU(activity_regularizer="l1")
    model = kf.accelerate(functional(make(relu), IMAGES.shape[1:]), "native")
    y = model(IMAGES)
    (penalty,) = model.losses
    assert round(float(0.01 * ops.sum(y) / penalty), 3) in (1, 2)  # Some releases take a mean.


def test_an_activation_layer_keeps_its_own_dtype():
    dense = layers.Dense(4, activation=layers.ReLU(dtype="float32"), dtype="mixed_bfloat16")
    assert "float32" in str(kf.accelerate(stack((6, 8), dense), "native")(TOKENS).dtype)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv2DTranspose(8, 3, 2, "same"),
        lambda: layers.AveragePooling2D(3, 2, "same"),
    ],
    ids=["transposed", "average"],
)
def test_same_padding_follows_the_installed_keras(make):
    model = stack(IMAGES.shape[1:], make())
    expected = model(IMAGES)
    assert_close(kf.accelerate(model, "native")(IMAGES), expected)


@pytest.mark.slow
@only_on("jax")
def test_on_a_back_end_without_kernels_the_model_runs_as_stock():
    code = """
        import keras, numpy as np
        import keras_fusednorm as kf

        model = kf.accelerate(keras.Sequential([keras.Input((5, 8)), keras.layers.Dense(4)]))
        print(model.predict_on_batch(np.ones((2, 5, 8))).shape, kf.explain(model).rows[0].note)
    """
    printed = python(code, KERAS_BACKEND="numpy").stdout
    assert printed == "(2, 5, 4) This package has no kernels for Keras's numpy back end\n"
