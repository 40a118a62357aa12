"""Calls a model as training would, but on placeholders, and collects the actions of its plans."""

import inspect
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.chains import hooks, marks
from keras_fusednorm.engines.rehearsal import Rehearsal, rehearsing
from keras_fusednorm.walking import walk

_BATCH, _FREE_SIZE = 2, 64  # For the sizes that a model leaves open.


class _Arguments(dict[str, Any]):
    """Several inputs by name, as an attention layer takes them."""


def rehearse(
    model: keras.Layer, example: Any, choices: marks.Choices | None = None
) -> tuple[Rehearsal, set[int]]:
    """Also gives the `id` of each layer that could not be called, with all that is in it."""
    is_compiled = getattr(model, "compiled", False) and bool(model.jit_compile)
    in_xla = is_compiled and backend.jit_excludes_kernels
    rehearsal = Rehearsal(backend.site()._replace(in_xla=in_xla), choices)
    for _, layer in walk(model):
        hooks.refresh(layer)
    token, failed = object(), set[int]()
    hooks.install(model, {token: None})  # A model that is not accelerated needs them too.
    try:
        with rehearsing(rehearsal):
            if example is None:
                _call_or_go_inside(model, rehearsal, failed)
            else:
                _call(model, keras.tree.map_structure(_placeholder, example))
    finally:
        hooks.uninstall(model, token)
    return rehearsal, failed


def _call_or_go_inside(model: keras.Layer, rehearsal: Rehearsal, failed: set[int]) -> None:
    count, inputs = len(rehearsal.actions), _own_inputs(model)
    if inputs is not None:
        try:
            return _call(model, inputs)
        except Exception:  # Its `call` may need other arguments, or true values.
            del rehearsal.actions[count:]
    failed.add(id(model))
    for child in internals.sublayers(model):
        _call_or_go_inside(child, rehearsal, failed)


def _call(model: keras.Layer, inputs: Any) -> None:
    # `fit` tells a model that it trains only if its `call` has that argument.
    is_told = "training" in inspect.signature(model.call).parameters
    options = {"training": True} if is_told or not isinstance(model, keras.Model) else {}

    class Training(keras.Operation):
        def call(self, x: Any) -> Any:
            model(**x, **options) if isinstance(inputs, _Arguments) else model(x, **options)
            return x

    Training(name="rehearsal").compute_output_spec(
        dict(inputs) if isinstance(inputs, _Arguments) else inputs
    )


def _own_inputs(model: keras.Layer) -> Any:
    graph = internals.functional_of(model) if isinstance(model, keras.Sequential) else model
    if isinstance(graph, keras.Function):
        return keras.tree.map_structure(_placeholder, internals.inputs_of(graph))
    shapes = internals.build_shapes(model)
    if not model.built or not shapes:
        return None
    found = {
        name.removesuffix("_shape"): keras.tree.map_shape_structure(
            lambda shape: _sized(shape, model.input_dtype), each
        )
        for name, each in shapes.items()
        if each is not None
    }
    return _Arguments(found) if len(found) > 1 else next(iter(found.values()), None)


def _placeholder(x: Any) -> keras.KerasTensor:
    dtype = keras.backend.standardize_dtype(x.dtype)
    is_narrowed = dtype == "float64" and not isinstance(x, keras.KerasTensor)
    return _sized(x.shape, keras.config.floatx() if is_narrowed else dtype)


def _sized(shape: Any, dtype: str) -> keras.KerasTensor:
    sizes = [size or (_FREE_SIZE if axis else _BATCH) for axis, size in enumerate(shape)]
    return keras.KerasTensor(sizes, dtype)
