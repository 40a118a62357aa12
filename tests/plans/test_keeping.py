"""A plan is kept from call to call, until something that it was decided from changes."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from keras_fusednorm.chains.rule import Rule
from keras_fusednorm.plans import keeping
from tests import frameworks
from tests.helpers import array, assert_close, scramble, stack

pytestmark = pytest.mark.usefixtures("native")
X = array((2, 6, 6, 8))


class InCode(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts
        self(X)

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def network(form):
    parts = [
        layers.Conv2D(8, 3, padding="same", name="conv"),
        layers.BatchNormalization(name="norm"),
        layers.ReLU(name="relu"),
        layers.Dense(8, name="dense"),
        layers.Dropout(0.25, seed=1, name="dropout"),
    ]
    return scramble(stack((None, None, 8), *parts) if form == "graph" else InCode(parts))


@pytest.fixture
def decisions(monkeypatch):
    """A list that grows whenever a rule is asked."""
    made, attempt = [], Rule.attempt
    monkeypatch.setattr(Rule, "attempt", lambda *given: made.append(1) or attempt(*given))
    return made


def setting(name, attribute, value):
    return lambda model: setattr(model.get_layer(name), attribute, value)


def with_lora(model):
    (dense := model.get_layer("dense")).enable_lora(2)
    dense.lora_kernel_a.assign(array((8, 2)))
    dense.lora_kernel_b.assign(array((2, 8)))


def with_a_hook(model):
    model.get_layer("norm").register_forward_hook(lambda layer, inputs, y: 2 * y)


CHANGES = {
    "trainable": setting("norm", "trainable", False),
    "epsilon": setting("norm", "epsilon", 0.5),
    "momentum": setting("norm", "momentum", 0.5),
    "rate": setting("dropout", "rate", 0.75),
    "activation": setting("conv", "activation", keras.activations.tanh),
    "max_value": setting("relu", "max_value", 0.5),
    "padding": setting("conv", "padding", "valid"),
    "strides": setting("conv", "strides", (2, 2)),
    "policy": setting("relu", "dtype_policy", "float16"),
    "method": setting("relu", "call", lambda x: -x),
    "lora": with_lora,
    "quantization": lambda model: model.get_layer("dense").quantize("int8"),
    "hook": pytest.param(with_a_hook, marks=frameworks.only_on("torch")),
}


@pytest.mark.parametrize("form", ["graph", "code"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_change_after_the_first_call(change, training, form):
    def results(model):
        before = [model(X, training=training) for _ in range(2)]
        change(model)
        return [*before, model(X, training=training), *model.non_trainable_weights]

    # A rounding to half precision, or to 8 bits, can turn on the last bit of a float.
    rounds = change in (CHANGES["policy"], CHANGES["quantization"])
    ours = results(kf.accelerate(network(form), "native"))
    assert_close(ours, results(network(form)), 1e-2 if rounds else 2e-5)


@pytest.mark.parametrize("form", ["graph", "code"])
def test_a_method_that_is_replaced_on_the_class(form, monkeypatch):
    model = kf.accelerate(network(form), "native")
    model(X)
    monkeypatch.setattr(layers.ReLU, "call", lambda self, x: -x)
    assert_close(model(X), network(form)(X))


@pytest.mark.parametrize("form", ["graph", "code"])
def test_a_shape_is_decided_once(form, decisions):
    model, stock = kf.accelerate(network(form), "native"), network(form)
    for x in (X, X, X[:1, :4], X[:1, :4]):  # Keras sets some attributes in a first call.
        assert_close(model(x), stock(x))
    count = len(decisions)
    model(X), model(X[:1, :4])
    assert len(decisions) == count > 0


@frameworks.only_on("torch")
@pytest.mark.parametrize("form", ["graph", "code"])
def test_only_so_many_plans_are_kept(form, decisions, monkeypatch):
    monkeypatch.setattr(keeping, "_PLANS_FOR_A_LAYER", 4)
    model = kf.accelerate(network(form), "native")
    for size in range(1, 12):
        model(np.ones((1, size, 3, 8), "float32"))
    decisions.clear()
    model(np.ones((1, 2, 3, 8), "float32"))
    assert decisions
