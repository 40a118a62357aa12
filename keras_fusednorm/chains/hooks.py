"""Puts the methods on a model's layers through which their calls reach the rules."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.chains import binding, in_graphs, marks, rules
from keras_fusednorm.chains.in_code import Scope
from keras_fusednorm.chains.steps import Step, Visit
from keras_fusednorm.engines import rehearsal
from keras_fusednorm.errors import SlowEngineWarning
from keras_fusednorm.plans import keeping
from keras_fusednorm.plans.executor import written_down
from keras_fusednorm.plans.plan import Action
from keras_fusednorm.walking import walk

_this_thread = threading.local()


def why_none() -> str | None:
    """Why no model can be accelerated in this process."""
    return backend.why_only_stock or internals.WHY_NO_CHAINS


def install(model: keras.Layer, owners: dict[object, marks.Choices | None]) -> None:
    keeping.outdate_all()
    for layer in _parts(model):
        mark = marks.own(layer, owners)
        mark.children, mark.classes = internals.children_stamp(layer), None
        rule = rules.of(layer) or rules.might_cover(layer)
        if rule and layer.built:
            rule.why_stock(layer)  # A check that has to compute is best made outside any trace.
        if rule and rule.method != "call" and hasattr(layer, rule.method):
            _put(layer, rule.method)
        is_light = _is_stock_leaf(layer) and layer.built and not layer.weights
        if rule or layer is model or not is_light or backend.shows_ops_afterwards:
            _put(layer, "call")
        if isinstance(layer, keras.Function) and hasattr(layer, internals.RUN_GRAPH):
            mark.graph = mark.graph or in_graphs.Graph(layer)
            _put(layer, internals.RUN_GRAPH)


def uninstall(model: keras.Layer, token: object) -> None:
    keeping.outdate_all()
    for layer in list(_parts(model)):
        marks.disown(layer, token)


def refresh(layer: keras.Layer) -> None:
    """Covers the layers that have been added to this one since it was last looked at."""
    mark = marks.mark_of(layer)
    if mark and mark.children != internals.children_stamp(layer):
        install(layer, dict(mark.owners))


def _parts(model: keras.Layer) -> Iterator[keras.Layer]:
    for _, layer in walk(model):
        if not isinstance(layer, keras.layers.InputLayer):
            yield from filter(
                lambda part: part is not None, (layer, internals.functional_of(layer))
            )


def _is_stock_leaf(layer: keras.Layer) -> bool:
    return not internals.sublayers(layer) and type(layer).__module__.startswith("keras.")


def _put(layer: keras.Layer, name: str) -> None:
    marks.put(layer, name, functools.partial(_hook, name=name))


def _hook(layer: keras.Layer, name: str) -> Callable[..., Any]:
    mark = getattr(layer, marks.MARK)

    @functools.wraps(getattr(layer, name))
    def hook(*args: Any, **kwargs: Any) -> Any:
        outer = getattr(_this_thread, "scope", None)
        choices = mark.own_choices or (
            outer.choices if outer else marks.choices_at_entry(layer, mark)
        )
        if rehearsed := rehearsal.current():
            choices = choices or rehearsed.choices
        if choices is None or not mark.owners:
            return _stock(layer, name, args, kwargs)
        refresh(layer)
        scope = _this_thread.scope = outer or _open(layer, choices)
        choices, scope.choices = scope.choices, choices
        try:
            y = _dispatch(scope, layer, name, args, kwargs)
            return y if outer else binding.mapped(scope.tensor_of, y)
        finally:
            _this_thread.scope, scope.choices = outer, choices
            if not outer:
                scope.notes.close()

    return hook


@backend.untraced
def _open(layer: keras.Layer, choices: marks.Choices) -> Scope:
    return Scope(layer, choices)


def _stock(layer: keras.Layer, name: str, args: Any, kwargs: Any) -> Any:
    method = getattr(type(layer), name)
    if name == internals.RUN_GRAPH or not rehearsal.current():
        return method(layer, *args, **kwargs)
    tensors = filter(backend.is_dense, keras.tree.flatten([args, list(kwargs.values())]))
    visit = Visit(layer, tuple(tuple(x.shape) for x in tensors))
    rule = rules.of(layer)
    # A layer's arithmetic counts at the method that its rule stands in for.
    visit = visit if name == (rule.method if rule else "call") else Visit(layer)
    with written_down(Action(method, (), (), (Step(visit=visit),))):
        return method(layer, *args, **kwargs)


@backend.untraced
def _dispatch(scope: Scope, layer: keras.Layer, name: str, args: Any, kwargs: Any) -> Any:
    if name == internals.RUN_GRAPH:
        stock = functools.partial(getattr(type(layer), name), layer)
        return _run_graph(scope, layer, stock, *args, **kwargs)
    rule = rules.of(layer)
    if rule and rule.method == name:
        return scope.call(rule, layer, args, kwargs)
    if not type(layer).__module__.startswith("keras."):
        with scope.notes.showing_ops():
            return _stock(layer, name, args, kwargs)
    if scope.notes.looks_back and _is_stock_leaf(layer):
        args, kwargs = binding.mapped(scope.tensor_of, (args, kwargs))
    return _stock(layer, name, args, kwargs)


def _run_graph(
    scope: Scope,
    model: keras.Model,
    stock: Callable[..., Any],
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    symbolic = any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(inputs))
    # Keras may be inferring shapes, or cloning.
    if symbolic or len(args) > 1 or kwargs.get("call_fn") or not _knows_training_flag():
        return stock(inputs, *args, **kwargs)
    wrap = args[0] if args else kwargs.get("operation_fn", lambda operation: operation)
    return getattr(model, marks.MARK).graph.run(scope, inputs, wrap)


def _knows_training_flag() -> bool:
    """A rule that stands in for Keras's call has to learn from Keras whether it trains."""
    if internals.outermost_layer() is not None:
        return True
    if not internals.shows_call_context():
        message = (
            "This release of Keras does not show whether a call trains, so keras_fusednorm lets it "
            "call each layer by itself. Upgrade keras_fusednorm."
        )
        warnings.warn(message, SlowEngineWarning, stacklevel=2)
    return False
