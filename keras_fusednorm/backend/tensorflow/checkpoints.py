"""Shows `tf.train.Checkpoint` a packed layer as its twin, through TensorFlow's private hooks."""

import functools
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
_VALUE, _SEED = "VARIABLE_VALUE", "seed"


def show_twin(
    layer: Any, twin: keras.Layer, weights: Mapping[str, keras.Variable]
) -> dict[str, "View"]:
    """Copies the twin's object graph onto the layer, with views in place of its weights."""
    if not Trackable:
        layer._why_no_checkpoint = Trackable.reason
        return {}
    held = {id(trackable) for trackable in tf.train.TrackableView(twin).descendants()}
    if lost := [name for name, weight in weights.items() if id(weight) not in held]:
        layer._why_no_checkpoint = (
            f"Keras leaves {lost} of the twin of {layer.name!r} out of a `tf.train.Checkpoint`. "
            "Use `model.save_weights('x.weights.h5')` instead."
        )

    views = {
        name: View(
            layer._shapes[name],
            functools.partial(layer._read_one, name),
            functools.partial(layer._assign_one, name),
        )
        for name in weights
    }
    edges = mirror_object_graph(twin, {id(weights[name]): view for name, view in views.items()})
    layer._twin_edges = tuple(edges)
    _let_buffer_be_copied(layer.buffer)
    for name, child in edges.items():
        _track(layer, name, child)
    return views


def keep_seed(buffer: keras.Variable, seed: keras.Variable) -> None:
    """The twin has no object for it, so it is a second value of a weight, which stock ignores."""
    if view := buffer.twin_weights.weights[0].view:
        view.seed = seed
        _track(buffer, _SEED, seed)  # Format v1 has it here.


class View(Trackable or object):  # type: ignore[misc]
    """Looks like a variable to `tf.train.Checkpoint`, but keeps no value of its own."""

    def __init__(
        self, shape: tuple[int, ...], read: Callable[[], Tensor], write: Callable[[Tensor], None]
    ) -> None:
        self._shape, self._read, self._write = shape, read, write
        self.seed: keras.Variable | None = None

    def _checkpoint_adapter(self, path: str) -> None:
        """A restore that came before the layer was built goes on from here."""
        restores.guard()

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        """A restore asks too, and then reads every name that it is given."""
        position = restores.position_under_way()
        saved = position.object_proto.attributes if position else None
        if self.seed is None or (saved and _SEED not in (each.name for each in saved)):
            return {_VALUE: self._read()}
        return {_VALUE: self._read(), _SEED: tf.convert_to_tensor(self.seed.value)}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Tensor]) -> Any:
        value = restored_tensors[_VALUE]
        if not value.shape.is_compatible_with(self._shape):
            raise ValueError(
                f"The checkpoint has a value of shape {value.shape} for a variable of shape "
                f"{self._shape}. Check the layer's sizes against the source's."
            )
        self._write(tf.ensure_shape(value, self._shape))
        if self.seed is not None and _SEED in restored_tensors:
            self.seed.assign(restored_tensors[_SEED])
        return tf.no_op()

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        if self not in object_map:
            object_map[self] = _Copy()
        for name, value in self._serialize_to_tensors().items():
            _snapshot(name, value, object_map[self].values)


class _Copy(Trackable or object):  # type: ignore[misc]
    """What an asynchronous save writes in the place of a view."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        return {name: tf.convert_to_tensor(value) for name, value in self.values.items()}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Tensor]) -> Any:
        return tf.no_op()


def _snapshot(key: Any, value: Tensor, object_map: dict[Any, Any]) -> None:
    """An asynchronous save writes from a copy, which it makes once and refreshes each time."""
    if key in object_map:
        object_map[key].assign(value)
    else:
        with tf.device("CPU"):  # A `tf.Variable` would obey a strategy's scope, and be mirrored.
            object_map[key] = ResourceVariable(value, trainable=False)


def _let_buffer_be_copied(buffer: keras.Variable) -> None:
    """An optimizer whose slots have no canonical form links a checkpoint to the buffer itself."""
    buffer._copy_trackable_to_cpu = lambda object_map: _snapshot(
        buffer, tf.convert_to_tensor(buffer.value), object_map
    )


def _track(parent: Any, name: str, child: Any) -> None:
    """Adds an edge to the object graph, and restores whatever was waiting for it."""
    parent._track_trackable(child, name, overwrite=True)


def mirror_object_graph(twin: Any, views: Mapping[int, Any]) -> dict[str, Any]:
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
                    _track(node, name, child)
        return mirrors[id(original)]

    return edges_of(twin)
