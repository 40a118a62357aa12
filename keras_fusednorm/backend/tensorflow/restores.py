"""Checks a `tf.train.Checkpoint.restore` that reaches one of this package's layers.

TensorFlow matches a model's layers, and an optimizer's slots, by position, and passes over what
does not line up. It first walks the file's objects beside the program's, and then sets all the
values in one call. The checks here run between those two steps.
"""

import collections
import re
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend.base import callers
from keras_fusednorm.errors import CheckpointError

_LAYERS, TRAINED = "_operations", "_trainable_variables"  # Keras's edges in the object graph.


def position_under_way() -> Any:
    """The object of a file that TensorFlow is restoring now. Only its own frames tell which."""
    for frame in callers():
        if frame.f_globals.get("__name__") == "tensorflow.python.checkpoint.restore":
            return frame.f_locals.get("checkpoint_position") or frame.f_locals.get("self")
    return None


def guard() -> None:
    position = position_under_way()
    if position is None or "restore_saveables" in vars(position.checkpoint):
        return
    restore = position.checkpoint

    def check_and_set(*arguments: Any, **options: Any) -> Any:
        del restore.restore_saveables
        graph = _Graph(restore)
        if problem := next(_shifts(graph), None):
            raise refusal(
                restore,
                f"Nothing was restored from {restore.save_path_string}: {problem}. TensorFlow "
                "matches layers by position, and a fused activation, a fused residual or a packed "
                "stack takes the place of several stock layers. Use "
                "`keras_fusednorm.load_weights(model, path)`, which matches them by their weights.",
            )
        if _has_flat_slots_for_stock_layers(graph):
            raise slots_refusal(restore)
        return restore.restore_saveables(*arguments, **options)

    restore.restore_saveables = check_and_set


def slots_refusal(restore: Any) -> CheckpointError:
    return refusal(
        restore,
        f"The optimizer in {restore.save_path_string} does not fit: its slots are for a packed "
        "layer's buffer on one side, and for other variables on the other. Use "
        "`keras_fusednorm.load_weights(model, path)`, which carries over what it can.",
    )


def refusal(restore: Any, message: str) -> CheckpointError:
    """TensorFlow would set the values that wait, as soon as an attribute of their name is made."""
    restore.expect_partial = True  # It would also list them all when the program ends.
    for trackable in list(restore.object_by_proto_id.values()):
        trackable._maybe_initialize_trackable()
        for positions in trackable._deferred_dependencies.values():
            positions[:] = [each for each in positions if each.checkpoint is not restore]
    return CheckpointError(message)


class File:
    """The objects of the file that is being restored, by number."""

    def __init__(self, restore: Any) -> None:
        self.nodes, self._shapes = restore.object_graph_proto.nodes, restore.shape_map

    def edges(self, node: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in self.nodes[node].children}

    def items(self, node: int, edge: str) -> dict[int, int]:
        """The members of a list, by index. A packed layer's lists leave out what has no weights."""
        edges = self.edges(node)
        members = self.edges(edges[edge]) if edge in edges else {}
        return {int(index): member for index, member in members.items()}

    def filled_edges(self, node: int) -> set[str]:
        """Those that lead to values."""
        edges = self.edges(node).items()
        return {edge for edge, child in edges if self.nodes[child].has_checkpoint_values.value}

    def former_name(self, node: int) -> str:
        """The path that a variable had when it was saved. A packed layer's weight has none."""
        return next((attribute.full_name for attribute in self.nodes[node].attributes), "")

    def trained_shapes(self, optimizer: int) -> list[tuple[int, ...]]:
        trained = self.items(optimizer, TRAINED)
        values = (self.nodes[trained[index]].attributes[0] for index in sorted(trained))
        return [tuple(self._shapes[value.checkpoint_key]) for value in values]

    def trained_a_buffer(self, optimizer: int) -> bool:
        trained = self.items(optimizer, TRAINED).values()
        return any(self.former_name(node).endswith("/buffer") for node in trained)


