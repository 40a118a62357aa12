"""Shows `tf.train.Checkpoint` a packed layer as its twin, through TensorFlow's private hooks."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_fusednorm._private import private
from keras_fusednorm.backend.base import Tensor
from keras_fusednorm.backend.tensorflow import restores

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

    views = {
        id(weight): WeightView(
            functools.partial(layer._read_one, name),
            functools.partial(write, name),
            in_buffer=name in layer.buffer.buffer_layout.shapes,
        )
        for name, weight in weights.items()
    }
    edges = _mirror_object_graph(twin, views)
    layer._twin_edges = tuple(edges)
    _let_buffer_be_copied(layer.buffer)
    for name, child in edges.items():
        track(layer, name, child)


class WeightView(Trackable or object):  # type: ignore[misc]
    """Looks like a variable to `tf.train.Checkpoint`, but keeps no value of its own."""

    def __init__(
        self, read: Callable[[], Tensor], write: Callable[[Tensor], None], in_buffer: bool
    ) -> None:
        self._read, self._write, self.in_buffer = read, write, in_buffer

    def _checkpoint_adapter(self, path: str) -> None:
        """A restore that came before the layer was built goes on from here."""
        restores.guard(sys._getframe(1))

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


def _let_buffer_be_copied(buffer: keras.Variable) -> None:
    """An optimizer links a checkpoint to the buffer itself, and so an asynchronous save too."""
    buffer._copy_trackable_to_cpu = lambda object_map: _snapshot(
        buffer, tf.convert_to_tensor(buffer.value), object_map
    )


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
