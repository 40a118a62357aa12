"""Attention layers, and dropout before an Add and a layer norm, give the stock layers' results."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from tests.frameworks import BACKEND, fastest
from tests.helpers import array, assert_close, assert_same, normal, scramble, stack, wide
from tests.models import assert_accelerates, functional

pytestmark = pytest.mark.usefixtures("native")
X = array((3, 6, 8))
MASK = np.random.default_rng(0).random((3, 6, 6)) < 0.6
MASK[:, :, 0] = True

ATTENTIONS = {
    "plain": lambda: layers.MultiHeadAttention(2, 5),
    "dropout": lambda: layers.MultiHeadAttention(2, 5, value_dim=19, dropout=0.3, seed=1),
    "grouped": lambda: layers.GroupQueryAttention(5, 4, 2),
    "grouped, dropout": lambda: layers.GroupQueryAttention(5, 4, 1, dropout=0.3, seed=1),
}
CALLS = {
    "self": lambda layer, x: layer(x, x),
    "causal, fewer keys": lambda layer, x: layer(x, x[:, :4], use_causal_mask=True),
    "causal, fewer queries": lambda layer, x: layer(x[:, :4], x, 2 * x, use_causal_mask=True),
    "mask": lambda layer, x: layer(x, x, attention_mask=ops.array(MASK), use_causal_mask=True),
    "mask of numbers": lambda layer, x: layer(x, x, attention_mask=ops.array(MASK[0], "int32")),
    "padding": lambda layer, x: layer(x, x, value_mask=ops.array(MASK[:, 0])),
}


class Calls(keras.Layer):
    def __init__(self, inner, how):
        super().__init__()
        self.inner, self.how = inner, how

    def build(self, shape):
        self.call(ops.zeros(X.shape))

    def call(self, x):
        return self.how(self.inner, x)


def network(inner, how):
    model = keras.Sequential([keras.Input(batch_shape=X.shape), Calls(inner, how)])
    return scramble(model)


def attention_row(model):
    return kf.explain(model, X).rows[0]


@pytest.mark.matrix
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("how", CALLS)
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention(ran, kind, how, training):
    model = network(ATTENTIONS[kind](), CALLS[how])
    assert_accelerates(model, normal(X.shape), training, fastest, "native")
    assert ran.count(("native", "attention")) == 1
    assert attention_row(model).engine == "native"


@pytest.mark.parametrize("kind", ["plain", "dropout"])
def test_a_sequence_that_is_all_padding(kind):
    def make():
        return functional(lambda x: ATTENTIONS[kind]()(*[layers.Masking()(x)] * 2), X.shape[1:])

    x = X * (np.arange(6) < np.array([[0], [4], [6]]))[..., None].astype("float32")
    assert_close(kf.accelerate(make(), "native")(x), make()(x))


class Subclass(layers.MultiHeadAttention):
    def _masked_softmax(self, scores, attention_mask=None):
        return ops.sigmoid(scores)


class KeepsScores(layers.MultiHeadAttention):
    def call(self, query, value, key=None):
        heads = self._query_dense(query), self._key_dense(value), self._value_dense(value)
        return self._compute_attention(*heads)[1]


@pytest.mark.parametrize(
    ("make", "how", "words"),
    [
        (ATTENTIONS["plain"], lambda f, x: f(x, x, return_attention_scores=True), "its scores"),
        (ATTENTIONS["grouped"], lambda f, x: f(x, x, return_attention_scores=True), "its scores"),
        (ATTENTIONS["plain"], lambda f, x: f(*[ops.reshape(x, (3, 2, 3, 8))] * 2), "axes"),
        (lambda: Subclass(2, 4, dropout=0.1, seed=1), CALLS["self"], "`_masked_softmax`"),
        (lambda: KeepsScores(2, 4, dropout=0.1, seed=1), CALLS["self"], "may read"),
    ],
)
def test_what_runs_as_stock(ran, make, how, words):
    model = network(make(), lambda layer, x: keras.tree.flatten(how(layer, x))[-1])
    assert_accelerates(model, normal(X.shape), engine="native")
    assert ("native", "attention") not in ran and words in attention_row(model).note


def encoder(x, parts, is_pre_norm):
    attend, dense, first, second, drop, also_drop = parts
    if is_pre_norm:
        x = layers.add([x, drop(attend(*[first(x)] * 2))])
        return layers.add([also_drop(dense(second(x))), x])
    x = first(x + drop(attend(x, x)))
    return second(also_drop(dense(x)) + x)


def encoder_parts(seed):
    return [
        layers.MultiHeadAttention(2, 4, dropout=0.2, seed=seed), layers.Dense(8, "gelu"),
        layers.LayerNormalization(), layers.RMSNormalization(),
        layers.Dropout(0.3, seed=seed), layers.Dropout(0.5, seed=seed),
    ]  # fmt: skip


@pytest.mark.matrix
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("form", ["graph", "pre-norm graph", "code"])
def test_a_seeded_run_drops_what_the_stock_run_drops(form, seed):
    def fitted(prepare):
        keras.utils.set_random_seed(0)
        parts = encoder_parts(seed)
        if form == "code":
            model = network(parts, lambda parts, x: encoder(x, parts, False))
        else:
            model = functional(lambda x: encoder(x, parts, "pre" in form), X.shape[1:])
        prepare(model).compile(keras.optimizers.SGD(0.1), "mse")
        keras.utils.set_random_seed(1)
        losses = [model.train_on_batch(X, -X) for _ in range(3)]
        states = [wide(state) for state in model.variables if "seed" in state.path]
        return model, [np.array(losses), model.predict_on_batch(X), *model.get_weights()], states

    model, results, states = fitted(lambda model: kf.accelerate(model, "native"))
    _, expected, expected_states = fitted(lambda model: model)
    assert_close(results, expected, 1e-4)
    assert_same(states, expected_states)
    if form != "code":
        assert any(row.fused.startswith("dropout + residual +") for row in kf.explain(model).rows)


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_dropout_with_other_readers(engine):
    def body(x):
        shared, alone, late = (layers.Dropout(0.4, seed=seed)(x) for seed in range(3))
        total = layers.Add()([x, late])
        normalized = [layers.LayerNormalization()(y) for y in (x + shared, total)]
        return sum(normalized) + shared * total + layers.Dense(8)(alone)

    assert_accelerates(functional(body, X.shape[1:]), normal(X.shape), True, fastest, engine)


@pytest.mark.skipif(BACKEND != "torch", reason="only there does a tensor have strides")
def test_dropout_follows_the_order_of_memory():
    def output(prepare):
        keras.utils.set_random_seed(0)
        model = functional(
            lambda x: layers.LayerNormalization()(x + layers.Dropout(0.5)(x)), (8, 6)
        )
        return prepare(model)(ops.swapaxes(ops.array(X), 1, 2), training=True)

    assert_close(output(kf.accelerate), output(lambda model: model))


def test_spatial_dropout_runs_as_stock():
    model = scramble(stack((6, 8), layers.SpatialDropout1D(0.5, seed=1), layers.RMSNormalization()))
    assert_accelerates(model, normal(X.shape))
