"""What one layer hands to the next: a tensor, with the steps that are not yet applied to it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.chains import report
from keras_fusednorm.chains.norm_call import NormCall
from keras_fusednorm.chains.report import Part
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.activations import LINEAR, Activation
from keras_fusednorm.ops.dropout import Dropout

Shape = tuple[int | None, ...]


class Producer(Protocol):
    """A kernel that waits to learn what it can apply as it writes."""

    @property
    def shape(self) -> Shape: ...

    @property
    def norm_before(self) -> NormCall | None: ...

    def takes(self, norm: NormCall, residual: Tensor | None = None) -> bool: ...

    def finish(
        self,
        norm: NormCall | None,
        activation: Activation,
        parts: Sequence[Part],
        residual: Tensor | None = None,
    ) -> Tensor:
        """The result, with these applied to it."""

    def measure(self) -> "Measured":
        """The plain result, and its moments for a batch norm."""


class Measured(NamedTuple):
    tensor: Tensor
    moments: Tensors
    axis: int
    parts: tuple[Part, ...]  # What the kernel that measured it has computed.


class Pending(NamedTuple):
    """`pad(activation(norm(source) + residual))`, where each step is optional.

    A `dropout` applies to the residual, or without one to the source. It never comes with a norm.
    """

    source: Tensor  # With a `producer`, that one's input.
    producer: Producer | None = None
    norm: NormCall | None = None
    residual: Tensor | None = None
    dropout: Dropout | None = None
    activation: Activation = LINEAR
    padding: Sequence[Sequence[int]] | None = None  # For each axis, the batch's included.
    unpadded: "Value | None" = None  # The value that the padding was added to.
    parts: tuple[Part, ...] = ()  # The layers that these steps stand for.
    # Computes it with the last layer's own code, for the steps that are not worth a kernel.
    by_stock: Callable[[], Tensor] | None = None

    @property
    def shape(self) -> Shape:
        shape = self.producer.shape if self.producer else tuple(self.source.shape)
        if self.padding is None:
            return shape
        return tuple(n if n is None else n + sum(zeros) for n, zeros in zip(shape, self.padding))

    @property
    def is_plain(self) -> bool:
        """Whether it is just its source."""
        return len(self.parts) == 0 and self.producer is None

    @property
    def is_dropped(self) -> bool:
        """Whether it is just its source after dropout."""
        return self.dropout is not None and self.residual is None

    @property
    def is_open(self) -> bool:
        """Whether a residual or an activation could still come next."""
        return self.activation == LINEAR and self.padding is None

    @property
    def has_kernel(self) -> bool:
        return self.padding is None and bool(self.norm or self.producer)

    @property
    def norms(self) -> list[NormCall]:
        before = self.producer.norm_before if self.producer else None
        return [norm for norm in (before, self.norm) if norm]

    @property
    def tensors(self) -> list[Tensor]:
        """All that it is computed from, but for a producer's weights."""
        found = [self.source, self.residual, *(self.norm.tensors.values() if self.norm else ())]
        return [tensor for tensor in found if tensor is not None]

    def then(self, part: Part, **steps: Any) -> "Pending":
        return self._replace(parts=(*self.parts, part), **steps)

    def grounded(self) -> "Pending":
        """The same value, with its producer run, so that the source is its true one."""
        if self.producer is None:
            return self
        if self.norm and self.norm.wants_moments and self.producer.takes(self.norm):
            return self._replace(producer=None).on(self.producer.measure())
        return self._replace(source=self.producer.finish(None, LINEAR, ()), producer=None)

    def on(self, measured: Measured) -> "Pending":
        """Its norm takes the moments that came with the source."""
        assert self.norm is not None
        report.measured_for(measured.parts)
        return self._replace(source=measured.tensor, norm=self.norm.given(measured.moments))

    def compute(self, later: bool = False) -> Tensor:
        """With `later`, an eager framework does the work only if the result is read."""
        if self.dropout and self.is_dropped:  # The layer's own code would choose other values.
            return self.dropout.apply(self.source)
        if not self.has_kernel:
            return self.by_stock() if self.by_stock else self.source
        producer, norm = self.producer, self.norm
        if producer and (norm is None or producer.takes(norm, self.residual)):
            return producer.finish(norm, self.activation, self.parts, self.residual)
        return self.grounded()._normalized(later)

    def _normalized(self, later: bool) -> Tensor:
        assert self.norm is not None
        inputs, engine = {"x": self.source, **self.norm.tensors}, self.norm.engine
        if self.residual is not None:
            inputs["x"], inputs["residual"] = backend.broadcast_together(self.source, self.residual)
        op = self.norm.op.but(activation=self.activation, has_residual=self.residual is not None)
        report.ran(self.parts, engine.name)
        if later:
            return engine.run_later(op, inputs)
        results = engine.run(op, inputs)
        self.norm.finish(results)
        return results["y"]


class Value:
    """A layer's input. A rule either takes what is pending in it, or asks for its tensor."""

    may_be_shared = False  # Whether it may have readers that nobody knows of.

    def __init__(self, pending: Pending, is_shared: bool = False) -> None:
        self.unfinished = pending
        self.is_shared = is_shared  # Whether other layers read it too. Then none may take it.
        self.is_taken = False
        self.measured: Measured | None = None

    @classmethod
    def of(cls, tensor: Any, is_shared: bool = False) -> "Value":
        return cls(Pending(tensor), is_shared)

    @property
    def pending(self) -> Pending:
        """What this reader could take. A rule that can apply dropout reads `unfinished`."""
        is_opaque = self.is_shared or self.unfinished.dropout is not None
        return Pending(self.tensor()) if is_opaque else self.unfinished

    @property
    def shape(self) -> Shape:
        return self.unfinished.shape

    @property
    def dtype(self) -> str:
        return arguments.dtype_of(self.unfinished.source)

    @property
    def is_dense_float(self) -> bool:
        source = self.unfinished.source
        return (
            backend.is_dense(source)
            and getattr(source.shape, "rank", 0) is not None
            and self.dtype in arguments.FLOATS
        )

    @property
    def has_mask(self) -> bool:
        pending = self.unfinished
        return pending.is_plain and internals.mask_of(pending.source) is not None

    def take(self) -> Pending:
        pending, self.is_taken = self.pending, True
        if pending.unpadded:
            pending.unpadded.is_taken = True
        return pending

    def tensor(self) -> Tensor:
        if not self.unfinished.is_plain:
            self.resolve(self.unfinished.compute())
        return self.unfinished.source

    def resolve(self, tensor: Tensor) -> None:
        """From now on this tensor, which a kernel may have written on the side, stands for it."""
        self.unfinished = Pending(tensor)
