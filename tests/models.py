"""Holds a rewritten or an accelerated model to what the stock one does."""

import keras

import keras_fusednorm as kf
from keras_fusednorm.walking import walk
from tests.helpers import assert_close, joined, scramble, wide, with_gradients


def step_of(model, x, training, run=lambda function: function(), **kwargs):
    """The outputs, every gradient, and the state afterwards. The model is left as it was."""
    state = model.non_trainable_variables
    before = [variable.numpy() for variable in state]
    inputs, fixed = ([x], []) if "float" in str(x.dtype) else ([], [x])

    def call(*given):
        return joined(model(*given, *fixed, training=training, **kwargs))

    results = run(lambda: with_gradients(call, inputs, model.trainable_weights))
    results += [wide(weight) for weight in model.non_trainable_weights]
    for variable, value in zip(state, before):
        variable.assign(value)
    return results


def assert_accelerates(
    model,
    x,
    training=True,
    run=lambda function: function(),
    engine="auto",
    tolerance=1e-4,
    **kwargs,
):
    expected = step_of(model, x, training, **kwargs)
    assert kf.accelerate(model, engine) is model
    assert_close(step_of(model, x, training, run, **kwargs), expected, tolerance)


def all_stock(model):
    return all(type(layer).__module__.startswith("keras.") for _, layer in walk(model))


def functional(body, shape=(3,), dtype=None):
    x = keras.Input(shape, dtype=dtype)
    return scramble(keras.Model(x, body(x)))


def rows_of(model):
    """Those of `explain`, but for the layers whose engine goes by size."""
    layers = keras.layers
    by_size = (layers.Conv2D, layers.MaxPooling2D, layers.AveragePooling2D)
    by_size += (layers.Dense, layers.EinsumDense)
    paths = {path for path, layer in walk(model) if type(layer) in by_size}
    return [row for row in kf.explain(model).rows if row.layer not in paths]


def engines_of(model):
    return {row.engine for row in rows_of(model)}
