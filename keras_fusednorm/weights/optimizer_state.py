"""Carries an optimizer's state between stock and packed layers.

A slot has the shape of the variable that it belongs to, so it is cut up and put together by the
same layout as the weights.
"""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.packing.layout import Layout, batch_norm_fields
from keras_fusednorm.weights.contents import SavedOptimizer, Shape, Stored, grouped, without_numbers
from keras_fusednorm.weights.targets import Target, Weight, cudnn_layout

# What one of an optimizer's variables is: a slot's name and the index of the variable that it
# belongs to, or a name and None for the likes of the step count.
Role = tuple[str, int | None]


class CannotCarry(Exception):
    """Says why a file's state does not fit this optimizer."""


def translate(
    saved: SavedOptimizer,
    optimizer: keras.Optimizer,
    targets: list[Target],
    sources: Mapping[Weight, Stored],
) -> list[np.ndarray]:
    """A value for each of a built optimizer's variables."""
    _check_kind(saved, optimizer)
    variables = internals.trained_variables(_innermost(optimizer))
    shapes = [tuple(variable.shape) for variable in optimizer.variables]
    roles = _roles(optimizer, len(variables))
    if len(roles) != len(shapes) or any(
        index is not None and shape != tuple(variables[index].shape)
        for (_, index), shape in zip(roles, shapes)
    ):
        if shapes == [stored.shape for stored in saved.variables]:
            return [stored.read() for stored in saved.variables]
        raise CannotCarry(f"{type(optimizer).__name__}'s slots do not have their variables' shapes")

    held = grouped((w for t in targets for w in t.weights.values()), lambda w: id(w.variable))
    # Two layers that share a variable both save it.
    by_variable = [
        held.get(id(v), [])[: None if hasattr(v, "buffer_layout") else 1] for v in variables
    ]
    if not all(by_variable):
        if id(None) in held and shapes == [stored.shape for stored in saved.variables]:
            return [stored.read() for stored in saved.variables]  # For LoRA's factors, say.
        raise CannotCarry("the optimizer also trains variables outside the model")
    state = _canonical_state(
        saved, optimizer, targets, [w for ws in by_variable for w in ws], sources
    )

    values = []
    for (slot, index), variable in zip(roles, optimizer.variables):
        if index is None:
            value = state[slot, ""]
        elif layout := getattr(variables[index], "buffer_layout", None):
            parts = {w.key: state[slot, w.label] for w in by_variable[index]}
            value = layout.pack(parts, variable.dtype)
        else:
            value = state[slot, by_variable[index][0].label]
        values.append(value)
    return values


def _canonical_state(
    saved: SavedOptimizer,
    optimizer: keras.Optimizer,
    targets: list[Target],
    weights: list[Weight],
    sources: Mapping[Weight, Stored],
) -> dict[tuple[str, str], np.ndarray]:
    """The file's state by (slot, label of a canonical weight). Other state has an empty label."""
    one, two = (len(_roles(optimizer, count)) for count in (1, 2))
    count = (len(saved.variables) - one) // (two - one) + 1 if two > one else 1
    roles = _roles(optimizer, count) if 0 < count <= len(weights) else []
    if len(roles) != len(saved.variables):
        raise CannotCarry("it was saved unbuilt, or for other variables or settings")
    shapes = {index: stored.shape for (_, index), stored in zip(roles, saved.variables)}
    shapes.pop(None, None)
    meanings = (
        _explain_variables(list(shapes.values()), saved, targets, weights, sources)
        if shapes
        else []
    )

    state: dict[tuple[str, str], np.ndarray] = {}
    for (slot, index), stored in zip(roles, saved.variables):
        if stored.shape != (() if index is None else shapes[index]):
            raise CannotCarry("it belongs to another kind of optimizer")
        meaning = "" if index is None else meanings[index]
        if isinstance(meaning, Layout):
            state |= {(slot, label): v for label, v in meaning.unpack(stored.read()).items()}
        else:
            state[slot, meaning] = stored.read()
    return state


def _explain_variables(
    shapes: list[Shape],
    saved: SavedOptimizer,
    targets: list[Target],
    weights: list[Weight],
    sources: Mapping[Weight, Stored],
) -> list[str | Layout]:
    """For each variable that the file's optimizer trained: its label, or a buffer's layout."""
    by_keys = {sources[weight].keys: weight for weight in weights if weight in sources}
    known = [by_keys.get(stored.keys) for stored in saved.trained or ()] or [None] * len(shapes)
    placed = set(known)
    pending = collections.deque(weight for weight in weights if weight not in placed)
    meanings: list[str | Layout] = []
    for shape, weight in zip(shapes, known):
        if weight is None and pending and pending[0].shape == shape:
            weight = pending.popleft()
        if weight is not None and weight.shape == shape:
            meanings.append(weight.label)
            continue
        layout = _buffer_from(pending[0], math.prod(shape), targets) if pending else None
        if (
            len(shape) != 1
            or layout is None
            or layout.shapes.keys()
            != {weight.label for weight in itertools.islice(pending, len(layout.shapes))}
        ):
            raise CannotCarry(f"it trained a variable of shape {shape} that the model lacks")
        meanings.append(layout)
        for _ in layout.shapes:
            pending.popleft()
    if pending:
        raise CannotCarry(f"it did not train {pending[0].label}")
    return meanings


def _buffer_from(first: Weight, size: int, targets: list[Target]) -> Layout | None:
    """The layout, by label, of a buffer of this size that would begin with this weight."""
    own = getattr(first.variable, "buffer_layout", None)
    if own and own.size == size:
        inside = [w for t in targets for w in t.weights.values() if w.variable is first.variable]
        labels = {weight.key: weight.label for weight in inside}
        return Layout(dataclasses.replace(field, name=labels[field.name]) for field in own.fields)
    start = next(i for i, target in enumerate(targets) if first in target.weights.values())
    weights = targets[start].weights
    if {"gamma", "beta"} <= weights.keys() and (2 * first.shape[0],) == (size,):
        return Layout(batch_norm_fields(size // 2, [weights["gamma"].label, weights["beta"].label]))
    found = cudnn_layout(targets[start:], size)
    return found[0] if found else None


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
    if not all(hasattr(inner, slot) for slot in saved.slots):
        raise CannotCarry("it belongs to another kind of optimizer")


def _innermost(optimizer: keras.Optimizer) -> keras.Optimizer:
    while hasattr(optimizer, "inner_optimizer"):
        optimizer = optimizer.inner_optimizer
    return optimizer
