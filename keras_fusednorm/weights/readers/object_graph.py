"""Object-based checkpoints: TensorFlow 1's, Keras 2's (SavedModels too) and Keras 3's.

Keys are not to be trusted here: a variable is keyed by the shortest path to it, which often runs
through the optimizer. So this walks the edges of the object graph.
"""

import dataclasses
import re
from collections.abc import Iterator

from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import (
    Contents,
    Names,
    SavedLayer,
    SavedOptimizer,
    Stored,
    leaf,
    natural_order,
    parent,
)
from keras_fusednorm.weights.readers import cells

_KERAS2_LAYER = re.compile(r"layer_with_weights-\d+")
# Edges between a model and its layers, and between a recurrent layer and its cells.
_ANY_LAYER_EDGE = re.compile(r"(/|^)((_functional/)?_operations/\d+|layer_with_weights-\d+)")
_LAYER_EDGE = re.compile(f"{_ANY_LAYER_EDGE.pattern}$")
_CELL_EDGES = re.compile(r"((/|^)(cell|cell-\d+|cells/\d+|(forward|backward)_layer))+$")
_NOT_WEIGHTS = re.compile(
    r"_?save_counter|keras_api|signatures|metrics|_?(non_)?(trainable_)?variables|_all_variables"
    r"|_compile\w+|_loss_tracker|_metrics\w*|_?(init|train|test|predict)_counter"
)
_MAX_DEPTH = 100


def read(
    tensors: dict[str, Stored], serialized: bytes, forget_bias: float | None, saved_model: bool
) -> Contents:
    graph = _Graph(tensors, serialized)
    edges = {edge for node in graph.edges for edge in node}
    if any(map(_KERAS2_LAYER.fullmatch, edges)) or "keras_api" in edges:
        kind = "keras2-savedmodel" if saved_model else "keras2-object"
    elif saved_model and "_all_variables" in graph.edges[0]:
        return Contents("keras3-savedmodel", graph.exported(), list(tensors))
    elif edges & {"_tracked", "_inbound_nodes", "_operations", "recurrent_kernel"}:
        kind = "keras3-savedmodel" if saved_model else "keras3-object"
    else:
        kind = "tf1-object"
    layers = [_layer(*found, kind, forget_bias) for found in graph.layers(0, "", set(), 0)]
    return Contents(
        kind,
        layers,
        list(tensors),
        optimizers=list(graph.optimizers()),
        has_old_optimizer=any(node.slot_variables for node in graph.nodes)
        or any("_iterations" in node and kind.startswith("keras2") for node in graph.edges),
    )


