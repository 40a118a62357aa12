"""`predict_on_batch` without giving the weights away.

Keras donates the weights to each step, and assigns them again afterwards. Then no weight can be
held, and two threads cannot predict at once.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import holds
from keras_fusednorm.backend.base import Tensor


def hold(variable: keras.Variable, value: Tensor) -> None:
    """An array changes only if it is donated, and JAX copies one of which NumPy has a view."""
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array):
        return
    device, *others = value.devices()
    if device.platform == "cpu" and not others and _views_stop_donation():
        address = value.unsafe_buffer_pointer()
        holds.hold(variable, address, functools.partial(_view_at, value, address))


def _view_at(value: Tensor, address: int) -> np.ndarray | None:
    view = np.asarray(value)
    return view if view.ctypes.data == address else None


@functools.cache
def _views_stop_donation() -> bool:
    """JAX does not promise it, so it is tried once."""
    with jax.ensure_compile_time_eval():
        array = jax.numpy.ones((64, 64))
    view = np.asarray(array)
    try:
        jax.block_until_ready(jax.jit(jax.numpy.negative, donate_argnums=0)(array))
    except jax.errors.JaxRuntimeError:
        return False
    return bool(view.min() == 1)


def predict_on_batch(model: keras.Model) -> Callable[..., Any]:
    steps: dict[Any, Callable[..., Any]] = {}  # By Keras's own, which it drops to trace anew.

    @functools.wraps(model.predict_on_batch)
    def predict(x: Any) -> Any:
        is_arrays = all(isinstance(each, np.ndarray | jax.Array) for each in keras.tree.flatten(x))
        if not is_arrays or not _is_ordinary(model):
            return type(model).predict_on_batch(model, x)
        model.make_predict_function()
        if (step := steps.get(model.predict_function)) is None:
            steps.clear()
            step = steps[model.predict_function] = jax.jit(functools.partial(_step, model))
        trained, others = model.trainable_variables, model.non_trainable_variables
        state = [variable.value for variable in trained], [variable.value for variable in others]
        for variable, value in zip((*trained, *others), (*state[0], *state[1])):
            if variable.name == "kernel":
                hold(variable, value)
        outputs, changed = step(state, (x,))
        for index, value in changed.items():
            others[index].assign(value)
        return keras.tree.map_structure(np.array, outputs)

    return predict


def _is_ordinary(model: keras.Model) -> bool:
    return (
        type(model).predict_on_batch is keras.Model.predict_on_batch
        and type(model).make_predict_function is keras.Model.make_predict_function
        and model.built
        and model.jit_compile
        and not model.run_eagerly
        and internals.has_its_state(model)
        and keras.distribution.distribution() is None
        and not keras.config.is_nnx_enabled()
    )


def _step(model: keras.Model, state: Any, data: Any) -> tuple[Any, dict[int, Tensor]]:
    """The outputs, and by index the values that the step has changed."""
    outputs, after = model.predict_step(state, data)
    return outputs, {i: new for i, (new, old) in enumerate(zip(after, state[1])) if new is not old}
