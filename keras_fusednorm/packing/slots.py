"""An optimizer's variables as they would be if it trained the twins of the packed layers.

A *slot* is a variable that an optimizer keeps for a weight, such as its momentum. Most have their
weight's shape, so a buffer's slot is cut up by the layout of the buffer itself.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops.arguments import as_tensor
from keras_fusednorm.packing.layout import Layout

Shape = tuple[int, ...]
# What one of an optimizer's variables is: a slot's name and the index of the variable that it
# belongs to, or a name and None for the likes of the step count.
Role = tuple[str, int | None]


class Weight(NamedTuple):
    """One that the twin would train."""

    holder: keras.Variable  # The variable that is trained in its place.
    shape: Shape
    name: str | None = None  # Its name in the holder's layout, if that is a buffer.
    view: Any = None  # What stands for it in the framework's own checkpoints.


@dataclasses.dataclass(frozen=True, eq=False)
class TwinWeights:
    """Each variable of a packed layer holds these as `twin_weights`, in the twin's order."""

    weights: Sequence[Weight]


@dataclasses.dataclass(frozen=True)
class Piece:
    """One of the twin optimizer's variables: one of the real optimizer's, or a part of it."""

    index: int  # In the real optimizer's `variables`.
    layout: Layout | None = None
    name: str = ""

    def shape_in(self, whole: keras.Variable) -> Shape:
        return self.layout.shapes[self.name] if self.layout else tuple(whole.shape)

    def cut(self, whole: Tensor) -> Tensor:
        return self.layout.unpack(whole)[self.name] if self.layout else whole

    def put(self, whole: Tensor, value: Tensor) -> Tensor:
        return self.layout.replace(whole, {self.name: value}) if self.layout else value


@dataclasses.dataclass(frozen=True)
class Slots:
    """The canonical form of an optimizer's variables.

    Attributes:
        trained: What the twin optimizer trains.
        pieces: One for each of its variables.
        twin: A miniature of it.
        real: A miniature of the real optimizer.
    """

    trained: list[Weight]
    pieces: list[Piece]
    twin: "Miniature"
    real: "Miniature"

    def shapes(self, variables: Sequence[keras.Variable]) -> list[Shape]:
        return [piece.shape_in(variables[piece.index]) for piece in self.pieces]

    def to_canonical(self, variables: Sequence[keras.Variable]) -> list[np.ndarray]:
        values = [variable.numpy() for variable in variables]
        return [piece.cut(values[piece.index]) for piece in self.pieces]

    def from_canonical(
        self, variables: Sequence[keras.Variable], canonical: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        values = [variable.numpy() for variable in variables]
        for piece, value in zip(self.pieces, canonical, strict=True):
            values[piece.index] = piece.put(values[piece.index], value)
        return values

    def access(
        self, piece: Piece, variable: keras.Variable
    ) -> tuple[Callable[[], Tensor], Callable[[Tensor], None]]:
        """Functions that read and write a piece of this variable, eagerly or in a graph."""

        def write(value: Tensor) -> None:
            variable.assign(piece.put(as_tensor(variable), value))

        return lambda: piece.cut(as_tensor(variable)), write


class Miniature:
    """A copy of an optimizer, built for tiny variables, which shows what each of its own is for."""

    def __init__(self, optimizer: keras.Optimizer, weights: Sequence[Weight]) -> None:
        with internals.outside_scopes(), backend.eagerly():
            self.optimizer = internals.unbuilt_copy(optimizer)
            self.trained = [_tiny(weight, index) for index, weight in enumerate(weights)]
            self.optimizer.build(self.trained)
        self.roles = _roles(self.optimizer.variables)

    @classmethod
    def for_vectors(cls, optimizer: keras.Optimizer, count: int) -> "Miniature":
        return cls(optimizer, [Weight(None, (1,))] * count)

    def has_own_shape(self, index: int) -> bool:
        """Whether this variable of the optimizer has the shape of the one that it belongs to."""
        owner = self.roles[index][1]
        shape = self.optimizer.variables[index].shape
        return owner is not None and tuple(shape) == tuple(self.trained[owner].shape)


def canonical(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> Slots | None:
    """For an optimizer that trains these variables. None if its slots have no such form."""
    trained = _twins_of(variables)
    as_they_are = [Weight(variable, tuple(variable.shape)) for variable in variables]
    try:
        twin, real = Miniature(optimizer, trained), Miniature(optimizer, as_they_are)
    except (TypeError, NotImplementedError):  # Its config does not rebuild it.
        return None

    def key(slot: str, weights: Sequence[Weight], owner: int | None) -> tuple[str, int | None]:
        return slot, None if owner is None else id(weights[owner].holder)

    places = {key(slot, as_they_are, owner): i for i, (slot, owner) in enumerate(real.roles)}
    pieces = []
    for index, (slot, owner) in enumerate(twin.roles):
        place = places.get(key(slot, trained, owner))
        weight = None if owner is None else trained[owner]
        if place is None:
            return None
        if weight is None or weight.name is None:
            pieces.append(Piece(place))
        elif twin.has_own_shape(index) and real.has_own_shape(place):
            layout = slot_layout(weight.holder.buffer_layout, slot)
            pieces.append(Piece(place, layout, weight.name))
        else:
            return None
    is_whole = len({piece.index for piece in pieces}) == len(places)
    return Slots(trained, pieces, twin, real) if is_whole else None


def slot_layout(layout: Layout, slot: str) -> Layout:
    """A spare stretch never trains, so it is part of no slot but the weights' moving average."""
    return layout if slot == "average" else layout.with_spares_apart()


def _twins_of(variables: Sequence[keras.Variable]) -> list[Weight]:
    given, weights, seen = set(map(id, variables)), [], set()
    for variable in variables:
        twins = getattr(variable, "twin_weights", None)
        if twins is None:
            weights.append(Weight(variable, tuple(variable.shape)))
        elif twins not in seen:
            seen.add(twins)
            weights += [weight for weight in twins.weights if id(weight.holder) in given]
    return weights


def _tiny(weight: Weight, index: int) -> keras.Variable:
    """It keeps what an optimizer may decide by: the rank, the name, and how it is updated."""
    path = getattr(weight.holder, "path", "").replace("/", "_")
    shape = tuple(range(2, 2 + len(weight.shape)))
    variable = keras.Variable(np.zeros(shape, "float32"), name=f"{path}_tiny{index}x")
    variable.overwrite_with_gradient = getattr(weight.holder, "overwrite_with_gradient", False)
    return variable


def _roles(variables: Sequence[keras.Variable]) -> list[Role]:
    """Keras names a slot after its variable."""
    roles: dict[Role, None] = {}
    for variable in variables:
        match = re.search(r"_tiny(\d+)x_(.+)", variable.name)
        name, index = (match[2], int(match[1])) if match else ("scalar", None)
        while (name, index) in roles:  # Tells them apart by their order.
            name += "'"
        roles[name, index] = None
    return list(roles)
