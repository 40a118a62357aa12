"""Chains in custom layers. Any other use of an inner value gives the stock result."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from benchmarks.suites import networks
from keras_fusednorm.backend import backend
from tests.frameworks import BACKEND, since_keras
from tests.helpers import array, assert_close, normal, scramble, stack

pytestmark = pytest.mark.usefixtures("native")
X, Y = array((4, 5, 5, 4)), array((4, 5, 5, 4), 1)


class Block(keras.Layer):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.bn, self.bn2 = (layers.BatchNormalization(momentum=0.5) for _ in range(2))
        self.group, self.ln = layers.GroupNormalization(2), layers.LayerNormalization()
        self.dw, self.dw2 = (layers.DepthwiseConv2D(3, padding="same") for _ in range(2))
        self.relu, self.add, self.dense = layers.ReLU(), layers.Add(), layers.Dense(4)
        self.fused = kf.FusedBatchNormalization(activation="relu6")

    def build(self, shape):
        for layer in (
            self.bn,
            self.bn2,
            self.group,
            self.ln,
            self.dw,
            self.dw2,
            self.dense,
            self.fused,
        ):
            layer.build(shape)

    def call(self, x, training=None):
        return self.body(self, x)


def model_of(body):
    model = scramble(stack(X.shape[1:], layers.Dense(4), Block(body)))
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=BACKEND == "jax")
    return model


def after_training(model):
    losses = [model.train_on_batch(X, Y) for _ in range(2)]
    return [np.array(losses), model.predict_on_batch(X), *model.get_weights()]


def read_twice(m, x):
    h = m.bn(x)
    return m.relu(h) * ops.tanh(h) + m.dw(h)


def kept(m, x):
    h = m.bn(x)
    r = m.relu(h)
    return m.dw(r) + ops.mean(h * r)


def averages_move_at_once(m, x):
    h = m.bn(x)
    # On JAX alone, the stock layer would let a gradient through the average.
    return m.relu(h) + ops.stop_gradient(ops.copy(m.bn.moving_mean.value))


def in_a_branch(m, x):
    h = m.bn(x)
    return ops.cond(ops.mean(x) > -100, lambda: m.relu(h), lambda: h)


def rematerialized(m, x):
    return keras.remat(lambda h: m.relu(h))(m.bn(x))


def reversed_gradient(m, x):
    @ops.custom_gradient
    def reverse(h):
        def gradient(*args, upstream=None):
            return -(args[0] if upstream is None else upstream)

        return ops.relu(h), gradient

    return m.dw(reverse(m.bn(x))) + x


def changed_in_place(m, x):
    x = x * 1
    h = m.bn(x, training=False)
    r = m.bn2(h)
    r += 1
    return m.relu(r) + h


# The code, the layer to look at, and what `explain` says of it on each back end.
CASES = {
    "layers": (lambda m, x: m.relu(m.add([m.bn(x), x])), "bn", "batch norm + residual + relu"),
    "operators": (
        lambda m, x: m.dense(ops.relu(m.bn(x) + x)),
        "bn",
        "batch norm + residual + relu",
    ),
    "silu": (
        lambda m, x: m.dense(ops.silu(m.group(x))),
        "group",
        "group norm + silu",
    ),
    "convolution": (
        lambda m, x: m.relu(m.bn2(m.dw(m.relu(m.bn(x))))),
        "dw",
        "batch norm + relu + depthwise + batch norm's statistics",
    ),
    "two convolutions": (
        lambda m, x: m.dw2(m.relu(m.bn(m.dw(x)))),
        "dw2",
        "batch norm + relu + depthwise",
    ),
    "fused layer": (lambda m, x: m.dw(m.fused(x)), "dw", "batch norm + relu6 + depthwise"),
    "sum": (
        lambda m, x: m.ln(m.add([x, m.dense(x)])),
        "ln",
        "residual + " * (BACKEND != "torch") + "layer norm",
    ),
    "one norm twice": (lambda m, x: m.relu(m.bn(x) + m.bn(m.dense(x))), None, None),
    **{
        body.__name__: (body, None, None)
        for body in (
            read_twice,
            kept,
            averages_move_at_once,
            in_a_branch,
            rematerialized,
            reversed_gradient,
            changed_in_place,
        )
    },
}


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_the_stock_model_does(name):
    body, layer, words = CASES[name]
    stock, fast = model_of(body), kf.accelerate(model_of(body))
    assert_close(after_training(fast), after_training(stock), 1e-4)
    if layer:
        path = f"{fast.layers[1].name}/{getattr(fast.layers[1], layer).name}"
        assert {row.layer: row.fused for row in kf.explain(fast).rows}[path] == words


def gradient_at_inner_values(m, x):
    """As Grad-CAM or a saliency penalty would take it."""
    if BACKEND == "torch":
        import torch

        with torch.enable_grad():
            h = m.bn(x)
            r = m.relu(h)
            y = m.dw(r)
            return y + sum(torch.autograd.grad(y.square().sum(), [h, r], create_graph=True))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        h = m.bn(x)
        r = m.relu(h)
        total = tf.reduce_sum((y := m.dw(r)) ** 2)
    return y + sum(tape.gradient(total, [h, r]))


@pytest.mark.skipif(BACKEND == "jax", reason="JAX differentiates functions, not values")
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_gradient_at_an_inner_value(monkeypatch):
    monkeypatch.setattr(Block, "compute_output_shape", lambda self, shape: shape, raising=False)
    stock, fast = (model_of(gradient_at_inner_values) for _ in range(2))
    kf.accelerate(fast)
    for model in (stock, fast):
        model.optimizer.learning_rate = 1e-3
    assert_close(fast(normal(X.shape)), stock(normal(X.shape)), 1e-4)
    assert_close(after_training(fast), after_training(stock), 1e-4)


@pytest.mark.skipif(BACKEND != "torch", reason="only there does a step's memory hang on Python")
@since_keras("3.16.0", "the stock model leaves them too")
@pytest.mark.parametrize("functional", [True, False])
def test_a_step_leaves_no_tensor_for_the_collector(functional, monkeypatch):
    model = kf.accelerate(networks.inverted_residual((6, 6, 3), functional), "native")
    model.compile("sgd", "mse")
    model.train_on_batch(x := array((2, 6, 6, 3)), y := array((2, 10)))
    made, call_kernel = [], backend.call_kernel

    def watched(*arguments):
        results = call_kernel(*arguments)
        images = (t for name, t in results.items() if name in ("y", "convolved", "dx"))
        made.extend(weakref.ref(image.untyped_storage()) for image in images)
        return results

    monkeypatch.setattr(backend, "call_kernel", watched, raising=False)
    gc.disable()
    try:
        model.train_on_batch(x, y)
        assert len(made) > 20 and not any(image() is not None for image in made)
    finally:
        gc.enable()