class _Graph:
    def __init__(self, tensors: dict[str, Stored], serialized: bytes) -> None:
        self.nodes = TrackableObjectGraph.FromString(serialized).nodes
        self.edges = [{c.local_name: c.node_id for c in node.children} for node in self.nodes]
        if not self.nodes or any(
            not 0 <= child < len(self.nodes) for node in self.edges for child in node.values()
        ):
            raise CheckpointError(
                "The checkpoint's object graph is damaged: an edge leads nowhere."
            )
        self.values: dict[int, Stored] = {}
        self.names: dict[int, str] = {}  # The names that the variables had when they were saved.
        for index, node in enumerate(self.nodes):
            for attribute in node.attributes:
                if attribute.name == "VARIABLE_VALUE" and attribute.checkpoint_key in tensors:
                    self.values[index] = tensors[attribute.checkpoint_key]
                    self.names[index] = attribute.full_name

    def layers(
        self, node: int, path: str, seen: set[int], depth: int
    ) -> Iterator[tuple[str, dict[str, Stored], str]]:
        """The path, the weights and the former name of each object that owns variables."""
        if node in seen or self._is_optimizer(node):
            return
        if depth > _MAX_DEPTH:
            raise CheckpointError(f"The checkpoint nests objects more than {_MAX_DEPTH} deep.")
        seen.add(node)
        edges = {e: c for e, c in self.edges[node].items() if not _NOT_WEIGHTS.fullmatch(e)}
        own = {}
        for edge, child in edges.items():
            if child in self.values and child not in seen:
                seen.add(child)
                own[edge.lstrip("_")] = child
        if own:
            former = parent(self.names[next(iter(own.values()))])
            yield path, {role: self.values[child] for role, child in own.items()}, former
        for edge in _in_model_order(list(edges)):
            yield from self.layers(edges[edge], f"{path}/{edge}".lstrip("/"), seen, depth + 1)

    def exported(self) -> list[SavedLayer]:
        """`model.export` keeps a flat list of variables, in the model's order, with their paths."""
        owners: list[tuple[str, dict[str, Stored]]] = []
        for node in self._children(0, "variables") or self._children(0, "_all_variables"):
            owner, role = parent(self.names[node]), leaf(self.names[node])
            if role == "seed_generator_state":
                continue
            if not owners or owners[-1][0] != owner or role in owners[-1][1]:
                owners.append((owner, {}))
            owners[-1][1][role] = self.values[node]
        layers = []
        for path, weights in owners:
            names, recurrent = (
                _names(path, "recurrent_kernel" in weights),
                "recurrent_kernel" in weights,
            )
            backward = recurrent and "/backward_" in f"/{path}"
            layers.append(
                SavedLayer(path, "/".join(names[:-1]), weights, names, "", recurrent, backward)
            )
        return layers

    def optimizers(self) -> Iterator[SavedOptimizer]:
        found = [i for i, e in enumerate(self.edges) if "_trainable_variables_indices" in e]
        inner = {self.edges[node].get("inner_optimizer") for node in found}
        for outermost in (node for node in found if node not in inner):
            chain = [outermost]
            while (node := self.edges[chain[-1]].get("inner_optimizer", outermost)) not in chain:
                chain.append(node)
            edges = self.edges[chain[-1]]
            yield SavedOptimizer(
                [value for link in chain for value in self._listed(link, "_variables")],
                slots=tuple(edge for edge in edges if self._listed(chain[-1], edge)),
                trained=self._listed(chain[-1], "_trainable_variables"),
                scope=leaf(parent(self.names.get(edges.get("_iterations", -1), ""))),
            )

    def _listed(self, node: int, edge: str) -> list[Stored]:
        return [self.values[child] for child in self._children(node, edge)]

    def _children(self, node: int, edge: str) -> list[int]:
        items = self.edges[self.edges[node][edge]] if edge in self.edges[node] else {}
        children = [items[index] for index in sorted(items, key=natural_order)]
        return [child for child in children if child in self.values]

    def _is_optimizer(self, node: int) -> bool:
        marks = {"_iterations", "iter", "beta1_power", "_trainable_variables_indices"}
        return bool(self.nodes[node].slot_variables or marks & self.edges[node].keys())


def _in_model_order(edges: list[str]) -> list[str]:
    numbered = [
        e for e in edges if e.isdigit() or re.fullmatch(r"(layer_with_weights|cell)-\d+", e)
    ]
    first = sorted(numbered, key=natural_order)
    first += [edge for edge in ("forward_layer", "backward_layer", "_operations") if edge in edges]
    return list(dict.fromkeys([*first, *edges]))


def _layer(
    path: str, weights: dict[str, Stored], former: str, kind: str, forget_bias: float | None
) -> SavedLayer:
    owner, recurrent = _CELL_EDGES.sub("", path), "recurrent_kernel" in weights
    layer = SavedLayer(
        path,
        _LAYER_EDGE.sub("", owner),
        weights,
        _names(former, recurrent),
        attributes=tuple(
            edge.lstrip("_") for edge in _ANY_LAYER_EDGE.sub("", owner).split("/") if edge
        ),
    )
    if _LAYER_EDGE.search(owner):  # The attributes lead to its model, not to it.
        layer.attributes = ()
    if recurrent:
        weights, conversion = cells.from_keras2(weights) or (weights, "")
        backward = "backward_layer" in path.split("/")
        return dataclasses.replace(
            layer, weights=weights, recurrent=True, backward=backward, conversion=conversion
        )

    cell = leaf(former) if "_cell" in leaf(former) else ""
    if kind == "tf1-object" and (converted := cells.from_tf1(weights, cell, forget_bias)):
        layer.as_cell = SavedLayer(
            path, owner, converted[0], recurrent=True, conversion=converted[1]
        )
        if cell or owner != path:
            return layer.as_cell
    return layer


def _names(scope: str, recurrent: bool) -> Names:
    """From a variable's name scope. A cell goes by the name of the recurrent layer around it."""
    inner = r"(/(forward|backward)_[^/]+)?(/[^/]*_cells?[^/]*)*$"
    return tuple(filter(None, (re.sub(inner, "", scope) if recurrent else scope).split("/")))
