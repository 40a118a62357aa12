"""Runs a Functional model's graph as Keras would, but each chain as one op where it can."""

from typing import Any

import keras
from keras import tree

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.activations import LINEAR
from keras_fusednorm.rewrites import computing, gates, hooks, kinds, matcher
from keras_fusednorm.rewrites.graph import Graph, Step
from keras_fusednorm.rewrites.matcher import Chain, ConvolutionChain, NormChain
from keras_fusednorm.rewrites.survey import Survey


class Schedule:
    """A graph's steps in Keras's order, with the chain, if any, that each belongs to."""

    def __init__(self, graph: Graph, survey: Survey) -> None:
        self.graph = graph
        self.chains = matcher.Matcher(graph, survey, in_place=True).chains()
        members = {id(step): c for c in self.chains if len(c.steps) > 1 for step in c.steps}
        self.entries = [(step, members.get(id(step))) for step in graph.steps]
        self.in_gates = {id(step) for step in gates.steps(graph)}


class Run:
    """One pass over a schedule."""

    def __init__(self, engine: str, wrap: Any) -> None:
        self._engine, self._wrap = engine, wrap
        self._values: dict[int, Any] = {}  # By the `id` of each symbolic tensor.
        self._training: dict[int, Any] = {}  # By the `id` of each step that is put off.

    def outputs(self, schedule: Schedule, inputs: Any) -> Any:
        graph = schedule.graph
        self._values.update(zip(map(id, tree.flatten(graph.inputs)), tree.flatten(inputs)))
        for step, chain in schedule.entries:
            if chain is None:
                if id(step) not in schedule.in_gates or not self._gate(step):
                    self._call(step)
                continue
            self._training[id(step)] = internals.training_flag_of(step.node, self._wrap)
            # A sum may have other readers, so its chain cannot wait for the norm's turn.
            if step is chain.steps[0 if isinstance(chain, NormChain) and chain.adds_first else -1]:
                self._run(chain)
        return tree.pack_sequence_as(
            graph.outputs, [self._values[id(t)] for t in tree.flatten(graph.outputs)]
        )

    def _call(self, step: Step) -> None:
        if id(step) in self._training and isinstance(
            step.operation, keras.layers.BatchNormalization
        ):
            with internals.keeping_training_flag():
                results = internals.call_node(
                    step.node, self._values, self._wrap, training=self._training[id(step)]
                )
        else:
            results = internals.call_node(step.node, self._values, self._wrap)
        self._values.update(zip(map(id, step.outputs), tree.flatten(results)))

    def _run(self, part: Chain | Step) -> None:
        if isinstance(part, Step):
            self._call(part)
        elif isinstance(part, ConvolutionChain):
            for piece in () if self._convolve(part) else part.parts:
                self._run(piece)
        elif not (part.absorbed and self._normalize(part)):
            for step in part.steps:
                self._call(step)

    def _normalize(self, chain: NormChain) -> bool:
        layer, first = chain.norm.operation, chain.steps[0]
        addends = (
            first.inputs
            if chain.adds_first
            else [first.inputs[0], *([chain.residual] if chain.add else [])]
        )
        x, *others = tensors = [self._values[id(tensor)] for tensor in addends]
        training = self._training[id(first)]
        if not self._is_plain(chain.steps, layer, tensors) or not computing.engine_for(
            self._engine, layer, x, training
        ):
            return False
        if chain.adds_first:
            x, other = (arguments.as_tensor(tensor, layer.compute_dtype) for tensor in tensors)
            results = computing.row_norm(self._engine, layer, *backend.broadcast_together(x, other))
            self._values[id(chain.norm.outputs[0])], self._values[id(first.outputs[0])] = results
        else:
            activation = self._side(chain).activation
            y = computing.norm(
                self._engine, layer, x, training, None, next(iter(others), None), activation
            )
            self._values[id(chain.steps[-1].outputs[0])] = y
        return True

    def _convolve(self, chain: ConvolutionChain) -> bool:
        layer, x = chain.convolution.operation, self._values[id(chain.steps[0].inputs[0])]
        if not self._is_plain(chain.steps, layer, [x]):
            return False
        before, after = self._side(chain.before), self._side(chain.after)
        norms = [side.norm for side in (before, after) if side.norm is not None]
        if any(kinds.why_stock(n) or (n.synchronized and backend.replicas() > 1) for n in norms):
            return False
        engine = computing.engine_for(self._engine, layer, x, self._training[id(chain.convolution)])
        if engine is None or (chain.after and layer.activation is not keras.activations.linear):
            return False
        y = computing.convolution(
            engine, layer, x, before, chain.padding and chain.padding.operation, after
        )
        self._values[id(chain.steps[-1].outputs[0])] = y
        return True

    def _gate(self, step: Step) -> bool:
        inputs = [self._values[id(tensor)] for tensor in step.inputs]
        if not engines.covers(self._engine, "gate") or not self._is_plain(
            [step], step.operation, inputs
        ):
            return False
        training = internals.training_flag_of(step.node, self._wrap) is True
        request = engines.request_for("gate", inputs[0], training=training, derived=False)
        engine = engines.select(self._engine, request)
        results = None if engine is engines.PLAIN else gates.compute(engine, step, inputs)
        self._values.update(results or {})
        return results is not None

    def _side(self, part: NormChain | Step | None) -> computing.Side:
        if part is None:
            return computing.Side()
        if isinstance(part, Step):
            return computing.Side(activation=kinds.activation_of(part.operation) or LINEAR)
        activation = self._side(part.activation).activation
        return computing.Side(part.norm.operation, self._training[id(part.norm)], activation)

    @staticmethod
    def _is_plain(steps: list[Step], main: keras.Layer, inputs: list[Tensor]) -> bool:
        """Whether calling these layers would do nothing but compute, given what they are now."""
        for step in steps:
            operation = step.operation
            if matcher.why_separate(operation, main) or internals.is_rematerialized(operation):
                return False
            if hooks.has_foreign_call(operation):
                return False
            if kinds.is_activation(operation) and not kinds.activation_of(operation):
                return False
        if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
            return False  # It may lay out any layer's output.
        return all(backend.is_dense(x) and internals.mask_of(x) is None for x in inputs)
