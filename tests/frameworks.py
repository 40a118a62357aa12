"""Gradients and tracing in each framework's own terms, so that one test serves all three."""

import contextlib
import contextvars

import keras
import numpy as np
import pytest

BACKEND = keras.backend.backend()

if BACKEND == "tensorflow":
    import tensorflow as tf

    from keras_fusednorm.backend.tensorflow import alternatives
elif BACKEND == "jax":
    import jax
else:
    import torch

_op_by_op = contextvars.ContextVar("op_by_op", default=False)


def only_on(name):
    return pytest.mark.skipif(name != BACKEND, reason=f"for {name}")


def since_keras(version, reason):
    is_older = np.lib.NumpyVersion(keras.__version__) < version
    return pytest.mark.skipif(is_older, reason=f"on an older Keras {reason}")


def lacks_onednn():
    """Whether this is TensorFlow on a processor for which it leaves oneDNN off."""
    if BACKEND != "tensorflow":
        return False
    from keras_fusednorm.backend.tensorflow import tracing

    return not tracing.uses_onednn()


def set_up():
    """Two CPUs, for the distribution tests. This must precede the first op."""
    if BACKEND == "tensorflow":
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
    elif BACKEND == "jax":
        jax.config.update("jax_num_cpu_devices", 2)
    optimize(False)  # Compiling is most of the time.


def optimize(wanted):
    if BACKEND == "jax":
        jax.config.update("jax_disable_most_optimizations", not wanted)


def forget_traces():
    """A trace that an earlier test has left would run its kernel without a call that shows."""
    if BACKEND == "tensorflow":
        alternatives._traced.cache_clear()


def keep_float64(keep=True):
    if BACKEND == "tensorflow":
        return
    if hasattr(keras.config, "set_x64_mode"):
        if BACKEND == "jax" and not keep:  # Keras turns this on, and never off again.
            jax.config.update("jax_explicit_x64_dtypes", "warn")
        keras.config.set_x64_mode("explicit_x64" if keep else "off")
    elif keep:
        pytest.skip("this Keras narrows float64")


def differentiating_float64_padding():
    """In the mode that Keras sets, JAX cannot take the gradient of a stock `ZeroPadding` layer."""
    return jax.enable_x64() if BACKEND == "jax" else contextlib.nullcontext()


def eager(function):
    """JAX compiles each op that it runs alone, so `pull_back` is jitted unless it is in here."""
    token = _op_by_op.set(True)
    try:
        return function()
    finally:
        _op_by_op.reset(token)


def traced(function):
    if BACKEND == "tensorflow":
        return tf.function(function, autograph=False)()
    return _assigning(lambda staged: jax.jit(staged)(), function)


def no_gradients():
    return torch.no_grad() if BACKEND == "torch" else contextlib.nullcontext()


def fastest(function):
    """As `fit` would run it. On JAX, `pull_back` compiles by itself."""
    return traced(function) if BACKEND == "tensorflow" else function()


def ops_in(graph):
    """The kinds of op in a TensorFlow graph, and in the functions that it may call."""
    definition = graph.as_graph_def()
    called = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in (*definition.node, *called)}


def pull_back(function, inputs, weights, make_dy):
    """y, and the gradients of the inputs and the weights. One that y does not need is zero."""
    if BACKEND == "tensorflow":
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = function(*inputs)
        sources = [*inputs, *weights]
        gradients = tape.gradient(y, sources, make_dy(y))
        return y, [
            tf.zeros(s.shape, s.dtype) if g is None else g for s, g in zip(sources, gradients)
        ]
    if BACKEND == "torch":
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        y, sources = function(*inputs), [*inputs, *(weight.value for weight in weights)]
        return y, list(torch.autograd.grad(y, sources, make_dy(y), materialize_grads=True))

    def differentiate(staged):
        def step(*arguments):
            y, back, updates = jax.vjp(staged, *arguments, has_aux=True)
            return (y, [g for group in back(make_dy(y)) for g in group]), updates

        return (step if _op_by_op.get() else jax.jit(step))(inputs, [w.value for w in weights])

    return _assigning(differentiate, lambda inputs, _: function(*inputs), weights)


def _assigning(transform, function, weights=()):
    """Under a JAX transformation a variable cannot be assigned to, so that is done afterwards."""
    assigned = []

    def staged(*arguments):
        with _Scope(list(zip(weights, arguments[-1] if weights else ()))) as scope:
            result = function(*arguments)
        assigned[:] = scope.assigned.values()
        return result, [scope.get_current_value(variable) for variable in assigned]

    result, values = transform(staged)
    for variable, value in zip(assigned, values):
        variable.assign(value)
    return result


class _Scope(keras.StatelessScope):
    def __init__(self, mapping):
        super().__init__(mapping)
        self.assigned = {}

    def add_update(self, update):
        self.assigned[id(update[0])] = update[0]
        super().add_update(update)
