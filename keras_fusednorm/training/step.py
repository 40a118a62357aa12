"""What the parts of one of Keras's own training steps tell each other.

No code of the user's sees a gradient there before the optimizer does. So an embedding can hand on
its gradient as rows, and the loss can read the logits from before the model's softmax.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import keras

from keras_fusednorm.backend import Tensor, backend

_this_thread = threading.local()


@dataclasses.dataclass
class TrainingStep:
    takes_rows: bool  # Whether nothing computes with a gradient on its way to the kernel.
    has_stock_loss: bool  # Whether the targets that the loss is given are the step's data.
    rows: dict[int, Any] = dataclasses.field(default_factory=dict)  # For `backend.as_rows`.
    _softmaxes: list[tuple[Tensor, Tensor, Any]] = dataclasses.field(default_factory=list)

    def note_softmax(self, logits: Tensor, y: Tensor) -> None:
        self._softmaxes.append((logits, y, _changes(logits, y)))

    def logits_of(self, probabilities: Tensor) -> Tensor | None:
        for logits, y, changes in self._softmaxes:
            if y is probabilities and changes == _changes(logits, y):
                return logits
        return None


def _changes(*tensors: Tensor) -> list[int]:
    return [backend.changes_of(tensor) for tensor in tensors]


def current() -> TrainingStep | None:
    return getattr(_this_thread, "step", None)


@contextlib.contextmanager
def running(step: TrainingStep) -> Iterator[None]:
    outer, _this_thread.step = current(), step
    try:
        yield
    finally:
        _this_thread.step = outer
        backend.forget_rows(step.rows)


def noted_softmax(logits: Tensor) -> Tensor:
    """Keras's softmax. The loss can then find its input."""
    y = keras.activations.softmax(logits)
    if step := current():
        step.note_softmax(logits, y)
    return y


def call_noting_logits(layer: keras.Layer, x: Tensor) -> Tensor:
    """The `call` of a layer whose activation is the softmax."""
    return type(layer).call(with_attributes(layer, activation=noted_softmax), x)


def with_attributes(original: Any, **changed: Any) -> Any:
    """A shallow copy, so that no other thread sees the change."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changed)
    return copy
