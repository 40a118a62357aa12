"""What only the whole of a model can tell about a part: how often it runs, and where masks go."""

import collections
import functools

import keras
from keras import KerasTensor, layers, tree

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.rewrites.graph import Graph
from keras_fusednorm.walking import walk


class Survey:
    def __init__(self, root: keras.Layer) -> None:
        self._root = root
        self.layers = list(walk(root))
        self.graphs = {
            id(layer): Graph(layer) for _, layer in self.layers if Graph.describes(layer)
        }
        # How often each `id(operation)` is called. A call from Python code counts as several.
        self.uses: collections.Counter[int] = collections.Counter()
        for _, layer in self.layers:
            if graph := self.graphs.get(id(layer)):
                self.uses.update(id(step.operation) for step in graph.steps)
            else:
                self.uses.update(2 * [id(child) for child in internals.sublayers(layer)])

    def may_have_mask(self, tensor: KerasTensor) -> bool:
        """Keras's symbolic masks do not go in or out of a nested model, but its real ones do."""
        return id(tensor) in self._masked

    @functools.cached_property
    def _masked(self) -> set[int]:
        masked: set[int] = set()
        results: dict[tuple[int, bool], bool] = {}

        def passes_mask(layer: keras.Layer, given: bool) -> bool:
            if (id(layer), given) not in results:
                results[id(layer), given] = given  # In case a sublayer points back at it.
                graph = self.graphs.get(id(layer))
                results[id(layer), given] = through(graph, given) if graph else inside(layer, given)
            return results[id(layer), given]

        def through(graph: Graph, given: bool) -> bool:
            own = set(map(id, tree.flatten(graph.inputs))) if given else set()
            for step in graph.steps:
                # An op drops a mask, unless it hands back the very tensor that it was given.
                hands_on = any(id(tensor) in own for tensor in step.inputs)
                if isinstance(step.operation, keras.Layer):
                    hands_on = passes_mask(
                        step.operation, hands_on or step.kwargs.get("mask") is not None
                    )
                own.update(map(id, step.outputs if hands_on else ()))
            masked.update(own)
            return any(id(tensor) in own for tensor in tree.flatten(graph.outputs))

        def inside(layer: keras.Layer, given: bool) -> bool:
            children = internals.sublayers(layer)
            given = given or _makes_mask(layer) or any([passes_mask(c, False) for c in children])
            for child in children:
                passes_mask(child, given)
            return given and (layer.supports_masking or not _is_kerases(layer))

        if any(_makes_mask(layer) for _, layer in self.layers):
            passes_mask(self._root, False)
        return masked


def _makes_mask(layer: keras.Layer) -> bool:
    own_rule = not type(layer).compute_mask.__module__.startswith(("keras.", "keras_fusednorm."))
    return own_rule or isinstance(layer, layers.Masking) or bool(getattr(layer, "mask_zero", False))


def _is_kerases(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.")
