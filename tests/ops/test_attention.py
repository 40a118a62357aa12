"""`kf.ops.attention`: against float64 formulas, finite differences and Keras's own op."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_fusednorm as kf
from tests import oracles
from tests.frameworks import BACKEND, only_on, since_keras
from tests.helpers import (
    TOLERANCE,
    array,
    assert_close,
    assert_same,
    normal,
    tensor,
    wide,
    with_gradients,
)


def sequences(batch=2, queries=7, keys=9, heads=2, group=1, size=5, value_size=19, dtype="float32"):
    shapes = [
        (batch, queries, heads * group, size),
        (batch, keys, heads, size),
        (batch, keys, heads, value_size),
    ]
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def flags(shape, share=0.7):
    return np.random.default_rng(5).random(shape) < share


def check(inputs, engine="native", tolerance=TOLERANCE["float32"], **options):
    y, backward = oracles.attention(*inputs, **options)
    dy = array(y.shape, 7)
    actual = with_gradients(
        lambda *given: kf.ops.attention(*given, engine=engine, **options), inputs, dy=dy
    )
    assert_close(actual, [y, *backward(dy)], tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_each_engine(own_engine, dtype):
    inputs = sequences(group=3, dtype=dtype)
    check(inputs, own_engine, 2 * TOLERANCE[dtype], mask=flags((2, 1, 7, 9)), is_causal=True)


@pytest.mark.matrix
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("hidden", ["nothing", "the end", "the start", "rows", "at random"])
@pytest.mark.parametrize("sizes", [(1, 300, 530, 1, 2, 20, 70), (2, 401, 130, 2, 1, 80, 16)])
def test_many_blocks(isa, sizes, hidden, is_causal):
    batch, queries, keys = sizes[:3]
    mask = {
        "nothing": None,
        "the end": np.arange(keys) < keys // 3,
        "the start": np.arange(keys) > keys // 2,
        "rows": flags((batch, 1, queries, 1)),
        "at random": flags((queries, keys), 0.02),
    }[hidden]
    check(sequences(*sizes), mask=mask, is_causal=is_causal)


@settings(max_examples=8 if BACKEND == "jax" else 30)
@given(st.data())
def test_any_shape(native, data):
    batch, heads, group = data.draw(st.tuples(*[st.integers(1, 3)] * 3))
    queries, keys, size, value_size = data.draw(st.tuples(*[st.integers(1, 70)] * 4))
    inputs = sequences(batch, queries, keys, heads, group, size, value_size)
    scores = (batch, heads * group, queries, keys)
    broadcasts = st.none() | st.tuples(*(st.sampled_from([1, n]) for n in scores))
    mask, bias = data.draw(st.tuples(broadcasts, broadcasts))
    check(
        inputs + ([normal(bias, seed=4)] if bias else []),
        mask=mask and flags(mask),
        is_causal=data.draw(st.booleans()),
        attn_logits_soft_cap=data.draw(st.sampled_from([None, 2.0])),
    )


def test_a_bias_for_all_keys_alike_has_no_gradient(native):
    inputs = [*sequences(), normal((2, 1, 7, 1))]
    dbias = with_gradients(lambda *given: kf.ops.attention(*given, engine="native"), inputs)[-1]
    assert_same([dbias], [np.zeros((2, 1, 7, 1))])


@since_keras("3.16.0", "TensorFlow's attention may not take fewer heads of keys")
def test_it_gives_what_keras_gives(native):
    inputs, mask = sequences(group=2, value_size=5), ops.array(flags((2, 4, 7, 9), 0.3))
    options = {"mask": mask, "scale": 0.3, "is_causal": True}
    expected = ops.dot_product_attention(*inputs, **options)
    assert_close(kf.ops.attention(*inputs, **options), expected)


def test_scores_in_the_thousands(native):
    # Whole numbers make every score exact, so that only the softmax is tested.
    query, key, value = sequences(keys=300)
    check([ops.round(30 * query), ops.round(30 * key), value], scale=1.0, tolerance=2e-4)


def test_finite_differences(native):
    inputs = [*sequences(1, 3, 4, 1, 2, 2, 3, "float64"), normal((3, 4), "float64")]
    options = {"is_causal": True, "attn_logits_soft_cap": 1.5, "dropout": 0.3, "seed": 1}
    kf.testing.check_gradients(
        lambda *given: kf.ops.attention(*given, engine=native, **options), inputs, max_elements=8
    )


def test_dropout_is_keras_own(own_engine):
    inputs = sequences(queries=70, keys=140)
    factors = wide(keras.random.dropout(ops.ones((2, 2, 70, 140)), 0.25, seed=3))
    y, backward = oracles.attention(*inputs, factors=factors)
    options = {"dropout": 0.25, "seed": 3, "engine": own_engine}
    actual = with_gradients(lambda *given: kf.ops.attention(*given, **options), inputs, dy=y)
    assert_close(actual, [y, *backward(y)])
    at_rest = kf.ops.attention(*inputs, training=False, **options)
    assert_close(at_rest, oracles.attention(*inputs)[0])


def test_the_future_does_not_touch_the_past(native):
    query, key, value = map(wide, sequences(1, 300, 300))
    expected = wide(kf.ops.attention(*map(tensor, (query, key, value)), is_causal=True))
    key[:, 150:] *= 1e6
    value[:, 150:] *= 1e6
    actual = wide(kf.ops.attention(*map(tensor, (query, key, value)), is_causal=True))
    assert_same([actual[:, :150]], [expected[:, :150]])


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_an_empty_axis(native, empty):
    results = with_gradients(kf.ops.attention, sequences(**{empty: 0}))
    assert not any(wide(result).any() for result in results)


def test_one_batch_of_queries_serves_all_samples(native):
    query, key, value = sequences()
    expected = oracles.attention(np.repeat(wide(query)[:1], 2, 0), key, value)[0]
    assert_close(kf.ops.attention(query[:1], key, value), expected)


@only_on("tensorflow")
def test_one_trace_serves_every_size(native):
    import tensorflow as tf

    specs = [tf.TensorSpec((None, None, 2, size)) for size in (5, 5, 19)]

    @tf.function(input_signature=[*specs, tf.TensorSpec([None] * 4), specs[2]])
    def step(query, key, value, bias, dy):
        inputs = [query, key, value, bias]
        return with_gradients(lambda *given: kf.ops.attention(*given), inputs, dy=dy)

    for keys, bias in ((9, (2, 2, 7, 9)), (4, (1, 2, 1, 4))):
        inputs = [*sequences(keys=keys), normal(bias)]
        y, backward = oracles.attention(*inputs)
        assert_close(step(*inputs, tensor(y)), [y, *backward(y)])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"query": array((2, 7, 10))}, "batch, length, heads, size"),
        ({"key": array((2, 9, 2, 6))}, "same size"),
        ({"value": array((2, 8, 2, 19))}, "same length"),
        ({"query": array((2, 7, 3, 5))}, "divide"),
        ({"query": array((3, 7, 2, 5))}, "batch size"),
        ({"mask": flags((9, 7))}, "`mask` must broadcast"),
        ({"dropout": 1.0}, "below 1"),
    ],
)
def test_bad_arguments(change, words):
    arguments = dict(zip(("query", "key", "value"), sequences())) | change
    with pytest.raises(ValueError, match=words):
        kf.ops.attention(**arguments)
