"""Which engine a TensorFlow trace gets, and what it then does."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.framework import config

import keras_fusednorm as kf
from keras_fusednorm.backend.tensorflow import tracing
from tests.frameworks import ops_in
from tests.helpers import array, assert_close, assert_same, normal, scramble, with_gradients


def op_types(function, *inputs):
    return ops_in(tf.function(function).get_concrete_function(*inputs).graph)


def has_kernels(function, *inputs):
    return any("Fusednorm" in name for name in op_types(function, *inputs))


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("auto", "FusednormNormForward"),
        ("native", "FusednormNormBackward"),
        ("xla", "PartitionedCall"),
        ("cudnn", "FusedBatchNormGradV3"),
    ],
)
def test_the_named_engine_is_the_one_in_the_graph(native, name, op):
    layer = kf.FusedBatchNormalization(engine=name)
    layer.build((8, 3))
    assert op in op_types(
        lambda: with_gradients(lambda x: layer(x, training=True), [normal((8, 3))])
    )


def test_a_named_engine_runs_or_raises(native):
    layer = kf.FusedBatchNormalization(engine="native")
    layer.build((8, 3))
    with pytest.raises(kf.EngineUnavailableError, match="XLA cannot compile"):
        tf.function(lambda x: layer(x, training=True), jit_compile=True)(normal((8, 3)))
    with pytest.raises(kf.EngineUnavailableError, match="only batch norm"):
        kf.FusedGroupNormalization(1, engine="cudnn")(normal((2, 3)))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("method", ["predict", "evaluate"])
def test_kerases_own_steps_get_the_kernels(native, ran, method, steps):
    model = keras.Sequential([keras.Input((4,)), kf.FusedGroupNormalization(2)])
    model.compile(loss="mse", steps_per_execution=steps)
    getattr(model, method)(
        *[array((12, 4))] * (1 + (method == "evaluate")), batch_size=2, verbose=0
    )
    assert set(ran) == {("native", "group_norm")}


def test_an_export_from_a_callback_is_still_an_export(native, tmp_path):
    model = keras.Sequential([keras.Input((4,)), kf.FusedGroupNormalization(2)])
    model.compile("sgd", "mse")
    found = []
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: found.append(has_kernels(model, normal((2, 4))))
    )
    model.fit(array((4, 4)), array((4, 4)), callbacks=[look], verbose=0)
    assert found == [False]


def test_names_choose_nothing(native):
    layer = kf.FusedBatchNormalization(name="loop_body_norm")
    layer.build((None, 4))

    def one_step_on_data(x):
        with tf.name_scope("loop_body"):
            return layer(x)

    assert has_kernels(lambda x: layer(x, training=True), normal((3, 4)))
    assert not has_kernels(one_step_on_data, normal((3, 4)))


def test_a_function_can_ask_for_the_kernels_and_still_be_saved(native, tmp_path):
    module = tf.Module()
    module.layer = layer = kf.FusedLayerNormalization()
    layer.build((None, 4))

    def serve(x):
        with kf.kernels():
            return layer(x)

    assert has_kernels(serve, normal((3, 4)))
    with kf.kernels(False):
        assert not has_kernels(lambda x: layer(x, training=True), normal((3, 4)))
    module.serve = tf.function(serve, input_signature=[tf.TensorSpec((None, 4))])
    module.serve(normal((3, 4)))
    tf.saved_model.save(module, tmp_path)
    assert b"Fusednorm" not in (tmp_path / "saved_model.pb").read_bytes()


def test_a_device_scope_has_its_say(native, monkeypatch):
    """No GPU runs here. In a graph, one can be named all the same."""
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: [gpu])
    with tf.device("/CPU:0"):
        assert not tracing.on_gpu()

    def on(device, engine="auto"):
        def function(x):
            with tf.device(device):
                return kf.ops.batch_norm(x, engine=engine).y

        return has_kernels(function, normal((3, 4)))

    assert (on("/CPU:0"), on("/GPU:0"), on(None)) == (True, False, False)
    with pytest.raises(kf.EngineUnavailableError, match="accelerator"):
        on("/GPU:0", "native")


def test_a_packed_layer_keeps_xla_from_cudnn_as_its_twin_does(monkeypatch):
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    for packed, stock in ((kf.PackedLSTM, layers.LSTM), (kf.PackedGRU, layers.GRU)):
        assert (packed(2).supports_jit, stock(2).supports_jit) == (False, False)
        assert packed(2, use_bias=False).supports_jit and stock(2, use_bias=False).supports_jit


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_on_a_gpu_a_packed_layer_makes_its_twins_cudnn_call(name, monkeypatch):
    """No GPU runs here. Keras declines the call without one, and its loop takes over."""
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    packed, x, seen = getattr(kf, f"Packed{name.upper()}")(3), normal((4, 5, 2)), []
    expected, original = packed(x), getattr(rnn, name)
    monkeypatch.setattr(tracing, "on_gpu", lambda: True)

    def spy(*args, **kwargs):
        seen.append(kwargs["kernel"])
        return original(*args, **kwargs)

    for owner in (rnn, importlib.import_module("keras.src.backend")):  # Keras 3.12 looks there.
        monkeypatch.setattr(owner, name, spy, raising=False)
    assert_close(packed(x), expected)
    assert_same(seen, [packed.canonical_weights()["cell/kernel"]])


def test_lrn_is_tensorflows(own_engine):
    x = normal((2, 3, 3, 20), std=30)
    expected = with_gradients(lambda x: tf.nn.lrn(x, 2, 2.0, 1e-4, 0.75), [x])
    assert_close(with_gradients(kf.LocalResponseNormalization(engine=own_engine), [x]), expected)


@pytest.mark.parametrize("kind", ["batch", "group", "layer"])
def test_a_large_mean_inside_jit_compile(kind):
    x = normal((2, 32, 32, 8), mean=500, std=0.05)
    op = getattr(kf.ops, f"{kind}_norm")
    options = {"epsilon": 1e-7, **({"groups": 2} if kind == "group" else {})}
    actual = tf.function(lambda x: op(x, **options), jit_compile=True)(x)
    expected = op(x, engine="reference", **options)
    assert_close(*(getattr(result, "y", result) for result in (actual, expected)))


@pytest.mark.parametrize("signature", [(None, None, None, 6), (None, 5, 5, 6)])
@pytest.mark.parametrize("kind", ["batch", "group", "lrn", "layer", "depthwise"])
@pytest.mark.matrix
def test_one_trace_serves_every_shape(engine, kind, signature):
    layer = {
        "batch": kf.FusedBatchNormalization(activation="swish", engine=engine),
        "group": kf.FusedGroupNormalization(2, engine=engine),
        "lrn": kf.LocalResponseNormalization(engine=engine),
        "layer": kf.FusedLayerNormalization(engine=engine),
        "depthwise": kf.accelerate(layers.DepthwiseConv2D(3, padding="same"), engine),
    }[kind]
    layer.build(signature)

    def step(x, dy):
        return with_gradients(lambda x: layer(x, training=True), [x], layer.trainable_weights, dy)

    traced = tf.function(step, input_signature=[tf.TensorSpec(signature)] * 2)
    shapes = [(2, 5, 5, 6), (4, 9, 2, 6) if signature[1] is None else (4, 5, 5, 6)]
    # TensorFlow's own depthwise op leaves the kernel's gradient unset for an empty batch.
    for shape in shapes + [(0, 5, 5, 6)] * (kind != "depthwise" or engine == "native"):
        assert_close(
            traced(normal(shape), normal(shape, seed=1)), step(normal(shape), normal(shape, seed=1))
        )


def test_unknown_shapes_are_checked_when_they_arrive(native):
    spec = tf.TensorSpec((None, 3))
    add = tf.function(lambda x, r: kf.ops.batch_norm(x, residual=r).y, input_signature=[spec, spec])
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"`residual` must have shape \(4, 3\)"
    ):
        add(tf.ones((4, 3)), tf.ones((1, 3)))


@pytest.mark.parametrize("rewrite", [kf.accelerate, kf.fuse])
@pytest.mark.parametrize("sizes", [(5, 1), (1, 5)], ids=str)
def test_an_add_that_broadcasts_only_when_the_graph_runs(native, rewrite, sizes):
    a, b = keras.Input((None, 3)), keras.Input((None, 3))
    total = layers.Add()([layers.Dense(3)(b), layers.BatchNormalization()(a)])
    model = scramble(keras.Model([a, b], layers.LayerNormalization()(layers.Add()([total * 2, b]))))
    xs = [normal((2, size, 3), seed=size) for size in sizes]

    def step(model):
        def function(*xs):
            return with_gradients(
                lambda *xs: model(list(xs), training=True), xs, dy=normal((2, 5, 3))
            )

        return tf.function(function, input_signature=[tf.TensorSpec((None, None, 3))] * 2)(*xs)

    expected = step(model)
    assert_close(step(rewrite(model)), expected)


def test_under_op_determinism(bn_engine):
    layer, x = kf.FusedBatchNormalization(engine=bn_engine), normal((16, 32, 32, 8))
    tf.config.experimental.enable_op_determinism()
    try:
        for training in (True, False):
            first, second = (
                with_gradients(lambda x, t=training: layer(x, training=t), [x]) for _ in range(2)
            )
            assert_same(first, second)
    finally:
        config.disable_op_determinism()


def test_a_sparse_input_passes_through_an_accelerated_model(ran):
    model = kf.accelerate(
        keras.Sequential(
            [keras.Input((3,), sparse=True), layers.Dense(2), layers.LayerNormalization()]
        )
    )
    assert np.isfinite(model(tf.sparse.from_dense(normal((2, 3))))).all()
    assert [op for _, op in ran] == ["layer_norm"]
