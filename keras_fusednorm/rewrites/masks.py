"""Spells out, in stock layers and ops, what this package's layers do with a mask."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import KerasTensor, layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.layers.packed_rnn import PackedRNN
from keras_fusednorm.rewrites.graph import Step
from keras_fusednorm.rewrites.survey import Survey


class Macro(NamedTuple):
    """Stands in a step for the calls that `function` makes on symbolic tensors."""

    name: str
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def are_known(step: Step, survey: Survey) -> bool:
    """Whether the graph has a tensor for the mask of a step's input, if that has a mask."""
    x = step.inputs[0]
    given = step.kwargs.get("mask") is not None or internals.mask_of(x) is not None
    return given or not survey.may_have_mask(x)


def with_mask(x: KerasTensor, mask: KerasTensor | None) -> KerasTensor:
    """A model is the one stock layer that puts the mask that it is given on its input."""
    if mask is None:
        return x
    inner = keras.Input(batch_shape=x.shape, dtype=x.dtype)
    carrier = keras.Model(inner, layers.Identity(dtype=x.dtype)(inner))
    carrier.supports_masking = True
    return carrier(x, mask=mask)


def add(addends: Sequence[KerasTensor]) -> KerasTensor:
    return keras.ops.add(*addends)


def is_plain_add(operation: Any) -> bool:
    return type(operation) is layers.Add or (
        isinstance(operation, Macro) and operation.function is add
    )


def add_keeping_last_mask(addends: Sequence[KerasTensor]) -> KerasTensor:
    """The `Add` layer would merge the two masks, and change the masked values."""
    other, x = addends
    other = other if other.dtype == x.dtype else keras.ops.cast(other, x.dtype)
    return with_mask(other + x, internals.mask_of(x))


@dataclasses.dataclass
class Levels:
    """A packed stack as its twin's layers, each given the mask and its own states."""

    packed: PackedRNN
    twin: keras.Layer

    def __call__(
        self, x: KerasTensor, initial_state: Any = None, mask: Any = None, **kwargs: Any
    ) -> list[KerasTensor]:
        mask = internals.mask_of(x) if mask is None else keras.tree.flatten(mask)[0]
        levels = self.twin.layers if self.packed.num_layers > 1 else [self.twin]
        states, final = keras.tree.flatten(initial_state) if initial_state is not None else [], []
        each = len(states) // len(levels)
        for index, level in enumerate(levels):
            given = {"initial_state": states[index * each :][:each]} if states else {}
            given |= {} if mask is None else {"mask": mask}
            x, *own = keras.tree.flatten(self._prepared(level)(x, **given, **kwargs))
            final += own
        return [with_mask(x, mask) if self.packed.return_sequences else x, *final]

    def _prepared(self, level: keras.Layer) -> keras.Layer:
        """The level, but returning its states if the packed layer does."""
        if level.return_state != self.packed.return_state:
            internals.forget_calls(level)
        for part in (
            level,
            getattr(level, "forward_layer", level),
            getattr(level, "backward_layer", level),
        ):
            part.return_state = self.packed.return_state
        level.supports_masking = False
        return level
