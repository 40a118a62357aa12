"""Plans a Functional model's graph, and runs it.

The graph tells how many layers read a value, and that no user code sees it. So here any step can
wait for the layers after it. What Keras's own code returns is known only once it has run, so each
plan covers one *stretch* of the graph, which ends with such a call.
"""

import collections
import functools
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.chains import binding, rules
from keras_fusednorm.chains.in_code import Scope
from keras_fusednorm.chains.rule import Call, Circumstances, Declined, Value
from keras_fusednorm.chains.steps import Chain, Step, Visit
from keras_fusednorm.ops import arguments
from keras_fusednorm.plans.executor import execute
from keras_fusednorm.plans.keeping import Plans
from keras_fusednorm.plans.plan import Action, Outline, Plan, Slot
from keras_fusednorm.plans.planner import Planner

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
_WRAP = Slot()  # It holds the function through which the model calls each of its nodes.


class _Position(NamedTuple):
    """Where a stretch begins."""

    node: int
    symbols: list[keras.KerasTensor]  # Those whose tensors have just been made.
    chains: dict[int, Chain]  # By the `id` of each other symbol that is still to be read.


class Graph:
    """What a model's graph tells before it runs. Symbolic tensors go by their `id`."""

    def __init__(self, model: keras.Model) -> None:
        self.nodes, self.outputs = internals.nodes(model), internals.outputs_of(model)
        self.readers = collections.Counter(id(x) for node in self.nodes for x in node.input_tensors)
        self.readers.update(map(id, tree.flatten(self.outputs)))
        self.last_reader = {
            id(x): i for i, node in enumerate(self.nodes) for x in node.input_tensors
        }
        self.last_reader |= dict.fromkeys(map(id, tree.flatten(self.outputs)), len(self.nodes))
        # Somebody may take a gradient at these, so no other tensor may stand in for one.
        self.seen = set(map(id, tree.flatten(self.outputs)))
        for node in self.nodes:
            if not _is_self_contained(node.operation) and not rules.of(node.operation):
                self.seen.update(map(id, node.input_tensors))
        calls = collections.Counter(id(node.operation) for node in self.nodes)
        self.shared_layers = {key for key, count in calls.items() if count > 1}
        self._start = _Position(0, tree.flatten(internals.inputs_of(model)), {})
        self._plans = Plans(len(self.nodes))

    def run(self, scope: Scope, inputs: Any, wrap: Any) -> Any:
        # Either of these has to see every layer's own call.
        is_laid_out = isinstance(
            keras.distribution.distribution(), keras.distribution.ModelParallel
        )
        calls_all = is_laid_out or backend.watches_every_layer()
        tensors, plan, results = {_WRAP: wrap}, None, inputs
        while plan is None or plan.rest:
            results = [results] if backend.is_dense(results) else tree.flatten(results)
            results = [scope.tensor_of(result) for result in results]
            circumstances = scope.circumstances(internals.training_flag_of(None, wrap), True)
            given = tuple(map(Outline.of, results)), circumstances, calls_all
            stretch = functools.partial(_Stretch, self, plan.rest if plan else self._start, wrap)
            plan = self._plans.get((plan, given), lambda: stretch(*given).plan())  # noqa: B023
            tensors.update(zip(plan.inputs, results))
            del results
            execute(plan.actions, tensors)
            assert plan.result is not None
            results = tensors.pop(plan.result)
        return results


