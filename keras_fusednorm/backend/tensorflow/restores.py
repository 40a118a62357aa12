"""Checks a `tf.train.Checkpoint.restore` that reaches one of this package's layers.

TensorFlow matches a model's layers, and an optimizer's slots, by position, and passes over what
does not line up. It first walks the file's objects beside the program's, and then sets all the
values in one call. The checks here run between those two steps.
"""

import collections
import re
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.errors import CheckpointError, OptimizerStateWarning

_LAYERS, _TRAINED = "_operations", "_trainable_variables"  # Keras's edges in the object graph.


def guard(caller: FrameType) -> None:
    """Only the caller's own variables tell which restore is under way."""
    position = caller.f_locals.get("checkpoint_position")
    if position is None or "restore_saveables" in vars(position.checkpoint):
        return
    restore = position.checkpoint

    def check_and_set(*arguments: Any, **options: Any) -> Any:
        del restore.restore_saveables
        graph = _Graph(restore)
        if problem := next(_shifts(graph), None):
            _forget_pending(restore, list(restore.object_by_proto_id.values()))
            raise CheckpointError(
                f"Nothing was restored from {restore.save_path_string}: {problem}. TensorFlow "
                "matches layers by position, and a fused activation, a fused residual or a packed "
                "stack takes the place of several stock layers. Use "
                "`keras_fusednorm.load_weights(model, path)`, which matches them by their weights."
            )
        unfit = dict(_optimizers_that_do_not_fit(graph))
        for node in unfit:
            del graph.nodes[node].children[:]
        if any(optimizer.built for optimizer in unfit.values()):
            operations = _restore_again(restore, type(position))
        else:
            operations = restore.restore_saveables(*arguments, **options)
        if unfit:
            _start_afresh(restore, list(unfit.values()))
        return operations

    restore.restore_saveables = check_and_set


class _Graph:
    """The file's objects by number, and those of the program that the same edges lead to."""

    def __init__(self, restore: Any) -> None:
        self.nodes = restore.object_graph_proto.nodes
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


def _optimizers_that_do_not_fit(graph: _Graph) -> Iterator[tuple[int, keras.Optimizer]]:
    """Those that trained stock weights where there is now a buffer, or the other way round."""
    in_buffers = {node for node, view in graph.objects.items() if getattr(view, "in_buffer", False)}
    was_packed = any(
        isinstance(variable, keras.Variable) and not graph.former_name(node)
        for node, variable in graph.objects.items()
    )
    for node, optimizer in graph.objects.items():
        if not isinstance(optimizer, keras.Optimizer):
            continue
        trained = graph.items(node, _TRAINED).values()
        had_buffer = any(graph.former_name(item).endswith("/buffer") for item in trained)
        if in_buffers.intersection(trained) or (had_buffer and was_packed):
            yield node, optimizer


def _restore_again(restore: Any, position_class: type) -> list[Any]:
    """A built optimizer has led the first walk to the wrong variables."""
    roots, objects = _roots(restore), list(restore.object_by_proto_id.values())
    _forget_pending(restore, objects)
    for trackable in objects:
        trackable._update_uid = -1
    restore.object_by_proto_id.clear()
    restore.matched_proto_ids.clear()
    for node, root in roots:
        position_class(restore, node).restore(root)
    return []


def _start_afresh(restore: Any, optimizers: list[keras.Optimizer]) -> None:
    restore.expect_partial = True  # TensorFlow would list the slots as unused when it exits.
    for optimizer in optimizers:
        _forget_pending(restore, [optimizer, *tf.train.TrackableView.children(optimizer).values()])
        fresh = type(optimizer).from_config(optimizer.get_config())
        if optimizer.built:
            fresh.build(internals.trained_variables(optimizer))
        for variable, initial in zip(optimizer.variables, fresh.variables):
            variable.assign(initial)
    warnings.warn(
        "The optimizer starts afresh, at step 0: `restore` cannot carry its slots between packed "
        "and stock layers. `keras_fusednorm.load_weights` can.",
        OptimizerStateWarning,
        stacklevel=1,
    )


def _forget_pending(restore: Any, objects: list[Any]) -> None:
    """TensorFlow would set these values later, as soon as an attribute of their name is made."""
    for trackable in objects:
        trackable._maybe_initialize_trackable()
        for positions in trackable._deferred_dependencies.values():
            positions[:] = [each for each in positions if each.checkpoint is not restore]
