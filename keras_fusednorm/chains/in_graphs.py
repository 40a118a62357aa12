"""Applies the rules along a Functional model's graph.

The graph tells how many layers read a value, and that no user code sees it. So here a pending value
needs no tensor at all, a convolution can wait too, and the ops of `keras.ops` have their rules.
"""

import collections
from typing import Any

import keras
from keras import tree

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.chains import binding, report, rules
from keras_fusednorm.chains.in_code import Scope
from keras_fusednorm.chains.pending import Pending, Value
from keras_fusednorm.chains.rule import Call, Declined

# The operations in these modules are known to run no code of the user's, and to change no input.
_SELF_CONTAINED = (
    *(f"keras.src.ops.{name}" for name in ("numpy", "nn", "math", "image")),
    *(
        f"keras.src.layers.{name}"
        for name in (
            "activations", "convolutional", "core.dense", "core.einsum_dense", "core.embedding",
            "merging", "normalization", "pooling", "regularization", "reshaping",
        )
    ),
    "keras.src.activations",
    "keras_fusednorm.layers",
)  # fmt: skip


class Plan:
    """What a graph tells before it runs. Symbolic tensors go by their `id`."""

    def __init__(self, model: keras.Model) -> None:
        self.nodes = internals.nodes(model)
        self.inputs = tree.flatten(internals.inputs_of(model))
        self.outputs = internals.outputs_of(model)
        self.readers = collections.Counter(id(x) for node in self.nodes for x in node.input_tensors)
        self.readers.update(map(id, tree.flatten(self.outputs)))
        # Somebody may take a gradient at these, so no other tensor may stand in for one.
        self.seen = set(map(id, tree.flatten(self.outputs)))
        for node in self.nodes:
            if not _is_self_contained(node.operation) and not rules.of(node.operation):
                self.seen.update(map(id, node.input_tensors))
        calls = collections.Counter(id(node.operation) for node in self.nodes)
        self.shared_layers = {key for key, count in calls.items() if count > 1}


