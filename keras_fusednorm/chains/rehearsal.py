"""Calls a model as training would, but on placeholders, so that the rules write their report."""

import inspect
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.chains import marks, report
from keras_fusednorm.engines.override import kernels

_BATCH, _FREE_SIZE = 2, 64  # For the sizes that a model leaves open.


def rehearse(model: keras.Layer, example: Any, found: report.Report) -> None:
    """A model that cannot be called so is rehearsed part by part, unless there is an example."""
    if example is not None:
        _call(model, keras.tree.map_structure(_placeholder, example), found)
        return
    inputs = _own_inputs(model) if marks.mark_of(model) else None
    if inputs is not None:
        try:
            _call(model, inputs, found)
            return
        except Exception:  # Its `call` may need other arguments, or true values.
            found.unrehearsed.add(id(model))
    for child in internals.sublayers(model):
        rehearse(child, None, found)


def _call(model: keras.Layer, inputs: Any, found: report.Report) -> None:
    # `fit` tells a model that it trains only if its `call` has that argument.
    is_told = "training" in inspect.signature(model.call).parameters
    options = {"training": True} if is_told or not isinstance(model, keras.Model) else {}

    class Training(keras.Operation):
        def call(self, x: Any) -> Any:
            model(x, **options)
            return x

    # The rules choose their engines as if for a real step, and plain ops stand in for those.
    with report.rehearsing(found), kernels(False):
        Training(name="rehearsal").compute_output_spec(inputs)


def _own_inputs(model: keras.Layer) -> Any:
    graph = internals.functional_of(model) if isinstance(model, keras.Sequential) else model
    if isinstance(graph, keras.Function):
        return keras.tree.map_structure(_placeholder, internals.inputs_of(graph))
    shapes = next(iter(internals.build_shapes(model).values()), None)
    if not model.built or shapes is None:
        return None
    return keras.tree.map_shape_structure(lambda shape: _sized(shape, model.input_dtype), shapes)


def _placeholder(x: Any) -> keras.KerasTensor:
    dtype = keras.backend.standardize_dtype(x.dtype)
    is_narrowed = dtype == "float64" and not isinstance(x, keras.KerasTensor)
    return _sized(x.shape, keras.config.floatx() if is_narrowed else dtype)


def _sized(shape: Any, dtype: str) -> keras.KerasTensor:
    sizes = [size or (_FREE_SIZE if axis else _BATCH) for axis, size in enumerate(shape)]
    return keras.KerasTensor(sizes, dtype)
