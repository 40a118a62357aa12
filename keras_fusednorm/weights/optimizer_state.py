"""Carries an optimizer's state between stock and packed layers.

A slot has the shape of the variable that it belongs to, so it is cut up and put together by the
same layout as the weights.
"""

import dataclasses
import re
from collections.abc import Iterator

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.packing.layout import Layout
from keras_fusednorm.weights import optimizer_owners
from keras_fusednorm.weights.contents import Contents, SavedOptimizer, grouped, without_numbers
from keras_fusednorm.weights.optimizer_owners import CannotCarry
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.targets import Target

# What one of an optimizer's variables is: a slot's name and the index of the variable that it
# belongs to, or a name and None for the likes of the step count.
Role = tuple[str, int | None]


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
    state = _canonical_state(saved, optimizer, pairs)

    def look_up(slot: str, label: str) -> np.ndarray:
        if (slot, label) not in state:
            raise CannotCarry(f"it did not train {label}")
        return state[slot, label]

    values = []
    for (slot, index), variable in zip(roles, optimizer.variables):
        weights = [] if index is None else held[id(variables[index])]
        if index is not None and (layout := getattr(variables[index], "buffer_layout", None)):
            values.append(
                layout.pack({w.key: look_up(slot, w.label) for w in weights}, variable.dtype)
            )
        else:
            values.append(look_up(slot, weights[0].label if weights else ""))
    return values


def _as_it_is(
    saved: SavedOptimizer, optimizer: keras.Optimizer, pairs: list[Pair], otherwise: str
) -> list[np.ndarray]:
    """State that cannot be taken apart fits only the very same variables."""
    if [tuple(v.shape) for v in optimizer.variables] != [s.shape for s in saved.variables]:
        raise CannotCarry(otherwise)
    variables = internals.trained_variables(_innermost(optimizer))
    if not optimizer_owners.trained_the_same(saved, pairs, variables):
        raise CannotCarry("the file does not show that it trained the same layers")
    return [stored.read() for stored in saved.variables]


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
            state |= {(slot, label): v for label, v in owner.unpack(stored.read()).items()}
        else:
            state[slot, owner] = stored.read()
    return state


def _roles(optimizer: keras.Optimizer, count: int) -> list[Role]:
    """The roles of an optimizer's variables if it trained `count` others. A copy shows them."""
    probe = type(optimizer).from_config(optimizer.get_config())
    with internals.outside_scopes():
        probe.build(
            [keras.Variable(np.zeros(1, "float32"), name=f"probe{i}x") for i in range(count)]
        )
    roles: dict[Role, None] = {}
    for variable in probe.variables:
        match = re.search(r"probe(\d+)x_(.+)", variable.name)
        name, index = (match[2], int(match[1])) if match else ("scalar", None)
        while (name, index) in roles:  # Tells them apart by their order.
            name += "'"
        roles[name, index] = None
    return list(roles)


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
