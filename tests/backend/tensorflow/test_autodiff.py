"""Everything that TensorFlow can do with a gradient, beside the stock layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_fusednorm as kf
from keras_fusednorm.backend import tensorflow
from tests.helpers import assert_close, canonical, normal, scramble, stack, with_gradients
from tests.pairs import SHAPE, pair

X = np.random.default_rng(0).normal(size=SHAPE).astype("float32")
TOLERANCE = 1e-4

CASES = [("batch", e) for e in kf.engines.NAMES]
CASES += [
    ("frozen", "native"),
    ("group", "native"),
    ("group", "xla"),
    ("lrn", "native"),
    ("lstm", "auto"),
    *((name, "native") for name in ("layer", "rms", "chain", "masked")),
    ("layer", "xla"),
]


@pytest.fixture(autouse=True)
def _mend_the_stock_layers(monkeypatch):
    """TensorFlow 2.19 stops the mean's gradient in the variance, which spoils higher ones."""

    def moments(x, axes, keepdims):
        mean = tf.reduce_mean(x, axes, keepdims=True)
        return [tf.reduce_mean(values, axes, keepdims) for values in (x, (x - mean) ** 2)]

    if np.lib.NumpyVersion(tf.__version__) < "2.22.0":
        monkeypatch.setattr(tf.nn, "moments", moments)


def plain_lrn(x):
    padded = tf.pad(x**2, [[0, 0], [0, 0], [1, 1]])
    return x / (1 + 0.5 * (padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:])) ** 0.75


def make(kind, engine):
    """A fused function and its stock equal."""
    if reason := kf.engines.why_missing(engine):
        pytest.skip(reason)
    if kind in ("layer", "rms", "chain", "masked"):
        return pair(kind, engine)
    if kind == "lrn":
        return kf.LocalResponseNormalization(3, 1.0, 0.5, engine=engine), plain_lrn
    if kind == "lstm":
        stock = layers.LSTM(4, return_sequences=True, unroll=True)
        stock.build(X.shape)
        return kf.PackedLSTM.from_stock(stock), stock
    if kind == "group":
        stock, fused = (
            layers.GroupNormalization(2),
            kf.FusedGroupNormalization(2, activation="swish", engine=engine),
        )
    else:
        stock, fused = (
            layers.BatchNormalization(),
            kf.FusedBatchNormalization(activation="swish", engine=engine),
        )
    for layer in (stock, fused):
        layer.build(X.shape)
        scramble(layer)
    training = kind == "batch"
    return lambda x: fused(x, training=training), lambda x: tf.nn.silu(stock(x, training=training))


def derivative(f):
    def df(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(f(x)) * X)
        return tape.gradient(loss, x)

    return df


def jacobian(f):
    def jf(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.jacobian(y, x)

    return jf


def forward_mode(f):
    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.constant(X[::-1])) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    return tangent


def loop(f):
    return lambda x: tf.while_loop(
        lambda i, _: i < 2, lambda i, x: (i + 1, f(x)), (tf.constant(0), x), maximum_iterations=2
    )[1]


TRANSFORMS = {
    "second": lambda f: derivative(derivative(f)),
    "jacobian": jacobian,
    "forward_mode": forward_mode,
    "hessian_vector": lambda f: forward_mode(derivative(f)),
    "jacobian_penalty": lambda f: derivative(
        lambda x: tf.reduce_sum(jacobian(f)(x) ** 2, (0, 1, 2))
    ),
    "called_twice": lambda f: derivative(lambda x: f(f(x) + x)),
    "cond": lambda f: derivative(lambda x: tf.cond(x[0, 0, 0] < 9, lambda: f(x), lambda: x)),
    "while": lambda f: derivative(loop(f)),
    "recompute": lambda f: derivative(tf.recompute_grad(f)),
    "gather": lambda f: derivative(lambda x: tf.gather(f(x), [2, 0, 0])),
    "tangents_outside_function": lambda f: forward_mode(tf.function(f)),
    "tapes_outside_function": lambda f: derivative(derivative(tf.function(f))),
}


@pytest.fixture(scope="module")
def stock_results():
    return {}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("kind", "engine"), CASES)
@pytest.mark.matrix
def test_transforms(run, kind, engine, transform, stock_results):
    fused, stock = make(kind, engine)
    if (
        kind == "lstm"
        and transform in ("forward_mode", "hessian_vector")
        and not run(tf.executing_eagerly)
    ):
        pytest.skip("in a graph, TensorFlow has no forward mode for a loop over a TensorArray")
    # The stock result does not depend on how it is run, and plain tapes are the quickest way.
    simpler = {
        "recompute": derivative,
        "tangents_outside_function": forward_mode,
        "tapes_outside_function": TRANSFORMS["second"],
    }
    key = kind, simpler.get(transform, TRANSFORMS[transform])
    if key not in stock_results:
        stock_results[key] = key[1](stock)(tf.constant(X))
    result = run(lambda: TRANSFORMS[transform](fused)(tf.constant(X)))
    assert_close(result, stock_results[key], TOLERANCE)


def test_third_derivative(bn_engine):
    fused, stock = (derivative(derivative(derivative(f))) for f in make("batch", bn_engine))
    assert_close(fused(tf.constant(X)), stock(tf.constant(X)), TOLERANCE)


