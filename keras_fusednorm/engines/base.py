"""What an op offers the engines, and what an engine offers the ops."""

import abc
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from keras_fusednorm.backend import CustomGradient, Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names, without_gradients


class Style(NamedTuple):
    """How an engine wants formulas worked out."""

    wide: bool = False  # In float64, where Keras's ops keep it.
    for_xla: bool = False  # Arranged for XLA's loops. Nothing differentiates those.

    def dtype(self, given: str) -> str:
        return (
            "float64" if given == "float64" else backend.widest_float() if self.wide else "float32"
        )


class Request(NamedTuple):
    """What an engine needs to know to accept or decline a call."""

    kernel: str  # The op's name.
    dtype: Any
    in_xla: bool = False
    on_gpu: bool = False
    plain: bool = False  # Only the framework's own ops will do.
    sharded: bool = False
    derived: bool = True  # Whether the op's formulas have a backward pass.
    splits: bool = True  # Whether it can run on each part of a batch by itself.


class Use(NamedTuple):
    """What an op's speed beside the framework's depends on."""

    dtype: str
    shape: Sequence[Any]  # The input's, as the op takes it. A size may be None.
    kernel: Sequence[Any] = ()  # The shape of its weights.
    is_channels_first: bool = False
    has_steps: bool = False  # Whether it is likely to apply the layers around it.
    trains: bool = True


class Op:
    """One op's constants, as a frozen dataclass. Its tensors go by name, in a dictionary.

    Its two modules each have `forward(op, tensors, wanted)` and `backward(op, tensors, wanted)`,
    which return at least the results that are `wanted`. Formulas also take a `Style`.
    """

    kernel: ModuleType
    formulas: ModuleType
    # Whether `formulas` has a backward pass. If not, the framework differentiates the forward one.
    derived: ClassVar[bool] = True

    name: ClassVar[Any]
    # The kinds of steps that its kernel can apply, in this order, as it reads and as it writes.
    reads: ClassVar[Any] = ()
    writes: ClassVar[Any] = ()
    # Whether the framework has a tuned kernel for it. Then only the native engine can gain.
    competes: ClassVar[bool] = False
    # `CustomGradient` says what each of these means.
    outputs: ClassVar[Any] = ("y",)
    reports: ClassVar[Any] = ()
    saves: ClassVar[Any] = ()
    constants: ClassVar[Any] = ()
    overwritten: ClassVar[Any] = ()
    released: ClassVar[Any] = ()  # It holds for the native kernel.
    optional: ClassVar[Any] = ()

    splits: ClassVar[Any] = True  # Whether it can run on each part of a batch by itself.
    shared: ClassVar[
        Any
    ] = ()  # The tensors without a batch axis. Their gradients have none either.

    @property
    def word(self) -> str:
        """As `explain` calls it."""
        return str(self.name).replace("_", " ")

    def why_slower(self, use: Use) -> str | None:
        """Why "auto" leaves this use of it to the framework."""
        return None

    def batch_axis(self, name: str) -> int | None:
        return None if name in self.shared or name.removeprefix("d") in self.shared else 0

    def stand_ins(self, known: Tensors) -> Tensors:
        """For the inputs that were released: others that give the same results and derivatives."""
        return {}

    def forward(self, engine: "Engine", tensors: Tensors, keep: bool) -> Tensors:
        """An op may put a pass together from several, or from another op's."""
        return engine.forward(self, tensors, self.outputs + self.reports + self.saves * keep)

    def backward(self, engine: "Engine", tensors: Tensors, wanted: Names) -> Tensors:
        return engine.backward(self, tensors, wanted)

    def by_vendor(self, tensors: Tensors) -> Tensors | None:
        """The results from `backend.vendor`, or None for a case that it would get wrong."""
        return None


class Engine(abc.ABC):
    """A way to run any op's passes. Engines trust their arguments: `ops` has checked them."""

    name: str

    def why_missing(self) -> str | None:
        """Why this engine cannot run anything in this process."""
        return None

    def why_not(self, request: Request) -> str | None:
        """Why this engine cannot run this call."""
        return self.why_missing()

    @abc.abstractmethod
    def forward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors: ...

    @abc.abstractmethod
    def backward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors: ...

    def run(self, op: Op, inputs: Tensors) -> Tensors:
        """The op's results, with gradients."""
        return (
            self._with_own_backward(op, inputs, op.saves)
            if op.derived
            else self._with_autodiff(op, inputs)
        )

    def _with_autodiff(self, op: Op, inputs: Tensors) -> Tensors:
        return without_gradients(op.forward(self, inputs, False), but=op.outputs)

    def run_later(self, op: Op, inputs: Tensors) -> Tensor:
        """The op's y, which is not computed unless it is read."""
        return backend.differentiable_later(self._rule(op, op.saves), inputs)

    def _with_own_backward(self, op: Op, inputs: Tensors, saves: Names) -> Tensors:
        return backend.differentiable(self._rule(op, saves), inputs)

    def _rule(self, op: Op, saves: Names) -> CustomGradient:
        return CustomGradient(
            functools.partial(op.forward, self),
            functools.partial(op.backward, self),
            functools.partial(op.forward, REFERENCE, keep=False),
            op.outputs, op.reports, saves, op.constants, op.overwritten, optional=op.optional,
        )  # fmt: skip


class Reference(Engine):
    """The formulas as they stand, in Keras's own ops."""

    name = "reference"

    def __init__(self, style: Style) -> None:
        self._style = style

    def forward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return op.formulas.forward(op, tensors, wanted, self._style)

    def backward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return op.formulas.backward(op, tensors, wanted, self._style)

    def run(self, op: Op, inputs: Tensors) -> Tensors:
        return super().run(op, inputs) if self._style.wide else self._with_autodiff(op, inputs)


REFERENCE = Reference(Style(wide=True))
# For an export, and wherever nothing faster applies: no float64, and no custom gradient.
PLAIN = Reference(Style())
