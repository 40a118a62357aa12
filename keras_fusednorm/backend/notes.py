"""Notes on tensors, of how each was made. They let one layer read through another's result."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Tensor = Any


class Shown(NamedTuple):
    """An op that Python code has called, where the framework shows it."""

    name: str  # As `keras.ops` would call its class.
    apply: Callable[..., Tensor]
    negative_slope: float = 0.0

    def __call__(self, *operands: Tensor) -> Tensor:
        slope = [self.negative_slope] if self.name == "LeakyRelu" else []
        return self.apply(*operands, *slope)


OnShown = Callable[[Shown, Sequence[Tensor]], Tensor | None]


class Notes:
    """Those of one call of a model. This class keeps none, as is right for an eager framework."""

    drops_unread = False  # Whether the framework's own ops cost nothing if nobody reads them.
    looks_back = False  # Whether `made_by` knows anything.

    def is_open(self, tensor: Tensor) -> bool:
        """Whether a reader that is called now may read through this tensor."""
        return False

    def attach(self, tensor: Tensor, note: Any, sources: Sequence[Tensor]) -> None:
        """The note holds until the tensor, or one of its sources, is changed."""

    def read(self, tensor: Tensor) -> Any:
        return None

    def made_by(self, tensor: Tensor) -> tuple[Shown, Sequence[Tensor]] | None:
        return None

    def showing_ops(self) -> contextlib.AbstractContextManager[Any]:
        """For a framework that shows the ops which are called only while it is asked to."""
        return contextlib.nullcontext()

    def is_unread(self, tensor: Tensor) -> bool:
        """Whether it has not been computed, and will not be unless it is read."""
        return self.drops_unread

    def plain(self, tensor: Tensor) -> Tensor:
        """An ordinary tensor of the same value and history."""
        return tensor

    def with_detour(
        self, y: Tensor, stepwise: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> Tensor:
        """y is `stepwise(*inputs)`, but was computed by reading through some of those."""
        return y

    def close(self) -> None:
        """The call has ended."""


class NotesInGraph(Notes):
    """While a graph is traced. Its tensors never change, and it drops what nobody reads."""

    drops_unread = True

    def __init__(self) -> None:
        self._notes: dict[int, tuple[Tensor, Any]] = {}  # The tensor is held, to keep its `id`.

    def is_open(self, tensor: Tensor) -> bool:
        return True

    def attach(self, tensor: Tensor, note: Any, sources: Sequence[Tensor]) -> None:
        self._notes[id(tensor)] = tensor, note

    def read(self, tensor: Tensor) -> Any:
        found = self._notes.get(id(tensor))
        return found[1] if found and self.is_open(tensor) else None

    def close(self) -> None:
        self._notes.clear()
