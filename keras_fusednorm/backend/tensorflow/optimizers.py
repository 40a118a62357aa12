"""Shows `tf.train.Checkpoint` an optimizer of buffers as the one that would train their twins."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend.tensorflow import checkpoints, restores

_VARIABLES = "_variables"  # The edge to the list of all that the optimizer has made.
# By name, the objects of files that are to be restored into children that do not exist yet.
Waiting = dict[str, list[Any]]


class TwinOptimizer:
    """Gives an optimizer the twin's lists of variables in the place of its own.

    Args:
        optimizer: One that is about to be built.
        trained: The variables that it is being built for.
        find_slots: Gives its `packing.slots.Slots`, or None if it has to stay as it is.
    """

    def __init__(
        self,
        optimizer: keras.Optimizer,
        trained: Sequence[keras.Variable],
        find_slots: Callable[[], Any],
    ) -> None:
        self._optimizer, self._trained, self._find_slots = optimizer, trained, find_slots
        self._views: list[checkpoints.View] = []

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """A restore that came first would fill each new slot by its position, so it has to wait."""
        optimizer = self._optimizer
        owners = (optimizer, getattr(optimizer, _VARIABLES), getattr(optimizer, restores.TRAINED))
        edges, variables, trained = waiting = [_take_waiting(owner) for owner in owners]
        under_way = {each.checkpoint for some in waiting for _, each in _positions(some)}
        is_canonical = {restore: self._is_canonical(restore) for restore in under_way}
        must_wait = bool(under_way) and self._find_slots() is not None
        if not must_wait:
            for owner, some in zip(owners, waiting):
                owner._deferred_dependencies.update(some)
        yield
        internals.set_untracked(optimizer, _trackable_children=self._children)
        for index, position in _positions(trained):
            if not is_canonical[position.checkpoint]:
                _restore_all_but_the_value(position, self._trained[int(index)])

        def resume_if_built() -> bool:
            if len(optimizer.variables) < len(self._find_slots().real.roles):
                return False
            with tf.init_scope():
                self._resume(edges, variables, is_canonical)
            return True

        if must_wait and not resume_if_built():
            internals.after_each_new_variable(optimizer, resume_if_built)

    def _resume(self, edges: Waiting, variables: Waiting, is_canonical: dict[Any, bool]) -> None:
        optimizer, slots = self._optimizer, self._find_slots()
        # A slot that is made in a graph has no value yet, and a view writes only its own part.
        flat = {piece.index for piece in slots.pieces if piece.layout}
        for index, variable in enumerate(getattr(optimizer, _VARIABLES)):
            if index in flat:
                variable.assign(tf.fill(variable.shape, slots.real.optimizer.variables[index][0]))
        listed = {
            restore: tf.train.TrackableView.children(self._shown(restore, form)[_VARIABLES])
            for restore, form in is_canonical.items()
        }
        for name, position in _positions(variables):
            if name in listed[position.checkpoint]:
                position.restore(listed[position.checkpoint][name])
        # The other lists hold the same variables again. Whatever else waits can go on.
        own = tf.train.TrackableView.children(optimizer)
        optimizer._deferred_dependencies.update(edges)
        for name in edges.keys() & own.keys():
            optimizer._handle_deferred_dependencies(name, own[name])

    def _children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type != "checkpoint":
            return self._own_children(save_type, **kwargs)
        position = restores.position_under_way()
        if position and position.trackable is self._optimizer:
            return self._shown(position.checkpoint, self._is_canonical(position.checkpoint))
        return self._own_children() | self._twin_lists

    def _own_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return dict(type(self._optimizer)._trackable_children(self._optimizer, save_type, **kwargs))

    def _shown(self, restore: Any, is_canonical: bool) -> dict[str, Any]:
        """The children that this restore needs."""
        lists = self._twin_lists
        if is_canonical:
            return self._own_children() | lists
        # It sets the views through the flat slots, and `assert_consumed` has to know that.
        for view in self._views:
            restore.object_by_proto_id[-id(view)] = view
        return self._own_children()

    def _is_canonical(self, restore: Any) -> bool:
        """Whether the file has the twin's slots, or flat ones. Raises if they cannot fit."""
        file, slots = restores.File(restore), self._find_slots()
        bound = restore.object_by_proto_id.items()
        node = next(node for node, each in bound if each is self._optimizer)
        saved = file.trained_shapes(node)
        if slots and saved == [weight.shape for weight in slots.trained]:
            return True
        if saved == [tuple(variable.shape) for variable in self._trained]:
            return False
        if saved and (slots is None or file.trained_a_buffer(node)):
            raise restores.slots_refusal(restore)
        return True

    @functools.cached_property
    def _twin_lists(self) -> dict[str, Any]:
        slots, variables = self._find_slots(), self._optimizer.variables
        if slots is None or not checkpoints.Trackable:
            return {}
        twin = slots.twin
        shown = {id(tiny): w.view or w.holder for tiny, w in zip(twin.trained, slots.trained)}
        own_count = len(getattr(twin.optimizer, _VARIABLES))  # A wrapper lists the inner ones too.
        for tiny, piece in zip(twin.optimizer.variables[:own_count], slots.pieces):
            shown[id(tiny)] = variable = variables[piece.index]
            if piece.layout:
                view = checkpoints.View(piece.shape_in(variable), *slots.access(piece, variable))
                shown[id(tiny)] = view
                self._views.append(view)
        lists = checkpoints.mirror_object_graph(twin.optimizer, shown)
        return {
            name: child
            for name, child in lists.items()
            if isinstance(getattr(twin.optimizer, name), list | dict)
        }


def _take_waiting(trackable: Any) -> Waiting:
    trackable._maybe_initialize_trackable()
    waiting = dict(trackable._deferred_dependencies)
    trackable._deferred_dependencies.clear()
    return waiting


def _positions(waiting: Waiting) -> list[tuple[str, Any]]:
    """The latest restore comes first, and TensorFlow then lets no earlier one overwrite it."""
    named = [(name, position) for name, positions in waiting.items() for position in positions]
    return sorted(named, key=lambda each: -each[1].restore_uid)


def _restore_all_but_the_value(position: Any, variable: keras.Variable) -> None:
    """A file with flat slots lists each buffer again. Its layer has had those values already."""
    if hasattr(variable, "buffer_layout"):
        with tf.init_scope():
            value = variable.numpy()
            position.restore(variable)
            variable.assign(value)
