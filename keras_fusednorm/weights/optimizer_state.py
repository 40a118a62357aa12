"""Carries an optimizer's state between stock and packed layers.

A slot has the shape of the variable that it belongs to, so it is cut up and put together by the
same layout as the weights.
"""

import dataclasses
from collections.abc import Iterator

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.packing import optimizers, slots
from keras_fusednorm.packing.layout import Layout
from keras_fusednorm.weights import optimizer_owners
from keras_fusednorm.weights.contents import (
    Contents,
    SavedOptimizer,
    Stored,
    grouped,
    leaf,
    parent,
    without_numbers,
)
from keras_fusednorm.weights.optimizer_owners import CannotCarry
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.targets import Target


@dataclasses.dataclass
class State:
    outcome: str  # For the report. Empty if the file has no state.
    values: list[tuple[keras.Variable, np.ndarray]] = dataclasses.field(default_factory=list)
    keys: set[str] = dataclasses.field(default_factory=set)  # Those that the values came from.

    def notes(self) -> Iterator[str]:
        """To be asked before the values are assigned."""
        rates = (
            (float(v.numpy()), float(new)) for v, new in self.values if v.name == "learning_rate"
        )
        # A wrapper comes before the optimizer whose rate counts.
        for before, after in list(rates)[-1:]:
            if before != after:
                yield (
                    f"The learning rate has changed from {before:g} to the file's, {after:g}. To "
                    "keep yours, pass `optimizer=False`."
                )


def carry(
    contents: Contents,
    model: keras.Layer,
    optimizer: keras.Optimizer | None,
    layers: list[Target],
    pairs: list[Pair],
) -> State:
    """Builds the optimizer if need be, but sets nothing in it."""
    if contents.has_old_optimizer:
        return State("not carried, since it is from TensorFlow 1 or Keras 2")
    if not contents.optimizers:
        return State("")
    if optimizer is None:
        return State("not carried, since the model has no optimizer")
    if len(pairs) < len(layers):
        return State("not carried, since only part of the model was loaded")
    for saved in contents.optimizers:
        try:
            _check_kind(saved, optimizer)
            if not optimizer.built:
                with backend.beside(model.weights[0]):
                    optimizer.build(model.trainable_variables)
            values = _translate(saved, optimizer, pairs)
        except CannotCarry as error:
            reason = str(error)
            continue
        keys = {key for stored in (*saved.variables, *(saved.trained or ())) for key in stored.keys}
        return State("carried over", list(zip(optimizer.variables, values)), keys)
    return State(f"not carried, since {reason}")


def _translate(
    saved: SavedOptimizer, optimizer: keras.Optimizer, pairs: list[Pair]
) -> list[np.ndarray]:
    """A value for each of a built optimizer's variables."""
    if not all(hasattr(_innermost(optimizer), slot) for slot in saved.slots):
        raise CannotCarry("it belongs to another kind of optimizer")
    variables = internals.trained_variables(_innermost(optimizer))
    shapes = [tuple(variable.shape) for variable in optimizer.variables]
    roles = _roles(optimizer, len(variables))
    if len(roles) != len(shapes) or any(
        shape != (() if index is None else tuple(variables[index].shape))
        for (_, index), shape in zip(roles, shapes)
    ):
        return _as_it_is(
            saved,
            optimizer,
            pairs,
            f"{type(optimizer).__name__}'s slots do not have their variables' shapes",
        )

    held = grouped((weight for pair in pairs for weight in pair.sources), lambda w: id(w.variable))
    if not all(id(variable) in held for variable in variables):
        if id(None) in held:  # For LoRA's factors, say.
            return _as_it_is(saved, optimizer, pairs, "it was saved for other variables")
        raise CannotCarry("the optimizer also trains variables outside the model")
    state = (
        _canonical_state(saved, optimizer, pairs)
        if saved.by_path is None
        else _state_by_path(saved.by_path, optimizer, roles, pairs)
    )

    def look_up(slot: str, label: str) -> np.ndarray:
        if (slot, label) not in state:
            raise CannotCarry(f"it did not train {label}")
        return state[slot, label]

    values = []
    for (slot, index), variable in zip(roles, optimizer.variables):
        weights = [] if index is None else held[id(variables[index])]
        if index is not None and (layout := getattr(variables[index], "buffer_layout", None)):
            parts = {weight.key: look_up(slot, weight.label) for weight in weights}
            values.append(slots.slot_layout(layout, slot).replace(variable.numpy(), parts))
        else:
            values.append(look_up(slot, weights[0].label if weights else ""))
    return values


