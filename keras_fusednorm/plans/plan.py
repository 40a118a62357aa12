"""A plan: a list of actions that read and write slots. It is data, and holds no tensor."""

import dataclasses
from typing import Any, NamedTuple

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Site, backend
from keras_fusednorm.ops import arguments

Shape = tuple[Any, ...]  # A size may be None.
NO_BATCH = object()  # The `batch` of a weight's slot.


class Outline(NamedTuple):
    """All that a rule may know about a tensor."""

    shape: Shape = ()
    dtype: str = ""  # It is empty for anything but a dense tensor of known rank.
    has_mask: bool = False
    is_contiguous: bool = True
    site: Site = Site()

    @classmethod
    def of(cls, x: Any) -> "Outline":
        if not backend.is_dense(x) or getattr(x.shape, "rank", 0) is None:
            return cls()
        dtype, has_mask = arguments.dtype_of(x), internals.mask_of(x) is not None
        return cls(tuple(x.shape), dtype, has_mask, backend.is_contiguous(x), backend.site(x))


class Slot:
    """The place of one tensor. Without an outline, that is known only once the tensor is there."""

    def __init__(self, outline: Outline | None = None, batch: object = None) -> None:
        self.outline: Any = outline
        self.batch = batch or self  # Slots that share it have the same size of batch.

    def like(self, shape: Shape | None = None, is_contiguous: bool = True) -> "Slot":
        """For a tensor that is computed from this one."""
        shape = self.outline.shape if shape is None else tuple(shape)
        outline = self.outline._replace(shape=shape, has_mask=False, is_contiguous=is_contiguous)
        return Slot(outline, self.batch)


class Action(NamedTuple):
    """`work` takes the tensors of the inputs, and gives one for each output."""

    work: Any
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    steps: tuple[Any, ...] = ()  # The steps of the layers whose work it does.
    engine: Any = None  # None where the framework does that work.
    why: str = ""  # Why it is left to the framework.
    last_reads: tuple[Slot, ...] = ()  # The slots that nothing needs afterwards.


@dataclasses.dataclass(eq=False)
class Plan:
    actions: list[Action]
    inputs: list[Slot]
    result: Slot | None
    layers: list[Any]  # Those whose settings it was decided from.
    rest: Any = None  # What its driver needs to go on from its end.


def with_last_reads(actions: list[Action], kept: set[Slot]) -> list[Action]:
    """The executor then lets go of each tensor as early as it can."""
    needed, marked = set(kept), []
    for action in reversed(actions):
        last_reads = {*action.inputs, *action.outputs} - needed
        needed |= last_reads
        marked.append(action._replace(last_reads=tuple(last_reads)))
    return marked[::-1]
