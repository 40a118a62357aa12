"""The constants of an op that moves a window over images, with a stage on either side of it.

Its inputs are `x`, a batch of images or volumes with channels last, and any `kernel` and `bias`.
The norm before it has its tensors under the prefix `in_`, and the one after under `out_`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from keras_fusednorm.backend import Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.activations import LINEAR, Activation
from keras_fusednorm.ops.norm.op import Norm

Shape = Sequence[Any]  # A size may be None.
MOMENTS = ("mean", "offset", "variance")
IMAGES = ("x", "y", "convolved", "out_residual")  # The tensors that have a batch axis.


class Window(NamedTuple):
    """One spatial axis. The padding is with zeros, after the stage before."""

    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0


@dataclasses.dataclass(frozen=True)
class Stage:
    """What happens on one side of the window."""

    prefix: str
    norm: Norm | None = None
    activation: Activation = LINEAR  # The norm's own, if there is one.

    @classmethod
    def of(
        cls,
        prefix: str,
        axis: int,
        norm: Norm | None = None,
        activation: Activation = LINEAR,
        has_residual: bool = False,
    ) -> "Stage":
        """From the settings of some steps. `axis` is that of the channels."""
        if norm is not None:
            norm = norm.but(axis=axis, activation=activation, has_residual=has_residual)
        return cls(prefix, norm, activation)

    @property
    def measured(self) -> bool:
        return self.norm is not None and self.norm.measured

    @property
    def exists(self) -> bool:
        return self.norm is not None or self.activation != LINEAR

    def own(self, tensors: Tensors) -> Tensors:
        start = len(self.prefix)
        return {name[start:]: t for name, t in tensors.items() if name.startswith(self.prefix)}

    def named(self, tensors: Tensors) -> Tensors:
        return {self.prefix + name: tensor for name, tensor in tensors.items()}

    def gradients(self, wanted: Names) -> Names:
        return tuple(
            f"d{n[1 + len(self.prefix) :]}" for n in wanted if n.startswith(f"d{self.prefix}")
        )


@dataclasses.dataclass(frozen=True)
class Windowed(Op):
    derived = False
    reads: ClassVar[Any] = ("batch_norm", "activation", "padding")
    # Spectral normalization assigns to a kernel at every call, and the stock layers allow that.
    overwritten = ("kernel", "bias", *(p + n for p in ("in_", "out_") for n in Norm.overwritten))

    rows: Window
    columns: Window
    same: bool  # Whether Keras's `padding="same"` comes on top of the windows' own.
    before: Stage = dataclasses.field(default_factory=lambda: Stage("in_"))
    after: Stage = dataclasses.field(default_factory=lambda: Stage("out_"))
    measures: bool = False  # Whether it also gives y's moments, for a batch norm that runs later.
    slices: Window | None = None  # For volumes, which have one more axis before the rows.

    @property
    def windows(self) -> dict[str, Window]:
        """By the name of its field, that of each spatial axis."""
        found = {"slices": self.slices, "rows": self.rows, "columns": self.columns}
        return {name: window for name, window in found.items() if window is not None}

    def output_shape(self, shape: Shape, kernel: Shape) -> Shape:
        raise NotImplementedError

    def padded(self, padding: Sequence[Sequence[int]]) -> "Windowed":
        """With more zeros before and after each of the last spatial axes."""
        changed = {
            name: window._replace(before=window.before + before, after=window.after + after)
            for (name, window), (before, after) in zip([*self.windows.items()][::-1], padding[::-1])
        }
        return dataclasses.replace(self, **changed)  # type: ignore[arg-type]

    def output_sizes(self, shape: Shape, taps: Shape) -> list[int | None]:
        sizes = []
        for size, count, window in zip(shape[1:-1], taps, self.windows.values()):
            reach = 0 if self.same else (count - 1) * window.dilation
            zeros = window.before + window.after
            sizes.append(None if size is None else (size + zeros - reach - 1) // window.stride + 1)
        return sizes

    @property
    def constants(self) -> Names:
        stages = (self.before, self.after)
        return tuple(s.prefix + name for s in stages if s.norm for name in s.norm.constants)

    @property
    def reports(self) -> Names:
        moving = [s for s in (self.before, self.after) if s.norm and s.norm.momentum is not None]
        names = tuple(s.prefix + name for s in moving for name in ("next_mean", "next_variance"))
        return names + MOMENTS * self.measures

    @property
    def splits(self) -> bool:
        return not (self.before.measured or self.after.measured or self.measures)

    def batch_axis(self, name: str) -> int | None:
        return 0 if name.removeprefix("d") in IMAGES else None

    @property
    def saves(self) -> Names:
        statistics = tuple(f"{s.prefix}statistics" for s in (self.before, self.after) if s.norm)
        return (*statistics, "convolved") if self.after.exists else statistics