def _as_it_is(
    saved: SavedOptimizer, optimizer: keras.Optimizer, pairs: list[Pair], otherwise: str
) -> list[np.ndarray]:
    """State that cannot be taken apart fits only the very same variables."""
    if saved.by_path is not None:
        raise CannotCarry(otherwise)
    shapes, canonical = [stored.shape for stored in saved.variables], optimizers.slots_of(optimizer)
    if canonical and shapes != canonical.shapes(optimizer.variables):
        canonical = None
    if not canonical and shapes != [tuple(variable.shape) for variable in optimizer.variables]:
        raise CannotCarry(otherwise)
    variables = internals.trained_variables(_innermost(optimizer))
    trained = [(w.holder, w.name) for w in canonical.trained] if canonical else None
    if not optimizer_owners.trained_the_same(
        saved, pairs, trained or [(v, None) for v in variables]
    ):
        raise CannotCarry("the file does not show that it trained the same layers")
    values = [stored.read() for stored in saved.variables]
    return canonical.from_canonical(optimizer.variables, values) if canonical else values


def _canonical_state(
    saved: SavedOptimizer, optimizer: keras.Optimizer, pairs: list[Pair]
) -> dict[tuple[str, str], np.ndarray]:
    """The file's state by (slot, label of a canonical weight). Other state has an empty label."""
    one, two = (len(_roles(optimizer, count)) for count in (1, 2))
    count = (len(saved.variables) - one) // (two - one) + 1 if two > one else 1
    roles = _roles(optimizer, count) if 0 < count <= sum(len(p.sources) for p in pairs) else []
    if len(roles) != len(saved.variables):
        raise CannotCarry("it was saved unbuilt, or for other variables or settings")
    shapes = {index: stored.shape for (_, index), stored in zip(roles, saved.variables)}
    shapes.pop(None, None)
    owners = optimizer_owners.find(list(shapes.values()), saved, pairs) if shapes else []

    state: dict[tuple[str, str], np.ndarray] = {}
    for (slot, index), stored in zip(roles, saved.variables):
        if stored.shape != (() if index is None else shapes[index]):
            raise CannotCarry("it belongs to another kind of optimizer")
        owner = "" if index is None else owners[index]
        if isinstance(owner, Layout):
            parts = slots.slot_layout(owner, slot).unpack(stored.read())
            state |= {(slot, label): value for label, value in parts.items()}
        else:
            state[slot, owner] = stored.read()
    return state


def _state_by_path(
    saved: dict[str, Stored], optimizer: keras.Optimizer, roles: list[slots.Role], pairs: list[Pair]
) -> dict[tuple[str, str], np.ndarray]:
    """The same from a state tree. Keras names a slot after the path of its variable."""
    state: dict[tuple[str, str], np.ndarray] = {}
    by_name = {leaf(path): stored for path, stored in saved.items()}
    by_scope = {_scoped_name(path): stored for path, stored in saved.items()}
    for (slot, index), variable in zip(roles, optimizer.variables):
        if index is None:
            if _scoped_name(variable.path) not in by_scope:
                raise CannotCarry("it was saved unbuilt, or belongs to another kind of optimizer")
            state[slot, ""] = by_scope[_scoped_name(variable.path)].read()
    names = {slot for slot, index in roles if index is not None}
    if names and not any(stored.shape for stored in saved.values()):
        raise CannotCarry("it was saved unbuilt")
    for slot in names:
        for weight, source in (item for pair in pairs for item in pair.sources.items()):
            path = source.keys[0].partition("/")[2]
            if stored := by_name.get(f"{path.replace('/', '_')}_{slot}"):
                value = stored.read()
                if source.part_of:
                    layout, name = source.part_of
                    value = slots.slot_layout(layout, slot).unpack(value)[name]
                state[slot, weight.label] = value
    return state


def _scoped_name(path: str) -> str:
    """Such as "adam/iteration", whatever else the process had made before."""
    return without_numbers(f"{leaf(parent(path))}/{leaf(path)}")


def _roles(optimizer: keras.Optimizer, count: int) -> list[slots.Role]:
    """The roles of an optimizer's variables if it trained `count` others."""
    return slots.Miniature.for_vectors(optimizer, count).roles


def _check_kind(saved: SavedOptimizer, optimizer: keras.Optimizer) -> None:
    if (
        saved.name
        and without_numbers(saved.name).lower() != without_numbers(optimizer.name).lower()
    ):
        raise CannotCarry(f"it belongs to {saved.name!r}, not {optimizer.name!r}")
    inner, kind = _innermost(optimizer), without_numbers(saved.scope).replace("_", "")
    stock = {name.lower(): value for name, value in vars(keras.optimizers).items()}
    if isinstance(stock.get(kind), type) and not isinstance(inner, stock[kind]):
        raise CannotCarry(f"it belongs to {saved.scope!r}, not {inner.name!r}")


def _innermost(optimizer: keras.Optimizer) -> keras.Optimizer:
    while hasattr(optimizer, "inner_optimizer"):
        optimizer = optimizer.inner_optimizer
    return optimizer