class _Stretch:
    def __init__(
        self,
        graph: Graph,
        start: _Position,
        wrap: Any,
        outlines: tuple[Outline, ...],
        circumstances: Circumstances,
        calls_all: bool,
    ) -> None:
        self._graph, self._first, self._wrap = graph, start.node, wrap
        self._circumstances, self._calls_all = circumstances, calls_all
        self._planner = Planner(bool(circumstances.training))
        self._inputs = [Slot(outline) for outline in outlines]
        self._layers: list[keras.Layer] = []
        self._values: dict[int, Value] = {}
        chains = {id(symbol): Chain(slot) for symbol, slot in zip(start.symbols, self._inputs)}
        for key, chain in (start.chains | chains).items():
            self._keep(key, chain)

    def plan(self) -> Plan:
        for index, node in enumerate(self._graph.nodes[self._first :], self._first):
            chain = self._result_of(node)
            last_reader = self._graph.last_reader
            self._values = {k: v for k, v in self._values.items() if last_reader.get(k, 0) > index}
            if chain.source.outline is None:
                chains = {key: value.chain for key, value in self._values.items()}
                return self._closed(chain.source, _Position(index + 1, node.outputs, chains))
            self._keep(id(node.outputs[0]), chain)
        outputs = self._graph.outputs
        slots = [self._values[id(symbol)].slot() for symbol in tree.flatten(outputs)]
        packed = self._planner.function(lambda *ys: tree.pack_sequence_as(outputs, ys), slots)
        return self._closed(packed, None)

    def _closed(self, result: Slot, rest: _Position | None) -> Plan:
        waiting = [slot for chain in (rest.chains.values() if rest else ()) for slot in chain.slots]
        actions = self._planner.closed([_WRAP, result, *waiting])
        return Plan(actions, self._inputs, result, self._layers, rest)

    def _keep(self, key: int, chain: Chain) -> None:
        value = self._values[key] = Value(self._planner, chain, self._graph.readers[key] > 1)
        if value.is_shared and key in self._graph.seen:
            value.slot()
            value.is_fixed = True

    def _result_of(self, node: Any) -> Chain:
        operation, rule = node.operation, rules.of(node.operation)
        is_layer = isinstance(operation, keras.Layer)
        if id(operation) in self._graph.shared_layers:
            self._finish_earlier_calls(operation)
        if is_layer and (rule or type(operation).__module__.startswith(_SELF_CONTAINED)):
            self._layers.append(operation)
        has_rule = rule is not None and rule.method == "call"
        if self._calls_all or not (has_rule or (is_layer and _is_self_contained(operation))):
            return self._by_keras(node, "")

        args, kwargs = node.arguments.fill_in(self._values)
        inputs, options = binding.split(operation, "call", args, kwargs)
        if why := _why_keras_calls(operation, [self._values[id(x)] for x in node.input_tensors]):
            return self._by_keras(node, why)
        training = options.pop("training", None)
        is_positional = training is not None and "training" not in kwargs
        training = training if is_positional else self._training_flag(node)
        if options.pop("mask", None) is not None or not isinstance(training, bool | None):
            return self._by_keras(node, "it is given a mask, or a tensor as its `training`")
        circumstances = self._circumstances._replace(training=training)
        call, why = Call(self._planner, operation, inputs, options, circumstances), ""
        try:
            if rule and has_rule:
                return rule.attempt(call)
        except Declined as declined:
            why = str(declined)
        if not is_layer or not _is_self_contained(operation):
            return self._by_keras(node, why)

        # Keras would add nothing to this layer's `call`, and takes longer than a small layer does.
        method = type(operation).call
        if training is not None and not is_positional and "training" in binding.parameters(method):
            kwargs = {**kwargs, "training": training}
        function, slots = binding.deferred(functools.partial(method, operation), args, kwargs)
        steps = (Step(visit=call.visit),)
        return Chain(self._planner.function(function, slots, None, operation, steps=steps, why=why))

    def _training_flag(self, node: Any) -> Any:
        """In Keras, a flag that one node is given also stands for the nodes after it."""
        before = internals.training_flag({})
        training = internals.training_flag_of(node, self._wrap)
        if internals.training_flag({}) is not before:
            work = functools.partial(_set_training_flag, internals.training_flag({}))
            self._planner.actions.append(Action(work, (), ()))
        return training

    def _by_keras(self, node: Any, why: str) -> Chain:
        # Code that is not known may change a tensor, or a weight, that a waiting step will read.
        for value in () if _is_self_contained(node.operation) else self._values.values():
            value.slot()
        keys = [id(x) for x in node.input_tensors]
        slots = [self._values[key].slot() for key in keys]

        def call(wrap: Any, *tensors: Any) -> Any:
            return internals.call_node(node, dict(zip(keys, tensors)), wrap)

        # A layer's hook tells `explain` its shapes.
        shapes = () if isinstance(node.operation, keras.Layer) else [x.outline.shape for x in slots]
        steps = (Step(visit=Visit(node.operation, tuple(shapes))),)
        return Chain(self._planner.function(call, [_WRAP, *slots], steps=steps, why=why))

    def _finish_earlier_calls(self, layer: keras.Layer) -> None:
        """A norm has to move its averages for one call before the next call reads them."""
        for value in self._values.values():
            steps = [each for s in value.chain.steps for each in (s, *getattr(s, "before", ()))]
            if any(step.visit.operation is layer for step in steps):
                value.slot()


def _set_training_flag(training: Any) -> tuple[()]:
    internals.training_flag({"training": training})
    return ()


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


def _why_keras_calls(operation: Any, inputs: list[Value]) -> str | None:
    """What Keras would do for this call, beside running the operation's `call`."""
    if internals.is_rematerialized(operation):
        return "it is rematerialized"
    if any(value.has_mask for value in inputs):
        return "it is given a mask"
    if not isinstance(operation, keras.Layer):
        return None
    if type(operation).__call__ is not keras.Layer.__call__:
        return "it has a call of its own"
    if operation.quantization_mode:
        return "it is quantized"
    if operation.activity_regularizer or internals.is_watched(operation):
        return "its own output is looked at"
    if isinstance(operation, keras.layers.Embedding) or not operation.built:
        return "Keras has to prepare its call"
    if not internals.accepts(operation, keras.KerasTensor(inputs[0].shape)):
        return "its input has the wrong shape"
    dtypes = {value.dtype for value in inputs}
    is_own_dtype = dtypes == {operation.compute_dtype} and dtypes <= {*arguments.FLOATS}
    return None if is_own_dtype else "it computes in another dtype"