class _Graph(File):
    """Adds the objects of the program that the same edges lead to."""

    def __init__(self, restore: Any) -> None:
        super().__init__(restore)
        self.objects = dict(_roots(restore))
        pending = collections.deque(self.objects)
        while pending:
            node = pending.popleft()
            # An optimizer's lists may lead to other variables in the file than in the program.
            is_optimizer = isinstance(self.objects[node], keras.Optimizer)
            ours = tf.train.TrackableView.children(self.objects[node])
            for edge, child in self.edges(node).items():
                wanted = edge in ours and (not is_optimizer or edge == "inner_optimizer")
                if wanted and child not in self.objects:
                    self.objects[child] = ours[edge]
                    pending.append(child)


def _roots(restore: Any) -> list[tuple[int, Any]]:
    """The checkpoint object. If the program has let go of it, the outermost layers that it held."""
    alive = dict(restore.object_by_proto_id)
    if 0 in alive:
        return [(0, alive[0])]
    children = restore.object_graph_proto.nodes[0].children
    return [(child.node_id, alive[child.node_id]) for child in children if child.node_id in alive]


def _shifts(graph: _Graph) -> Iterator[str]:
    for node, layer in graph.objects.items():
        if isinstance(layer, keras.Function) and _LAYERS in graph.edges(node):
            yield from _shifts_in_model(graph, graph.items(node, _LAYERS), layer.operations)
    for node, layer in graph.objects.items():
        is_packed = isinstance(layer, keras.Layer) and "buffer" in vars(layer)
        if is_packed and layer.weights and not _fits(graph, node, layer):
            yield f"the file has no weights for layer {layer.name!r} in its place"


def _shifts_in_model(graph: _Graph, nodes: dict[int, int], operations: list[Any]) -> Iterator[str]:
    """A file may be longer or shorter than the model. It must not be both, in different places."""
    places = {node: operations[index] for index, node in nodes.items() if index < len(operations)}
    fitting = {node: layer for node, layer in places.items() if _fits(graph, node, layer)}
    filled = set(map(id, fitting.values()))
    unused = [node for node in nodes.values() if graph.filled_edges(node) and node not in fitting]
    unset = [op for op in operations if getattr(op, "weights", None) and id(op) not in filled]
    if unused and unset:
        yield f"layer {unset[0].name!r} would get no weights, while the file has some to spare"

    chosen = {layer.name for layer in fitting.values() if not _has_automatic_name(layer)}
    for node, layer in fitting.items():
        paths = (graph.former_name(child).split("/") for child in graph.edges(node).values())
        name = next((path[-2] for path in paths if len(path) > 1), layer.name)
        if name != layer.name and name in chosen:
            yield f"layer {layer.name!r} would get the weights of {name!r}"

    # Keras orders layers by depth, so a residual inside a norm can swap two branches.
    shapes = [str([w.shape for w in layer.weights]) for layer in fitting.values()]
    has_lookalikes = len(set(shapes)) < len(shapes)
    has_residual = any(getattr(layer, "took_residual", False) for layer in operations)
    if has_residual and has_lookalikes and len(nodes) > len(operations) and not unused:
        yield "branches of equal shapes could swap their weights"


def _fits(graph: _Graph, node: int, layer: Any) -> bool:
    if not isinstance(layer, keras.Layer):
        return False
    if not layer.built:  # It takes its weights when it is built.
        return True
    return bool(graph.filled_edges(node) & tf.train.TrackableView.children(layer).keys())


def _has_automatic_name(layer: keras.Layer) -> bool:
    return re.sub(r"_\d+$", "", layer.name) == internals.snake_case(type(layer).__name__)


def _has_flat_slots_for_stock_layers(graph: _Graph) -> bool:
    """Format v1 saves a buffer's slots whole, and so does an optimizer such as Adafactor."""
    was_packed = any(
        isinstance(variable, keras.Variable) and not graph.former_name(node)
        for node, variable in graph.objects.items()
    )
    return was_packed and any(
        isinstance(optimizer, keras.Optimizer) and graph.trained_a_buffer(node)
        for node, optimizer in graph.objects.items()
    )