class Run:
    """One pass over a plan."""

    def __init__(self, plan: Plan, scope: Scope, wrap: Any) -> None:
        self._plan, self._scope, self._wrap = plan, scope, wrap
        self._values: dict[int, Any] = {}  # Those that are still to be read.
        self._readers_left = dict(plan.readers)
        # Either of these has to see every layer's own call.
        is_laid_out = isinstance(
            keras.distribution.distribution(), keras.distribution.ModelParallel
        )
        self._skips_calls = not is_laid_out and not backend.watches_every_layer()

    def outputs(self, inputs: Any) -> Any:
        try:
            return self._outputs(inputs)
        finally:
            # A value refers back to this pass, so its tensor would else wait for the collector.
            self._values.clear()

    def _outputs(self, inputs: Any) -> Any:
        for symbol, tensor in zip(self._plan.inputs, tree.flatten(inputs)):
            self._keep(symbol, tensor)
        for node in self._plan.nodes:
            if id(node.operation) in self._plan.shared_layers:
                self._finish_earlier_calls(node.operation)
            given = self._read(node)
            result = self._by_rule(node, given) if self._skips_calls else Declined()
            if isinstance(result, Declined):
                self._finish_before(node.operation)
                result = _by_keras(node, given, self._wrap)
            is_single = isinstance(result, Pending) or backend.is_dense(result)
            results = [result] if is_single else tree.flatten(result)
            for symbol, each in zip(node.outputs, results):
                self._keep(symbol, each)
        return tree.map_structure(
            lambda x: binding.finished(self._values[id(x)]), self._plan.outputs
        )

    def _read(self, node: Any) -> dict[int, Any]:
        """A node's inputs. The pass lets go of each that has no more readers."""
        given = {id(x): self._values[id(x)] for x in node.input_tensors}
        for key in map(id, node.input_tensors):
            self._readers_left[key] -= 1
            if self._readers_left[key] == 0:
                del self._values[key]
        return given

    def _waiting(self) -> list[Value]:
        values = self._values.values()
        return [each for each in values if isinstance(each, Value) and not each.unfinished.is_plain]

    def _finish_earlier_calls(self, layer: keras.Layer) -> None:
        """A norm has to move its averages for one call before the next call reads them."""
        for value in self._waiting():
            if any(norm.layer is layer for norm in value.unfinished.norms):
                value.tensor()

    def _finish_before(self, operation: Any) -> None:
        """Code that is not known may change a tensor, or a weight, that waiting work will read."""
        if (waiting := self._waiting()) and not _is_self_contained(operation):
            for value in waiting:
                value.tensor()

    def _keep(self, symbol: keras.KerasTensor, result: Any) -> None:
        readers = self._plan.readers[id(symbol)]
        value = Value(result) if isinstance(result, Pending) else self._scope.value_of(result)
        if isinstance(value, Value):
            value.is_shared = readers > 1
            if value.is_shared and value.unfinished.norm and value.unfinished.is_open:
                report.note(value.unfinished.parts, "its value has a second consumer")
            if value.is_shared and id(symbol) in self._plan.seen:
                value = _Seen.of(value.tensor())
        self._values[id(symbol)] = value

    def _by_rule(self, node: Any, given: dict[int, Any]) -> Any:
        operation = node.operation
        rule = rules.of(operation)
        if rule is None or rule.method != "call":
            return Declined()
        if self._scope.passes_by(rule, operation, node.input_tensors[0]):
            return Declined()
        if why := _why_keras_calls(operation):
            return _left(node, given, why)
        args, kwargs = node.arguments.fill_in(given)
        inputs, options = binding.split(operation, rule.method, args, kwargs)
        if options.get("mask") is not None or any(value.has_mask for value in inputs):
            return _left(node, given, "it is given a mask")
        options.pop("mask", None)
        training = options.pop("training", None)
        if training is None or "training" in kwargs:
            training = internals.training_flag_of(node, self._wrap)

        def stock(_: Any) -> Any:
            return _by_keras(node, given, self._wrap)

        scope = self._scope
        call = Call(operation, inputs, options, training, scope.choices, stock, scope.has)
        if inputs and all(x.is_dense_float for x in inputs) and not call.is_in_own_dtype():
            return _left(node, given, "it computes in another dtype")
        return rule.attempt(call)


def _left(node: Any, given: dict[int, Any], why: str) -> Declined:
    """Keras has to call this node, so the chains that lead to it end here."""
    for value in given.values():
        if isinstance(value, Value):
            report.note(value.unfinished.parts, f"{node.operation.name} is left: {why}")
    return Declined(why)


def _by_keras(node: Any, given: dict[int, Any], wrap: Any) -> Any:
    tensors = {key: binding.finished(value) for key, value in given.items()}
    return internals.call_node(node, tensors, wrap)


def _is_self_contained(operation: Any) -> bool:
    if not type(operation).__module__.startswith(_SELF_CONTAINED):
        return False
    if not isinstance(operation, keras.Layer):
        return True
    activation = getattr(operation, "activation", None) or keras.activations.linear
    return (
        getattr(activation, "__module__", "").startswith("keras.")
        and not internals.sublayers(operation)
        and not internals.is_more_than_its_call(operation)
    )


class _Seen(Value):
    def resolve(self, tensor: Any) -> None:
        """No other tensor may take its place."""


def _why_keras_calls(operation: Any) -> str | None:
    """Why Keras has to call it, even though a rule could say what it computes."""
    if internals.is_rematerialized(operation):
        return "it is rematerialized"
    if not isinstance(operation, keras.Layer):
        return None
    if type(operation).__call__ is not keras.Layer.__call__:
        return "it has a call of its own"
    if operation.activity_regularizer or internals.is_watched(operation):
        return "its own output is looked at"
    return None
