"""Runs a Keras model as each back end's `fit` would, and waits for the result."""

from collections.abc import Callable
from typing import Any

import numpy as np

Step = Callable[[], Any]  # It returns when the work is done, on a GPU too.


def random(backend: str, shape: Any, dtype: Any) -> Any:
    """Integers are ones, which any vocabulary has and no mask hides."""
    dtype = getattr(dtype, "name", dtype)
    values = np.random.default_rng(0).standard_normal(shape, "float32")
    values = values if "float" in dtype else np.ones_like(values)
    if backend == "tensorflow":  # Keras 2 has no ops of its own.
        import tensorflow as tf

        return tf.cast(values, dtype)
    import keras

    return keras.ops.cast(values, dtype)


def backward(backend: str, model: Any, x: Any, eager: bool, jit: bool) -> Step:
    """Forward and backward, for a given gradient of the output."""
    dy = random(backend, (x.shape[0], *model.output.shape[1:]), model.output.dtype)
    if backend == "jax":
        return _on_jax(model, x, dy, eager)
    return (
        _on_torch(model, x, dy) if backend == "torch" else _on_tensorflow(model, x, dy, eager, jit)
    )


def training(backend: str, model: Any, x: Any, y: Any) -> Step:
    if backend != "tensorflow":
        return lambda: model.train_on_batch(x, y)
    model.train_on_batch(x, y)  # There it would copy the batch each time, as `fit` does not.
    return _finishing(lambda: model.train_function([(x, y)]))


def inference(backend: str, model: Any, x: Any, how: str) -> Step:
    if backend != "tensorflow":
        return lambda: model.predict_on_batch(x)
    import tensorflow as tf

    model.make_predict_function()
    exported = tf.function(model)
    return _finishing(lambda: model.predict_function([(x,)]) if how == "predict" else exported(x))


def _on_tensorflow(model: Any, x: Any, dy: Any, eager: bool, jit: bool) -> Step:
    import tensorflow as tf

    def both_ways(x: Any, dy: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        return y, tape.gradient(y, [x, *model.trainable_weights], dy)

    function = both_ways if eager else tf.function(both_ways, jit_compile=jit)
    return _finishing(lambda: function(x, dy))


def _finishing(step: Step) -> Step:
    import tensorflow as tf

    if not tf.config.list_logical_devices("GPU"):
        return step
    return lambda: (step(), tf.test.experimental.sync_devices())


def _on_jax(model: Any, x: Any, dy: Any, eager: bool) -> Step:
    import jax

    def both_ways(trained: Any, state: Any, x: Any, dy: Any) -> Any:
        def forward(trained: Any, x: Any) -> Any:
            return model.stateless_call(trained, state, x, training=True)

        y, back, state = jax.vjp(forward, trained, x, has_aux=True)
        return y, back(dy), state

    function = both_ways if eager else jax.jit(both_ways)
    values = [
        [v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)
    ]
    return lambda: jax.block_until_ready(function(*(*values, x, dy)))


def _on_torch(model: Any, x: Any, dy: Any) -> Step:
    import torch

    sources = [x.requires_grad_(), *(weight.value for weight in model.trainable_weights)]

    def both_ways() -> Any:
        results = torch.autograd.grad(model(x, training=True), sources, dy)
        return results, x.is_cuda and torch.cuda.synchronize()

    return both_ways
