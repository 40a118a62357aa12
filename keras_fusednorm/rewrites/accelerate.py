"""`accelerate`: a model keeps its stock layers, and the ops compute them."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import backend
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.rewrites import computing, declared, hooks, kinds, running
from keras_fusednorm.rewrites.graph import Graph, check_model, walk
from keras_fusednorm.rewrites.survey import Survey

Model = TypeVar("Model", bound=keras.Layer)
Method = Callable[..., Any]

# Keras builds a subclassed model in its first calls. This many of them look for new layers.
_LOOKS = 3


def accelerate(model: Model, engine: str = "auto", enabled: bool = True) -> Model:
    """Makes a model faster in place, and changes nothing else about it.

    Its layers, weights, config and compile state stay stock. Its norms, depthwise convolutions and
    recurrent layers are computed by this package's kernels, each together with the layers around it
    where that is exact. `explain` tells what runs where. Nothing of this is saved, so call it again
    on a model that you load.

    Args:
        model: A Keras model, or a layer. It need not be built.
        engine: "auto", or the name of an engine.
        enabled: False undoes it.

    Returns:
        The same model.
    """
    check_model(model)
    engines.check_name(engine)
    if enabled:
        engines.select(engine, engines.Request("batch_norm", "float32"))  # Raises if it is missing.
        owner = vars(model).setdefault(hooks.MARK, hooks.Mark())
        owner.own_engine, owner.looks_left = engine, _LOOKS
        _install(model, owner, engine)
    elif owner := hooks.mark_of(model):
        owner.own_engine = None
        for _, layer in list(walk(model)):
            for part in filter(None, (internals.functional_of(layer), layer)):
                hooks.disown(part, owner)
    for _, layer in walk(model):
        if isinstance(layer, keras.Model):
            internals.forget_traces(layer)
    return model


def _install(model: keras.Layer, owner: hooks.Mark, engine: str) -> None:
    survey = Survey(model)
    marks = [hooks.own(layer, owner, engine) for _, layer in survey.layers]
    for (_, layer), mark in zip(survey.layers, marks):
        op = None if isinstance(layer, HasEngine) else kinds.op_of(layer)
        if declaration := declared.declaration_of(layer):
            problem = declared.mismatch(layer, declaration)
            mark.why_stock = problem and f"it is declared an RMS norm, but {problem}"
        if op in kinds.RECURRENT:
            hooks.install(layer, "inner_loop", _recur)
        if op and op not in kinds.RECURRENT:
            hooks.install(layer, "call", _compute)
        elif layer is model or isinstance(layer, keras.Sequential):
            hooks.install(layer, "call", _enter(model, owner))

        functional = (
            internals.functional_of(layer) if isinstance(layer, keras.Sequential) else layer
        )
        if isinstance(functional, keras.Function) and hasattr(functional, internals.RUN_GRAPH):
            graph = survey.graphs.get(id(layer)) or Graph(layer)
            hooks.own(functional, owner, engine).schedule = running.Schedule(graph, survey)
            hooks.install(functional, internals.RUN_GRAPH, _run_graph)
    if all(layer.built for _, layer in survey.layers):
        owner.looks_left = 0


def _enter(model: keras.Layer, owner: hooks.Mark) -> Method:
    def call(engine: str, layer: keras.Layer, stock: Method, *args: Any, **kwargs: Any) -> Any:
        functional = internals.functional_of(layer)
        rebuilt = functional is not None and not hooks.mark_of(functional)
        own = hooks.mark_of(layer)
        root, mark = (layer, own) if own and own.own_engine else (model, owner)
        if mark.own_engine and (rebuilt or (layer is root and mark.looks_left)):
            mark.looks_left = max(mark.looks_left - 1, 0)
            _install(root, mark, mark.own_engine)
        return stock(*args, **kwargs)

    return call


@backend.untraced
def _run_graph(
    engine: str, model: keras.Model, stock: Method, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    symbolic = any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(inputs))
    if symbolic or len(args) > 1 or kwargs.get("call_fn"):  # Keras infers shapes, or clones.
        return stock(inputs, *args, **kwargs)
    wrap = args[0] if args else kwargs.get("operation_fn", lambda operation: operation)
    return running.Run(engine, wrap).outputs(vars(model)[hooks.MARK].schedule, inputs)


def _compute(name: str, layer: keras.Layer, stock: Method, *args: Any, **kwargs: Any) -> Any:
    """A norm or a convolution by itself."""
    options = dict(zip(("x", "training", "mask"), args)) | kwargs
    x, op = options.get("x", options.get("inputs")), kinds.op_of(layer)
    declared_more = declared.declaration_of(layer) and len(options) > 1
    training = options.get("training") if op == "batch_norm" else internals.training_flag({})
    engine = computing.engine_for(name, layer, x, training)
    if engine is None or declared_more or vars(layer)[hooks.MARK].why_stock:
        return stock(*args, **kwargs)
    if op == kinds.CONVOLUTION:
        return computing.convolution(engine, layer, x)
    if op in kinds.ROW_NORMS:
        return computing.row_norm(name, layer, x)
    return computing.norm(name, layer, x, training, options.get("mask"))


def _recur(
    name: str,
    layer: keras.Layer,
    stock: Method,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    engine = computing.engine_for(name, layer, sequences, training)
    # Unrolled and read backwards, Keras zeroes other steps than the masked ones.
    quirk = mask is not None and layer.unroll and layer.go_backwards and layer.zero_output_for_mask
    if engine is None or quirk or len(sequences.shape) != 3:
        return stock(sequences, initial_state, mask, training)
    return computing.inner_loop(engine, layer, sequences, initial_state, mask, training)
