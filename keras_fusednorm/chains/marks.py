"""What `accelerate` leaves on a layer: who owns it, and the methods that stand in for its own.

Layers may belong to several models. So a hook acts only under a model that was accelerated, or
where the call came in through a part of one. Anywhere else it hands over to the layer's own code.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.plans.keeping import Plans
from keras_fusednorm.walking import walk

MARK = "_accelerated"


class Choices(NamedTuple):
    """What `accelerate` was asked for."""

    engine: str = "auto"
    winograd: bool = True


class Mark:
    """Keras neither tracks it nor saves it."""

    def __init__(self) -> None:
        # By the `token` of each model that it is in. One that is only explained has no choices.
        self.owners: dict[object, Choices | None] = {}
        self.choices: Choices | None = None  # The latest of those.
        self.own_choices: Choices | None = None  # If this layer is one that was accelerated.
        self.token = object()
        self.hooks: dict[str, Any] = {}
        self.children: tuple[int, ...] = ()  # The layers that it had when it was last looked at.
        self.classes: frozenset[type] | None = None  # Those of all the layers in it.
        self.plans = Plans()  # For its calls from Python code.
        self.graph: Any = None  # For a Functional model.


class _Attributes(dict[str, Any]):
    """Takes the place of a layer's `__dict__`, and lists neither the mark nor the hooks.

    A hook holds on to the layer that it was put on, so in a copy it would compute with the
    original's weights. Whoever copies a layer lists its attributes, and so makes a stock layer.
    """

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed())

    def keys(self) -> Any:
        return self._listed().keys()

    def values(self) -> Any:
        return self._listed().values()

    def items(self) -> Any:
        return self._listed().items()

    def _listed(self) -> dict[str, Any]:
        listed = dict(super().items())
        mark = listed.pop(MARK, None)
        for name, hook in mark.hooks.items() if mark else ():
            if listed.get(name) is hook:
                del listed[name]
        return listed


def mark_of(layer: Any) -> Mark | None:
    return vars(layer).get(MARK) if isinstance(layer, keras.Layer) else None


def own(layer: keras.Layer, owners: dict[object, Choices | None]) -> Mark:
    if MARK not in vars(layer):
        object.__setattr__(layer, "__dict__", _Attributes(vars(layer), **{MARK: Mark()}))
    mark: Mark = vars(layer)[MARK]
    for token, choices in owners.items():
        mark.owners[token], mark.choices = choices, choices or mark.choices
    return mark


def classes_in(model: keras.Layer) -> frozenset[type]:
    """It only guides guesses, so it need not see a layer that is added deep inside the model."""
    mark: Mark = getattr(model, MARK)
    mark.classes = mark.classes or frozenset(type(layer) for _, layer in walk(model))
    return mark.classes


def disown(layer: keras.Layer, token: object) -> None:
    """With its last owner gone, a layer is as it was before the first."""
    if mark := mark_of(layer):
        mark.owners.pop(token, None)
        if mark.owners:
            mark.choices = next(filter(None, reversed(mark.owners.values())), None)
            return
        object.__setattr__(layer, "__dict__", dict(vars(layer)))


def put(layer: keras.Layer, name: str, make: Callable[[Any], Any]) -> None:
    """Puts a hook in place of a method, unless the user has put something there."""
    if name not in vars(layer):
        vars(layer)[MARK].hooks[name] = vars(layer)[name] = make(layer)


def remove(layer: keras.Layer, name: str) -> None:
    if (hook := vars(layer)[MARK].hooks.pop(name, None)) and vars(layer).get(name) is hook:
        del vars(layer)[name]


def choices_at_entry(layer: keras.Layer, mark: Mark) -> Choices | None:
    entry = internals.outermost_layer()
    # A backward pass recomputes a layer outside any model, and has to find it as it was.
    if entry is None or internals.is_rematerialized(layer):
        return mark.choices
    at_entry = mark_of(entry)
    return at_entry.choices if at_entry else None
