"""Puts the methods on a model's layers through which their calls reach the rules."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.chains import in_graphs, marks, rules
from keras_fusednorm.chains.in_code import Scope
from keras_fusednorm.chains.walking import walk
from keras_fusednorm.errors import SlowEngineWarning

_this_thread = threading.local()


def why_none() -> str | None:
    """Why no model can be accelerated in this process."""
    return backend.why_only_stock or internals.WHY_NO_CHAINS


def install(model: keras.Layer, owners: dict[object, marks.Choices]) -> None:
    for layer in parts(model):
        mark = marks.own(layer, owners)
        mark.children = internals.children_stamp(layer)
        rule = rules.of(layer) or rules.might_cover(layer)
        if rule and layer.built:
            rule.why_stock(layer)  # A check that has to compute is best made outside any trace.
        if rule and rule.method != "call" and hasattr(layer, rule.method):
            marks.put(layer, rule.method, _hook)
        is_stock_leaf = not mark.children and type(layer).__module__.startswith("keras.")
        if rule or layer is model or not is_stock_leaf or backend.shows_ops_afterwards:
            marks.put(layer, "call", _hook)
        if isinstance(layer, keras.Function) and hasattr(layer, internals.RUN_GRAPH):
            mark.plan = mark.plan or in_graphs.Plan(layer)
            marks.put(layer, internals.RUN_GRAPH, _hook)


def refresh(layer: keras.Layer) -> None:
    """Covers the layers that have been added to this one since it was last looked at."""
    mark = marks.mark_of(layer)
    if mark and mark.children != internals.children_stamp(layer):
        install(layer, dict(mark.owners))


def parts(model: keras.Layer) -> Iterator[keras.Layer]:
    for _, layer in walk(model):
        if not isinstance(layer, keras.layers.InputLayer):
            yield from filter(
                lambda part: part is not None, (layer, internals.functional_of(layer))
            )


def _hook(layer: keras.Layer, name: str) -> Callable[..., Any]:
    mark = getattr(layer, marks.MARK)

    @functools.wraps(getattr(layer, name))
    def hook(*args: Any, **kwargs: Any) -> Any:
        stock = getattr(type(layer), name)
        outer = getattr(_this_thread, "scope", None)
        choices = mark.own_choices or (
            outer.choices if outer else marks.choices_at_entry(layer, mark)
        )
        if choices is None or not mark.owners:
            return stock(layer, *args, **kwargs)
        refresh(layer)
        scope = _this_thread.scope = outer or _open(layer, choices)
        choices, scope.choices = scope.choices, choices
        try:
            y = _dispatch(scope, layer, name, args, kwargs)
            return y if outer else scope.finished(y)
        finally:
            _this_thread.scope, scope.choices = outer, choices
            if not outer:
                scope.close()

    return hook


@backend.untraced
def _open(layer: keras.Layer, choices: marks.Choices) -> Scope:
    return Scope(layer, choices)


@backend.untraced
def _dispatch(scope: Scope, layer: keras.Layer, name: str, args: Any, kwargs: Any) -> Any:
    stock = getattr(type(layer), name)
    if name == internals.RUN_GRAPH:
        return _run_graph(scope, layer, functools.partial(stock, layer), *args, **kwargs)
    rule = rules.of(layer)
    if rule and rule.method == name and not (args and scope.passes_by(rule, layer, args[0])):
        return scope.call(rule, layer, args, kwargs)
    if (
        scope.sees_ops
        and not internals.sublayers(layer)
        and type(layer).__module__.startswith("keras.")
    ):
        args, kwargs = scope.finished((args, kwargs))
    return stock(layer, *args, **kwargs)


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
    return in_graphs.Run(getattr(model, marks.MARK).plan, scope, wrap).outputs(inputs)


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