@pytest.mark.parametrize("kind", ["batch", "group"])
def test_second_derivative_by_finite_differences(kind, engine):
    def f(x):
        if kind == "batch":
            return kf.ops.batch_norm(x, activation="swish", engine=engine).y
        return kf.ops.group_norm(x, groups=2, activation="swish", engine=engine).y

    assert kf.testing.check_gradients(derivative(f), X.astype("float64")).error < 1e-6


def test_known_higher_derivatives(bn_engine, run):
    layer = kf.FusedBatchNormalization(engine=bn_engine)
    layer.build((3, 1))

    def derivatives():
        x = tf.constant([[0.0], [1], [3]])
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y0 = layer(x, training=True)[0, 0]
            first = inner.gradient(y0, x)
            corner = first[0, 0]
        return [first[:, 0], outer.gradient(corner, x)[:, 0]]

    expected = [
        np.array([0.2292036, -0.3434622, 0.1142585]),
        np.array([0.1963340, -0.1797768, -0.0165572]),
    ]
    assert_close(run(derivatives), expected)


@pytest.mark.parametrize(
    ("kind", "engine"), [case for case in CASES if case[0] not in ("batch", "lstm")]
)
@pytest.mark.matrix
def test_vectorized_map_and_through_it(kind, engine):
    fused, stock = make(kind, engine)
    xs = normal((2, *X.shape))
    expected = with_gradients(lambda xs: tf.stack([derivative(stock)(x) for x in xs]), [xs])
    actual = with_gradients(lambda xs: tf.vectorized_map(derivative(fused), xs), [xs])
    assert_close(actual, expected, TOLERANCE)


@pytest.mark.parametrize("engine", ["auto", "xla"])
def test_a_branch_inside_a_loop_reads_the_loops_value(engine):
    model = stack(SHAPE[1:], layers.BatchNormalization(), layers.Activation("swish"))

    def branch(x):
        return tf.cond(x[0, 0, 0] < 9, lambda: model(x, training=True), lambda: x)

    expected = derivative(loop(branch))(tf.constant(X))
    kf.accelerate(model, engine)
    assert_close(tf.function(derivative(loop(branch)))(tf.constant(X)), expected, TOLERANCE)


def test_a_lost_custom_gradient_raises(engine):
    """Vectorizing a finished tf.function drops the custom gradients inside it."""
    fused, stock = make("group", engine)
    inner, xs = tf.function(derivative(fused)), normal((2, *X.shape))
    inner(tf.constant(X))
    assert_close(tf.vectorized_map(inner, xs)[1], derivative(stock)(xs[1]), TOLERANCE)
    with pytest.raises(LookupError):
        with_gradients(lambda xs: tf.vectorized_map(inner, xs), [xs])


@pytest.mark.parametrize("kind", ["batch", "frozen", "group", "lrn", "lstm", "layer", "chain"])
def test_inside_jit_compile(kind):
    fused, stock = make(kind, "auto")
    actual = tf.function(derivative(fused), jit_compile=True)(tf.constant(X))
    assert_close(actual, derivative(stock)(tf.constant(X)), TOLERANCE)


def test_the_input_as_its_own_residual(engine):
    layer, stock = (
        kf.FusedBatchNormalization(activation="swish", engine=engine),
        layers.BatchNormalization(),
    )
    actual = derivative(derivative(lambda x: layer(x, residual=x, training=True)))(tf.constant(X))
    expected = derivative(derivative(lambda x: tf.nn.silu(stock(x, training=True) + x)))(
        tf.constant(X)
    )
    assert_close(actual, expected, TOLERANCE)


def test_a_gradient_penalty_trains_alike(bn_engine):
    def critic():
        stack = [
            layers.Dense(5, use_bias=False),
            layers.BatchNormalization(),
            layers.LeakyReLU(),
            layers.Dense(1),
        ]
        return scramble(keras.Sequential([keras.Input((4,)), *stack]))

    def trained(model):
        optimizer, x = keras.optimizers.SGD(0.05), normal((8, 4))

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                score, slope = with_gradients(lambda x: model(x, training=True), [x])
                loss = tf.reduce_mean(score) + tf.reduce_mean((tf.norm(slope, axis=1) - 1) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        for _ in range(4):
            step()
        return canonical(model)

    assert_close(trained(kf.fuse(critic(), bn_engine)), trained(critic()), TOLERANCE)


def test_changing_shapes_compile_a_bounded_number_of_times(monkeypatch):
    compiled, function = [], tf.function
    monkeypatch.setattr(tensorflow, "MAX_SHAPES", 3)
    monkeypatch.setattr(
        tf, "function", lambda f, **options: compiled.append(f) or function(f, **options)
    )
    for rows in range(2, 12):
        x = normal((rows, 2))
        assert_close(
            kf.ops.batch_norm(x, epsilon=0.123, engine="xla").y,
            layers.BatchNormalization(epsilon=0.123)(x, training=True),
        )
    assert len(compiled) == 3


@pytest.mark.parametrize("compiles", [True, False])
def test_xla_differentiates_formulas_inside_a_second_tape(monkeypatch, compiles):
    monkeypatch.setattr(tensorflow, "MAX_SHAPES", 16 * compiles)
    kernel = normal((2 + compiles, X.shape[-1], 1))
    results = [
        derivative(
            derivative(lambda x, e=e: kf.ops.depthwise_conv(x, kernel, padding="same", engine=e))
        )(tf.constant(X))
        for e in ("xla", "reference")
    ]
    assert_close(*results)
