"""A chain does all that its layers would have done, and `explain` tells what it does."""

import threading
import types

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from tests.frameworks import BACKEND, only_on
from tests.helpers import array, assert_close, scramble, stack


def same(actual, expected, tolerance=1e-4):
    assert_close(keras.tree.flatten(actual), keras.tree.flatten(expected), tolerance)


def norm_and_relu(norm=layers.BatchNormalization):
    return stack((4,), norm(), layers.ReLU())


class GainNorm(keras.Layer):
    epsilon = 1e-6

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x, gain=1.0):
        return gain * self.scale * x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + self.epsilon)


def test_call_arguments_of_a_declared_norm_after_an_add():
    kf.declare_rms_norm(GainNorm)
    a, b = keras.Input((8,)), keras.Input((8,))
    model = keras.Model([a, b], GainNorm()(layers.Add()([a, b]), gain=3.0))
    x = [array((2, 8)), array((2, 8), 1)]
    want = model(x)
    same(kf.accelerate(model)(x), want)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_float32_chain_in_a_mixed_model_keeps_float32_weights(policy):
    keras.config.set_dtype_policy(policy)
    try:
        x = keras.Input((6, 6, 4))
        y = layers.DepthwiseConv2D(3, dtype="float32")(x)
        model = scramble(keras.Model(x, layers.BatchNormalization(dtype="float32")(y)))
    finally:
        keras.config.set_dtype_policy("float32")
    x = array((2, 6, 6, 4))
    want = model(x)
    same(kf.accelerate(model)(x), want, 1e-5)


@only_on("tensorflow")
@pytest.mark.parametrize(
    "kind", ["BatchNormalization", "LayerNormalization", "RMSNormalization", "GRU", "LSTM"]
)
def test_a_last_dimension_that_is_known_only_at_run_time(kind):
    import tensorflow as tf

    layer = getattr(layers, kind)(*[3] * (kind in ("GRU", "LSTM")))
    model, x = scramble(stack((5, 4), layer)), array((2, 5, 4))

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, [x, *model.trainable_weights])

    signature = [tf.TensorSpec([None, 5, None])]
    want = tf.function(step, input_signature=signature)(x)
    kf.accelerate(model)
    same(tf.function(step, input_signature=signature)(x), want, 1e-3)


@only_on("torch")
@pytest.mark.parametrize("kind", ["BatchNormalization", "LayerNormalization"])
def test_backward_does_not_hold_on_to_a_residual(kind):
    import torch

    a, b = keras.Input((5, 8)), keras.Input((5, 8))
    if kind == "BatchNormalization":
        y = layers.ReLU()(layers.Add()([layers.BatchNormalization()(a), b]))
    else:
        y = layers.LayerNormalization()(layers.Add()([a, b]))
    model = keras.Model([a, b], y)
    x, residual = (torch.randn(2, 5, 8, requires_grad=True) for _ in range(2))

    def holds_residual():
        held = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t) or t, lambda t: t):
            model([x, residual], training=True)
        return any(t.data_ptr() == residual.data_ptr() for t in held)

    assert not holds_residual()
    kf.accelerate(model)
    assert not holds_residual()


@pytest.mark.parametrize("kind", [layers.LSTM, kf.PackedLSTM])
def test_threads_share_a_recurrent_layer_that_has_no_kernel(kind):
    x, results, armed = array((2, 3, 4)), [], []

    def relu(z):
        if armed:  # Another thread makes a whole call in the middle of this one.
            other = armed.pop()
            other.start()
            other.join(5)
        return ops.relu(z)

    layer = kind(3, activation=relu, unroll=True)
    want = layer(x)
    armed.append(thread := threading.Thread(target=lambda: results.append(layer(x))))
    results.append(layer(x))
    thread.join()
    same(results, [want, want])


def test_a_subclass_that_overrides_dunder_call():
    class AlwaysFrozen(layers.BatchNormalization):
        def __call__(self, x, **kwargs):
            return super().__call__(x, training=False)

    class Doubled(layers.BatchNormalization):
        def __call__(self, x, **kwargs):
            y = super().__call__(x, **kwargs)
            return y if isinstance(y, keras.KerasTensor) else 2 * y

    for kind in (AlwaysFrozen, Doubled):
        model, x = norm_and_relu(kind), array((8, 4)) + 3
        want = model(x, training=True)
        same(kf.accelerate(model)(x, training=True), want)


def test_batch_norm_still_trains_if_keras_renames_its_call_context(monkeypatch):
    from keras.src.layers import layer as module

    def renamed(function):
        return lambda name, *args, **kwargs: function(
            name.replace("current_call_ctx", "another_name"), *args, **kwargs
        )

    state = module.global_state
    functions = ("get_global_attribute", "set_global_attribute")
    stand_in = types.SimpleNamespace(**{name: renamed(getattr(state, name)) for name in functions})
    monkeypatch.setattr(module, "global_state", stand_in)
    stock, model, x = norm_and_relu(), kf.accelerate(norm_and_relu()), array((8, 4)) + 3
    want = stock(x, training=True)
    assert stock.layers[0].moving_mean.numpy().min() > 0.01
    same([model(x, training=True), model.get_weights()], [want, stock.get_weights()])


