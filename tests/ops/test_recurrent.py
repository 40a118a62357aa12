"""Stock recurrent layers under `accelerate`, against themselves without it."""

import keras
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_fusednorm as kf
from tests.frameworks import BACKEND
from tests.helpers import assert_close, assert_same, joined, normal, scramble, with_gradients
from tests.models import assert_accelerates

KINDS = [layers.LSTM, layers.GRU, layers.SimpleRNN]


def built(layer, shape):
    layer.build(shape)
    for weight in scramble(layer).weights:  # Wide layers would saturate.
        weight.assign(weight * min(1, 4 / weight.shape[0] ** 0.5))
    return layer


def compare(layer, shape, masked, states, run=lambda f: f(), engine="native"):
    """The outputs, and the gradients of x, the initial states and the weights."""
    mask = (
        ops.convert_to_tensor(np.random.default_rng(0).random(shape[:2]) < 0.6) if masked else None
    )
    inputs = [
        normal(shape),
        *(normal((shape[0], units), seed=1 + i) for i, units in enumerate(states)),
    ]

    def call(x, *given):
        return joined(layer(x, initial_state=list(given) or None, mask=mask))

    expected = with_gradients(call, inputs, built(layer, shape).weights)
    kf.accelerate(layer, engine)
    assert_close(run(lambda: with_gradients(call, inputs, layer.weights)), expected, 5e-5)


@settings(max_examples=20)
@given(st.sampled_from(KINDS), st.tuples(*[st.booleans()] * 7))
def test_property(native, ran, kind, flags):
    names = ("return_sequences", "go_backwards", "use_bias", "zero_output_for_mask", "unroll")
    assume(not (BACKEND == "torch" and flags[1] and flags[4] and flags[5]))  # Keras's own fails.
    layer, before = kind(3, return_state=True, **dict(zip(names, flags))), len(ran)
    compare(layer, (5, 4, 2), flags[5], layer.state_size * flags[6])
    quirk = flags[1] and all(flags[3:6])
    assert [engine for engine, _ in ran[before:]] == ["native"] * (not quirk)


# (batch, time, inputs, units): lanes and panels that end early, more sequences than one block has,
# and few sequences of a wide layer, whose threads share the units instead.
SIZES = [
    (1, 1, 1, 1),
    (7, 3, 5, 17),
    (101, 2, 300, 35),
    (13, 3, 4, 64),
    (3, 3, 20, 413),
    (1, 5, 3, 400),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.matrix
def test_native_sizes(isa, kind):
    for index, (*shape, units) in enumerate(SIZES):
        layer = kind(units, return_sequences=True, go_backwards=index % 3 == 1)
        compare(layer, tuple(shape), index % 2 == 0, layer.state_size)


@pytest.mark.parametrize("merge_mode", ["concat", "sum", "mul", "ave", None])
@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.matrix
def test_bidirectional(native, run, ran, kind, merge_mode, masked):
    layer = layers.Bidirectional(kind(3, return_sequences=True), merge_mode)
    compare(layer, (5, 4, 2), masked, [], run)
    assert len(ran) == 2 and [row.engine for row in kf.explain(layer).rows] == ["native"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_engine(bn_engine, ran, kind):
    layer = kind(3, return_sequences=True, go_backwards=True)
    compare(layer, (5, 4, 2), False, layer.state_size, engine=bn_engine)
    stock = bn_engine == "cudnn" and BACKEND == "tensorflow"
    assert (kf.explain(layer).rows[0].engine, len(ran)) == (
        ("stock", 0) if stock else (bn_engine, 1)
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(
            3, dropout=0.5, seed=1, kernel_regularizer="l2", recurrent_constraint="unit_norm"
        ),
        lambda: layers.GRU(3, dropout=0.5, seed=1),
        lambda: layers.RNN(layers.GRUCell(3)),
        lambda: layers.SimpleRNN(3, "relu"),
    ],
)
def test_options_that_keep_the_kernel(native, ran, make):
    assert_accelerates(keras.Sequential([keras.Input((4, 2)), make()]), normal((5, 4, 2)))
    assert [engine for engine, _ in ran] == ["native"]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.LSTM(3, "relu"), "`activation`"),
        (lambda: layers.LSTM(3, recurrent_activation="hard_sigmoid"), "`recurrent_activation`"),
        (lambda: layers.GRU(3, recurrent_dropout=0.5, seed=1), "`recurrent_dropout`"),
        (lambda: layers.GRU(3, reset_after=False), "`reset_after`"),
        (lambda: layers.RNN([layers.GRUCell(3), layers.GRUCell(2)]), "StackedRNNCells"),
        (lambda: layers.Bidirectional(layers.GRU(3, "relu")), "`activation`"),
    ],
)
def test_options_that_run_as_stock(ran, make, reason):
    model = keras.Sequential([keras.Input((4, 2)), make()])
    assert_accelerates(model, normal((5, 4, 2)), training=False)
    (row,) = kf.explain(model).rows
    assert not ran and row.engine == "stock" and reason in row.note


def test_stateful(native):
    layer, x = built(layers.LSTM(3, stateful=True), (2, 4, 2)), normal((2, 4, 2))

    def twice():
        layer.reset_state()
        return [t for _ in range(2) for t in with_gradients(layer, [x], layer.weights)]

    expected = twice()
    kf.accelerate(layer)
    assert_close(twice(), expected)


def test_padding_may_hold_nan_and_a_batch_may_be_empty(native):
    layer = kf.accelerate(built(layers.GRU(3), (2, 4, 2)))
    x, mask = normal((2, 4, 2)), ops.convert_to_tensor([[True, True, False, False]] * 2)
    padded = ops.where(mask[:, :, None], x, np.nan)
    actual = with_gradients(lambda x: layer(x, mask=mask), [padded], layer.weights)
    y, _, *gradients = with_gradients(layer, [x[:, :2]], layer.weights)
    assert_close([actual[0], *actual[2:]], [y, *gradients])
    assert_same(
        with_gradients(layer, [x[:0]], layer.weights)[2:],
        [np.zeros(w.shape) for w in layer.weights],
    )
