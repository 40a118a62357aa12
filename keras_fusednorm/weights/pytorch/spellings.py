"""Remembers how a file spelled each layer's weights, so that they can go out as they came in."""

import weakref
from typing import NamedTuple

import keras

from keras_fusednorm.weights.contents import Names, joined
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.pytorch.attention import Style
from keras_fusednorm.weights.pytorch.forms import Form
from keras_fusednorm.weights.targets import Target


class Spelling(NamedTuple):
    module: Names  # For a projection, the attention module's.
    forms: dict[str, Form]
    style: Style | None
    is_transposed: bool
    is_parameter: bool  # Whether the last of the names is a parameter's, and no module's.


_BY_LAYER: weakref.WeakKeyDictionary[keras.Layer, dict[Names, Spelling]] = (
    weakref.WeakKeyDictionary()
)


def remember(pairs: list[Pair]) -> None:
    for pair in pairs:
        saved = pair.saved
        names = saved.names if saved.former_names is None else saved.former_names
        module = names[:-1] if saved.style else names
        spelling = Spelling(module, pair.forms, saved.style, saved.transposed, saved.is_parameter)
        _BY_LAYER.setdefault(pair.target.layer, {})[_part(pair.target)] = spelling


def recall(target: Target) -> Spelling | None:
    return _BY_LAYER.get(target.layer, {}).get(_part(target))


def respelled(names: Names, like: Names) -> Names:
    """Puts the file's dots back: `layer1_0_conv` becomes `layer1.0.conv`."""
    found, rest = list[str](), list(like)
    for name in reversed(names):
        counts = (n for n in range(1, len(rest) + 1) if joined(*rest[-n:]) == joined(name))
        if count := next(counts, 0):
            name, rest = ".".join(rest[-count:]), rest[:-count]
        found.insert(0, name)
    return tuple(found)


def _part(target: Target) -> Names:
    """Tells apart the cells of a packed layer, and the halves of a separable convolution."""
    return tuple(weight.key or role for role, weight in target.weights.items())