@only_on("torch")
@pytest.mark.parametrize("kind", ["global forward", "global forward pre", "backward pre"])
def test_hooks_of_every_kind_see_the_layers_of_a_chain(kind):
    import torch
    from torch.nn.modules import module

    model, seen = norm_and_relu(), []
    register = {
        "global forward": module.register_module_forward_hook,
        "global forward pre": module.register_module_forward_pre_hook,
        "backward pre": model.layers[0].register_full_backward_pre_hook,
    }[kind]

    def norm_is_seen():
        seen.clear()
        with register(lambda layer, *_: seen.append(layer)):
            model(torch.randn(8, 4, requires_grad=True), training=True).sum().backward()
        return any(layer is model.layers[0] for layer in seen)

    assert norm_is_seen()
    kf.accelerate(model)
    assert norm_is_seen()


def test_explain_reports_no_fusion_that_a_mask_prevents(monkeypatch):
    model = stack((5, 4), layers.Masking(), layers.BatchNormalization(), layers.ReLU())
    (row,) = kf.explain(kf.accelerate(model)).rows
    calls, stock = [], layers.ReLU.call
    monkeypatch.setattr(layers.ReLU, "call", lambda self, x: calls.append(x) or stock(self, x))
    model(array((2, 5, 4)), training=True)
    assert ("relu" in row.fused) == (not calls)


def input_gradient(model, x):
    if BACKEND == "jax":
        import jax

        return jax.grad(lambda x: model(x).sum())(x)
    x = ops.convert_to_tensor(x)
    if BACKEND == "torch":
        model(x.requires_grad_()).sum().backward()
        return x.grad
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    return tape.gradient(y, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LeakyReLU(0.1),
        lambda: layers.ReLU(negative_slope=0.1),
        lambda: layers.Activation("leaky_relu"),
    ],
    ids=["LeakyReLU", "ReLU", "Activation"],
)
def test_the_slope_of_a_leaky_relu_at_zero(make):
    model, x = stack((4,), layers.BatchNormalization(), make()), np.zeros((2, 4), "float32")
    want = input_gradient(model, x.copy())
    same(input_gradient(kf.accelerate(model), x.copy()), want)


@only_on("tensorflow")
@pytest.mark.parametrize("company", [False, True])
def test_another_thread_that_leaves_kernels_does_not_end_ours(company):
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        model = stack((4,), kf.FusedLayerNormalization())
    entered, leave = threading.Event(), threading.Event()

    def other():
        with kf.kernels(True):
            entered.set()
            leave.wait(60)

    thread = threading.Thread(target=other)
    if company:
        thread.start()
        entered.wait(60)
    with kf.kernels(False):
        if company:
            leave.set()
            thread.join()
        step = tf.function(lambda x: strategy.run(lambda x: model(x, training=True), (x,)))
        graph = step.get_concrete_function(tf.TensorSpec([2, 4])).graph
    assert "Fusednorm" not in str(graph.as_graph_def())


@pytest.mark.parametrize("source", ["stock", "fuse", "fused layers"])
def test_a_convolution_takes_a_fused_norm_as_it_takes_a_stock_one(source):
    after = [layers.BatchNormalization(), layers.ReLU()]
    if source == "fused layers":
        after = [kf.FusedBatchNormalization(activation="relu")]
    model = stack((6, 6, 4), layers.DepthwiseConv2D(3, name="depthwise"), *after)
    model = kf.accelerate(kf.fuse(model) if source == "fuse" else model)
    (row,) = [row for row in kf.explain(model).rows if row.layer == "depthwise"]
    assert "batch norm" in row.fused


def test_a_layer_added_after_accelerate_is_accelerated():
    model = kf.accelerate(stack((4,), layers.BatchNormalization()))
    model.add(layers.LayerNormalization())
    assert [row.engine != "stock" for row in kf.explain(model).rows] == [True, True]


def as_stock_then_accelerated(model, *inputs):
    try:
        want = model(*inputs)
    except Exception:
        pytest.skip("The stock layer refuses it on this back end.")
    same(kf.accelerate(model)(*inputs), want)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU, layers.SimpleRNN])
def test_one_initial_state_for_the_whole_batch(kind):
    """A learned first state is often kept as (1, units)."""
    x, h = keras.Input((5, 3)), keras.Input((4,))
    y = kind(4)(x, initial_state=[h, h] if kind is layers.LSTM else [h])
    as_stock_then_accelerated(scramble(keras.Model([x, h], y)), [array((2, 5, 3)), array((1, 4))])


def test_a_valid_depthwise_convolution_with_an_empty_output():
    """Only the shapes are compared: with oneDNN, TensorFlow returns memory that it never wrote."""
    model, x = stack((None, None, 4), layers.DepthwiseConv2D(3)), array((2, 2, 2, 4))
    try:
        expected = model(x)
    except Exception:
        pytest.skip("The stock layer refuses it on this back end.")
    assert kf.accelerate(model)(x).shape == expected.shape
