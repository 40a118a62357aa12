"""The one `tf.custom_gradient`, under every op and every engine."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fusednorm.backend.base import CustomGradient, Tensor, Tensors, without_gradients
from keras_fusednorm.backend.tensorflow import tracing

_LOST_GRADIENT = (
    "keras_fusednorm cannot differentiate this gradient, because TensorFlow dropped its custom "
    "gradient while vectorizing a tf.function. Call the layer outside that tf.function, or pass "
    "experimental_use_pfor=False."
)


def differentiable(rule: CustomGradient, inputs: Tensors) -> Tensors:
    names = [name for name in inputs if name not in rule.constants]
    if tracing.MISSING or tracing.ignores_custom_gradients([inputs[name] for name in names]):
        return without_gradients(rule.plain(inputs), but=rule.outputs)
    watched = tracing.recording_gradients()
    if tf.executing_eagerly() and not watched:
        return rule.forward(inputs, False)
    keep = watched or not tracing.in_keras_step()  # Any other graph may be differentiated later.

    inputs = _each(_in_this_graph, inputs)
    constants = {name: tensor for name, tensor in inputs.items() if name not in names}
    results: Tensors = {}

    @tf.custom_gradient
    def fused(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        given = dict(zip(names, tensors))
        with tracing.stop_recording():
            computed = rule.forward(given | constants, keep)
            results.update(
                computed if tf.executing_eagerly() else _each(tf.stop_gradient, computed)
            )
        saved = {name: results[name] for name in rule.saves if name in results}
        return [computed[name] for name in rule.outputs], (
            lambda *dys: _first_derivative(rule, given, constants, saved, dys)
        )

    outputs = fused(*(inputs[name] for name in names))
    reported = results | dict(zip(rule.outputs, outputs))
    results.clear()
    return reported


def _first_derivative(
    rule: CustomGradient, inputs: Tensors, constants: Tensors, saved: Tensors, dys: Sequence[Tensor]
) -> list[Tensor]:
    count, wanted = len(dys), tuple(f"d{name}" for name in inputs)

    def plain(*tensors: Tensor) -> list[Tensor]:
        results = rule.plain(dict(zip(inputs, tensors)) | constants)
        return [results[name] for name in rule.outputs]

    def plain_backward(*arguments: Tensor) -> list[Tensor]:
        return pull_back(plain, arguments[count:], arguments[:count])

    def backward(*arguments: Tensor) -> list[Tensor]:
        tensors = dict(zip(inputs, arguments[count:])) | constants
        tensors |= saved if len(saved) == len(rule.saves) else rule.forward(tensors, True)
        tensors |= {f"d{name}": dy for name, dy in zip(rule.outputs, arguments)}
        gradients = rule.backward(tensors, wanted)
        return [gradients[name] for name in wanted]

    dys = [tf.convert_to_tensor(dy) for dy in dys]  # A gather hands back IndexedSlices.
    if tracing.ignores_custom_gradients(dys):
        return plain_backward(*dys, *inputs.values())
    if tf.executing_eagerly() and not tracing.recording_gradients():
        return backward(*dys, *inputs.values())
    if not tf.executing_eagerly():  # A gradient may have a graph of its own. Bring these into it.
        inputs, constants = _each(tf.identity, inputs), _each(tf.stop_gradient, constants)
        saved = _each(tf.stop_gradient, saved)

    @tf.custom_gradient
    def shielded(*arguments: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        with tracing.stop_recording():
            gradients = backward(*arguments[:count], *map(_guard, arguments[count:]))
        return gradients, lambda *ddxs: pull_back(plain_backward, arguments, ddxs)

    return shielded(*dys, *inputs.values())


def pull_back(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    dys: Sequence[Tensor],
    strict: bool = True,
) -> list[Tensor]:
    """The vector-Jacobian product, by TensorFlow's own differentiation."""
    inputs = [tf.identity(x) for x in inputs]  # One tensor passed twice needs two gradients.
    with (
        tracing.let_new_tapes_record() if tracing.let_new_tapes_record else contextlib.nullcontext()
    ):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            outputs = list(function(*inputs))
        dys = [tf.zeros_like(y) if dy is None else dy for y, dy in zip(outputs, dys)]
        gradients = tape.gradient(outputs, inputs, dys)
    if strict and all(gradient is None for gradient in gradients):
        raise LookupError("keras_fusednorm cannot take this derivative: no tape would record it.")
    return [
        tf.zeros_like(x) if dx is None else tf.convert_to_tensor(dx)
        for x, dx in zip(inputs, gradients)
    ]


def _each(function: Callable[[Tensor], Tensor], tensors: Tensors) -> Tensors:
    return {name: function(tensor) for name, tensor in tensors.items()}


def _in_this_graph(tensor: Tensor) -> Tensor:
    """The gradient of a branch or of a loop's body can read only that graph's own tensors."""
    if tf.is_symbolic_tensor(tensor) and tensor.graph is not tf.compat.v1.get_default_graph():
        return tf.identity(tensor)
    return tensor


def _guard(tensor: Tensor) -> Tensor:
    """Raises if TensorFlow ever differentiates the backward kernel itself."""
    if tf.executing_eagerly():
        return tensor
    return tf.raw_ops.PreventGradient(input=tensor, message=_LOST_GRADIENT)
