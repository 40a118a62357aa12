"""A trace is right wherever the framework uses it again."""

import pytest
from keras import layers

import keras_fusednorm as kf
from keras_fusednorm.engines.native import _Pass
from tests.frameworks import only_on
from tests.helpers import array, assert_close, python, stack


@only_on("jax")
def test_a_jitted_function_exports_after_it_has_run():
    import jax

    model, x = kf.accelerate(stack((8,), layers.LayerNormalization())), array((4, 8))
    function = jax.jit(lambda x: model(x))
    want = function(x)
    assert_close(jax.export.export(function)(x).call(x), want)


@only_on("jax")
def test_no_cpu_kernel_is_lowered_for_a_gpu():
    import jax

    model = kf.accelerate(stack((8,), layers.LayerNormalization()))
    traced = jax.jit(lambda x: model(x)).trace(array((4, 8)))
    assert "@fusednorm" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@only_on("jax")
@pytest.mark.parametrize(
    ("layer", "scope"),
    [
        ("LayerNormalization()", "contextlib.nullcontext()"),
        ("DepthwiseConv1D(3)", "keras.distribution.DataParallel().scope()"),
    ],
    ids=["a sharded input", "depthwise under DataParallel"],
)
def test_a_sharded_batch_is_not_gathered_onto_every_device(native, layer, scope):
    code = f"""
        import contextlib, jax, keras, numpy as np, keras_fusednorm as kf
        from keras import layers
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        by_batch = NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
        x = jax.device_put(np.random.rand(16, 6, 8).astype("float32"), by_batch)
        with {scope}:
            model = keras.Sequential([keras.Input((6, 8)), layers.{layer}])
            expected = model(x)
            kf.accelerate(model)
            compiled = jax.jit(lambda x: model(x)).lower(x).compile()
            assert "all-gather" not in compiled.as_text() and "fusednorm" in compiled.as_text()
            np.testing.assert_allclose(compiled(x), expected, atol=1e-5)
    """
    python(code, XLA_FLAGS="--xla_force_host_platform_device_count=4")


@only_on("tensorflow")
def test_a_function_that_has_run_can_be_called_under_jit_compile():
    import tensorflow as tf

    model, x = stack((8,), layers.BatchNormalization(), layers.ReLU()), tf.constant(array((4, 8)))
    for _ in ("stock", "accelerated"):
        inner = tf.function(lambda x: model(x, training=True))
        want = inner(x)
        assert_close(tf.function(lambda x: inner(x), jit_compile=True)(x), want)  # noqa: B023
        kf.accelerate(model)


@only_on("tensorflow")
def test_a_function_that_has_run_has_a_jacobian(native):
    import tensorflow as tf

    def jacobian():
        function = tf.function(lambda x: model(x, training=True))
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.jacobian(y, x)

    model = stack((8,), layers.BatchNormalization(), layers.LayerNormalization())
    x = tf.constant(array((4, 8)))
    expected = jacobian()
    kf.accelerate(model)
    assert_close(jacobian(), expected)


@only_on("tensorflow")
def test_a_users_own_function_runs_the_kernels(native, monkeypatch):
    """Its graph calls the formulas. Those are made wrong here, so only the kernel can be right."""
    import tensorflow as tf

    model, x = stack((7,), layers.LayerNormalization()), tf.constant(array((3, 7)))
    expected = model(x)
    kf.accelerate(model)
    monkeypatch.setattr(_Pass, "by_formulas", lambda self, inputs: {"y": 0 * inputs["x"]})

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            return model(x, training=True)

    assert_close(step(x), expected)


@only_on("tensorflow")
def test_a_users_own_function_runs_its_kernels_inline_and_only_those_that_it_needs(native):
    """A kernel that is left inside a call cannot reuse the memory of its inputs."""
    import tensorflow as tf
    from tensorflow.python.eager import context

    parts = layers.Conv2D(16, 3, use_bias=False), layers.LayerNormalization()
    model = kf.accelerate(stack((12, 12, 16), *parts))

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return tape.gradient(y, model.trainable_weights)

    with context.collect_graphs(optimized=True) as graphs:
        step(tf.constant(array((2, 12, 12, 16))))
    assert {node.op for graph in graphs for node in graph.node if "Fusednorm" in node.op} == {
        "FusednormConvForward",
        "FusednormConvKernelGradient",
        "FusednormRowNormForward",
        "FusednormRowNormBackward",
    }
