"""Object-based checkpoints: TensorFlow 1's, Keras 2's (SavedModels too) and Keras 3's.

Keys are not to be trusted here: a variable is keyed by the shortest path to it, which often runs
through the optimizer. So this walks the edges of the object graph.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import limits
from keras_fusednorm.weights.contents import (
    Contents,
    SavedLayer,
    SavedOptimizer,
    Stored,
    leaf,
    natural_order,
    parent,
    version_of,
)
from keras_fusednorm.weights.readers import cells, configs

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_KERAS2_LAYER = re.compile(r"layer_with_weights-\d+")
# Edges between a model and its layers, and between a recurrent layer and its cells.
_ANY_LAYER_EDGE = re.compile(r"(/|^)((_functional/)?_operations/\d+|layer_with_weights-\d+)")
_LAYER_EDGE = re.compile(f"{_ANY_LAYER_EDGE.pattern}$")
_CELL_EDGES = re.compile(r"((/|^)(cell|cell-\d+|cells/\d+|(forward|backward)_layer))+$")
_NOT_WEIGHTS = re.compile(
    r"_?save_counter|keras_api|signatures|metrics|_?(non_)?(trainable_)?variables|_all_variables"
    r"|_compile\w+|_loss_tracker|_metrics\w*|_?(init|train|test|predict)_counter"
)


def read(
    tensors: dict[str, Stored],
    read_text: Callable[[str], bytes],
    forget_bias: float | None,
    saved_model: Path | None,
) -> Contents:
    graph = _Graph(tensors, read_text(KEY))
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
    contents = Contents(
        kind,
        layers,
        list(tensors),
        optimizers=list(graph.optimizers()),
        has_old_optimizer=any(node.slot_variables for node in graph.nodes)
        or any("_iterations" in node and kind.startswith("keras2") for node in graph.edges),
    )
    if kind.startswith("keras2"):
        texts = _metadata(saved_model) if saved_model else graph.configs(read_text)
        _annotate(
            contents, graph, {node: limits.parse_config(text) for node, text in texts if text}
        )
    return contents


def _metadata(saved_model: Path) -> Iterator[tuple[int, str | bytes]]:
    """The config of each Keras object, by its node. Up to TensorFlow 2.4 the graph held them."""
    if (file := saved_model / "keras_metadata.pb").is_file():
        limits.check("too many bytes in its metadata", file.stat().st_size, limits.CONFIG_BYTES)
        for node in SavedMetadata.FromString(file.read_bytes()).nodes:
            yield node.node_id, node.metadata
        return
    graphs = SavedModel.FromString((saved_model / "saved_model.pb").read_bytes()).meta_graphs
    for graph in graphs[:1]:
        for index, node in enumerate(graph.object_graph_def.nodes):
            yield index, node.user_object.metadata


def _annotate(contents: Contents, graph: "_Graph", metadata: dict[int, Any]) -> None:
    stated = next(
        (each["keras_version"] for each in metadata.values() if "keras_version" in each), ""
    )
    contents.keras_version, contents.is_tf_keras = version_of(stated), True
    catalog_of = functools.cache(lambda node: configs.Catalog(metadata[node], (2,)))
    for layer in contents.layers:
        nodes = graph.along(_CELL_EDGES.sub("", layer.path))
        chain = [node for node in nodes if "config" in metadata.get(node, ())]
        if chain[-1:] != nodes[-1:]:
            continue
        names = tuple(configs.name_of(metadata[node]) for node in chain)
        # The outermost model that lists the layer knows most about what follows it.
        for depth, node in enumerate(chain, 1):
            if entry := catalog_of(node).by_names.get(names[depth:]):
                catalog_of(node).annotate(layer, entry)
                if len(names) == depth:
                    layer.call = None
                break


class _Graph:
    def __init__(self, tensors: dict[str, Stored], serialized: bytes) -> None:
        self.nodes = TrackableObjectGraph.FromString(serialized).nodes
        limits.check_count(len(self.nodes))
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
        limits.check_nesting(depth)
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
        return [cells.by_name_scope(path, weights) for path, weights in owners]

    def along(self, path: str) -> list[int]:
        """The nodes from the root to the end of a path."""
        nodes = [0]
        for edge in filter(None, path.split("/")):
            nodes.append(self.edges[nodes[-1]].get(edge, 0))
        return nodes

    def configs(self, read_text: Callable[[str], bytes]) -> Iterator[tuple[int, str | bytes]]:
        """Some releases of TensorFlow 1 saved each layer's config beside its variables."""
        for index, node in enumerate(self.nodes):
            for attribute in node.attributes:
                if attribute.name == "OBJECT_CONFIG_JSON":
                    yield index, read_text(attribute.checkpoint_key)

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
        cells.layer_names(former, recurrent),
        is_old=not kind.startswith("keras3"),
        attributes=tuple(
            edge.lstrip("_") for edge in _ANY_LAYER_EDGE.sub("", owner).split("/") if edge
        ),
    )
    if _LAYER_EDGE.search(owner):  # The attributes lead to its model, not to it.
        layer.attributes = ()
    elif parent(owner):  # A keyword of `tf.train.Checkpoint`, in contrast, is a scope of its own.
        layer.holder = parent(owner)
    if recurrent:
        backward = "backward_layer" in path.split("/")
        return cells.without_cudnn(dataclasses.replace(layer, recurrent=True, backward=backward))

    cell = leaf(former) if "_cell" in leaf(former) else ""
    if kind == "tf1-object" and (converted := cells.from_tf1(weights, cell, forget_bias)):
        layer.as_cell = cells.of_tf1(
            SavedLayer(path, owner, converted[0], recurrent=True, conversion=converted[1])
        )
        if cell or owner != path:
            return layer.as_cell
    return layer
