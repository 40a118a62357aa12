"""Makes a copy of a model in which some layers are replaced, and leaves the original as it is."""

import collections
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.rewrites import sharing
from keras_fusednorm.rewrites.graph import Graph, Step
from keras_fusednorm.rewrites.survey import Survey
from keras_fusednorm.walking import check_model


class Rewriter:
    """A subclass says which layers it `changes` and how to `swap` one, and may `edit` a graph.

    Whatever holds a changed layer is built again. Each other layer in a rebuilt graph gets an
    alias, so that its `output` is that graph's and a probe of the copy stays inside the copy.
    """

    def __init__(self, model: keras.Layer) -> None:
        check_model(model)
        if not model.built and not model.weights:
            raise ValueError(
                f"{model.name!r} has no variables yet. Give it an `Input`, or call it once, first."
            )
        self.root, self.survey = model, Survey(model)
        self._done: dict[int, Any] = {}
        self._rebuilt: set[int] = set()
        self._replaced: set[int] = set()

    def changes(self, layer: keras.Layer) -> bool:
        raise NotImplementedError

    def swap(self, layer: keras.Layer) -> keras.Layer | None:
        """What takes a changed layer's place when nothing around it can change; None for a copy."""
        raise NotImplementedError

    def edit(self, graph: Graph) -> list[Step]:
        return [step.by(self.rewritten(step.operation)) for step in graph.steps]

    def variable(self, variable: keras.Variable) -> keras.Variable:
        return variable

    def adopt(self, new: keras.Layer, old: keras.Layer) -> keras.Layer:
        return sharing.link(new, old)

    def run(self) -> Any:
        holders = collections.defaultdict(list)
        for _, layer in self.survey.layers:
            for child in internals.sublayers(layer):
                holders[id(child)].append(layer)
        pending = [(layer, True) for _, layer in self.survey.layers if self.changes(layer)]
        pending += [(self.root, True)] * isinstance(self.root, keras.Model)
        while pending:
            layer, rebuild = pending.pop()
            if id(layer) not in self._replaced:
                self._replaced.add(id(layer))
                pending += [(holder, True) for holder in holders[id(layer)]]
            if rebuild and id(layer) not in self._rebuilt:
                self._rebuilt.add(id(layer))
                steps = (
                    self.survey.graphs[id(layer)].steps if id(layer) in self.survey.graphs else []
                )
                pending += [
                    (s.operation, False) for s in steps if isinstance(s.operation, keras.Layer)
                ]
        return self.rewritten(self.root)

    def rewritten(self, layer: Any) -> Any:
        if id(layer) not in self._replaced:
            return layer
        if id(layer) not in self._done:
            self._done[id(layer)] = layer  # In case a sublayer points back at it.
            self._done[id(layer)] = self._rewrite(layer)
        return self._done[id(layer)]

    def stands_for(self, new: keras.Layer, old: keras.Layer) -> keras.Layer:
        """For a layer that `edit` makes: attributes that hold the old one get the new one."""
        self._done[id(old)] = new
        return new

    def _rewrite(self, layer: keras.Layer) -> keras.Layer:
        if id(layer) not in self._rebuilt:
            return self.adopt(internals.alias_of(layer), layer)
        if self.changes(layer) and (swapped := self.swap(layer)) is not None:
            return swapped
        tensors: dict[int, Any] = {}
        if graph := self.survey.graphs.get(id(layer)):
            new, tensors = graph.build(self.edit(graph))
            if isinstance(new, keras.Sequential) == graph.sequential:
                object.__setattr__(new, "__class__", self.class_for(layer))
        elif isinstance(layer, keras.Sequential | keras.Function):
            return layer  # A graph behind a `call` of its own: neither way of rebuilding is safe.
        else:
            self._done[id(layer)] = new = internals.blank_like(layer)

        def replace(item: Any) -> Any:
            if isinstance(item, keras.Variable):
                return self.variable(item)
            return (
                tensors.get(id(item), item)
                if isinstance(item, keras.KerasTensor)
                else self.rewritten(item)
            )

        sharing.inherit(new, layer, replace)
        return self.adopt(new, layer)

    def class_for(self, model: keras.Model) -> type:
        return type(model)
