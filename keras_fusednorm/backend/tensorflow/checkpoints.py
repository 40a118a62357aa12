"""Shows `tf.train.Checkpoint` a packed layer as its twin, through TensorFlow's private hooks."""

import functools
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_fusednorm._private import private
from keras_fusednorm.backend.base import Tensor
from keras_fusednorm.errors import OptimizerStateWarning

_FEATURE = "A packed layer's checkpoint"
Trackable: Any = private("tensorflow", "__internal__.tracking.Trackable", _FEATURE)
ResourceVariable = private(
    "tensorflow.python.ops.resource_variable_ops", "ResourceVariable", _FEATURE
)
_VALUE = "VARIABLE_VALUE"


def show_twin(layer: Any, twin: keras.Layer, weights: Mapping[str, keras.Variable]) -> None:
    """Copies the twin's object graph onto the layer, with views in place of its weights."""
    if not Trackable:
        layer._why_no_checkpoint = Trackable.reason
        return
    held = {id(trackable) for trackable in tf.train.TrackableView(twin).descendants()}
    if lost := [name for name, weight in weights.items() if id(weight) not in held]:
        layer._why_no_checkpoint = (
            f"Keras leaves {lost} of the twin of {layer.name!r} out of a `tf.train.Checkpoint`. "
            "Use `model.save_weights('x.weights.h5')` instead."
        )

    def write(name: str, value: Tensor) -> None:
        if not tf.executing_eagerly():
            value = tf.ensure_shape(value, layer._shapes[name])
        layer._assign_some({name: value})

    def warn_of_stock_slots() -> None:
        warnings.warn(
            f"This checkpoint holds optimizer state for the stock twin of {layer.name!r}, which "
            "`restore` cannot carry over. `keras_fusednorm.load_weights` can.",
            OptimizerStateWarning,
            stacklevel=1,
        )

    fields = layer.buffer.buffer_layout.fields
    first = fields[0].name if len(fields) > 1 else None  # One warning for the layer.
    views = {
        id(weight): WeightView(
            functools.partial(layer._read_one, name),
            functools.partial(write, name),
            warn_of_stock_slots if name == first else None,
        )
        for name, weight in weights.items()
    }
    edges = _mirror_object_graph(twin, views)
    layer._twin_edges = tuple(edges)
    _guard_buffer(layer)
    for name, child in edges.items():
        track(layer, name, child)


class WeightView(Trackable or object):  # type: ignore[misc]
    """Looks like a variable to `tf.train.Checkpoint`, but keeps no value of its own."""

    def __init__(
        self,
        read: Callable[[], Tensor],
        write: Callable[[Tensor], None],
        if_trained_apart: Callable[[], None] | None = None,
    ) -> None:
        self._read, self._write, self._if_trained_apart = read, write, if_trained_apart

    def _checkpoint_adapter(self, path: str) -> None:
        """Notices a restore from a file whose optimizer has slots for this weight on its own.

        Those slots fit no buffer, and an optimizer that is built after the restore would drop them
        without a word. Only the caller knows which node of the file is being restored.
        """
        position = sys._getframe(1).f_locals.get("checkpoint_position")
        if position is None or self._if_trained_apart is None:
            return
        nodes = position.checkpoint.object_graph_proto.nodes
        lists = (
            c.node_id for n in nodes for c in n.children if c.local_name == "_trainable_variables"
        )
        if any(c.node_id == position.proto_id for i in lists for c in nodes[i].children):
            self._if_trained_apart()

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        return {_VALUE: self._read()}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Tensor]) -> Any:
        self._write(restored_tensors[_VALUE])
        return tf.no_op()

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        _snapshot(self, self._read(), object_map)


def _snapshot(key: Any, value: Tensor, object_map: dict[Any, Any]) -> None:
    """An asynchronous save writes from a copy, which it makes once and refreshes each time."""
    if key in object_map:
        object_map[key].assign(value)
    else:
        with tf.device("CPU"):  # A `tf.Variable` would obey a strategy's scope, and be mirrored.
            object_map[key] = ResourceVariable(value, trainable=False)


def _guard_buffer(layer: Any) -> None:
    """An optimizer links a checkpoint to the buffer itself. This vets what comes that way."""
    buffer = layer.buffer

    def write(value: Tensor) -> None:
        if not value.shape.is_compatible_with(buffer.shape):
            raise NotImplementedError(
                f"The optimizer in this checkpoint trained a weight of shape {value.shape}, where "
                f"layer {layer.name!r} has a buffer of shape {tuple(buffer.shape)}. To carry "
                "state between stock and packed layers, use `keras_fusednorm.load_weights`."
            )
        buffer.assign(value)

    view = WeightView(lambda: tf.convert_to_tensor(buffer.value), write)
    buffer._restore_from_tensors = view._restore_from_tensors
    buffer._copy_trackable_to_cpu = lambda object_map: _snapshot(buffer, view._read(), object_map)


def track(parent: Any, name: str, child: Any) -> None:
    """Adds an edge to the object graph, and restores whatever was waiting for it."""
    parent._track_trackable(child, name, overwrite=True)


def _mirror_object_graph(twin: Any, views: Mapping[int, WeightView]) -> dict[str, Any]:
    """The twin's edges that lead to weights, with the view for `id(weight)` in each one's place."""
    mirrors: dict[int, Any] = dict(views)

    def edges_of(original: Any) -> dict[str, Any]:
        children = tf.train.TrackableView.children(original)
        edges = {name: mirror(child) for name, child in children.items()}
        return {name: child for name, child in edges.items() if child is not None}

    def mirror(original: Any) -> Any:
        if id(original) not in mirrors:
            mirrors[id(original)] = None  # A cycle leads to nothing new.
            if isinstance(original, keras.Variable):  # Not a weight: a recurrent layer's state.
                mirrors[id(original)] = original
            elif edges := edges_of(original):
                mirrors[id(original)] = node = Trackable()
                for name, child in edges.items():
                    track(node, name, child)
        return mirrors[id(original)]

    return edges_of(twin)
