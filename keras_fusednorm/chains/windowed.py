"""One call of a convolution, a dense or a pooling layer, which waits to learn what follows it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras

from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.chains import report
from keras_fusednorm.chains.norm_call import NormCall
from keras_fusednorm.chains.pending import Measured, Pending, Shape, Value
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.ops import arguments, windows
from keras_fusednorm.ops.activations import LINEAR, Activation
from keras_fusednorm.ops.windows.settings import MOMENTS, Stage, Window, Windowed


class Geometry(NamedTuple):
    """How a layer's window moves, in the words of Keras's arguments."""

    size: Sequence[int]
    strides: Sequence[int]
    dilation_rate: Sequence[int]
    padding: str
    data_format: str

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def channel_axis(self) -> int:
        return 1 if self.data_format == "channels_first" else self.rank + 1


@dataclasses.dataclass
class WindowedCall:
    part: Part
    engine: Engine
    make_op: Callable[..., Windowed]  # It takes the fields that all such ops share.
    geometry: Geometry
    weights: Tensors  # A kernel among them has two spatial axes.
    before: Pending
    takes_stage: bool = True  # Whether it can apply a norm and an activation as it reads.
    takes_padding: bool = True
    takes_residual: bool = False  # Whether it can add one as it writes.
    shape: Shape = ()  # The result's. Every later rule asks for it, so it is worked out once.

    def __post_init__(self) -> None:
        if len(self.shape) == 0:
            self.shape = self._output_shape()

    @property
    def norm_before(self) -> NormCall | None:
        return self.before.norm

    @property
    def is_empty(self) -> bool:
        return any(size is not None and size < 1 for size in (*self.before.shape, *self.shape))

    @property
    def parts(self) -> tuple[Part, ...]:
        return *self.before.parts, self.part

    def why_slower(self, call: Call) -> str | None:
        """For the kernels that compete with the framework's best: why it keeps this call."""
        if (why := call.why_framework_wins(self.engine)) or call.choices.engine == "native":
            return why
        if self.geometry.channel_axis == 1:
            return "the framework is faster with channels first"
        op = self._bare_op()
        if op.is_plain_product(self._kernel_shape) and (why := call.why_plain_product_stays()):
            return why
        return op.why_slower(self._images_shape, self._kernel_shape)

    def reading(self, x: Value) -> "WindowedCall":
        self.before = self._take(x)
        return self

    def followed_by(self, call: Call) -> Pending | Tensor:
        """With the layer's own activation."""
        fused, last = call.own_activation()
        if last is not keras.activations.linear:
            return last(self.finish())
        return Pending(self.before.source, self, activation=fused)

    def takes(self, norm: NormCall, residual: Tensor | None = None) -> bool:
        if residual is not None:
            # Where a norm measures, the last pass is its own. An unknown size might broadcast.
            is_measured = any(each and each.op.measured for each in (norm, self.before.norm))
            if is_measured or not self.takes_residual or None in self.shape[1:]:
                return False
        on_channels = norm.op.axis == self.geometry.channel_axis and not norm.op.groups
        return on_channels and norm.engine.name == self.engine.name

    def finish(
        self,
        norm: NormCall | None = None,
        activation: Activation = LINEAR,
        parts: Sequence[Part] = (),
        residual: Tensor | None = None,
    ) -> Tensor:
        self._report(parts)
        return self._run(norm, activation, residual)["y"]

    def measure(self) -> Measured:
        self._report(())
        results = self._run(None, LINEAR, measures=True)
        moments = arguments.only(results, *MOMENTS)
        return Measured(results["y"], moments, self.geometry.channel_axis, self.parts)

    @property
    def _images_shape(self) -> Shape:
        """A sequence is an image of one row."""
        batch, *sizes = self.before.shape
        channels = sizes.pop(self.geometry.channel_axis - 1)
        return batch, *[1] * (2 - self.geometry.rank), *sizes, channels

    @property
    def _kernel_shape(self) -> Shape:
        return tuple(self.weights["kernel"].shape) if "kernel" in self.weights else ()

    def _output_shape(self) -> Shape:
        batch, *sizes, channels = self._bare_op().output_shape(
            self._images_shape, self._kernel_shape
        )
        sizes = sizes[2 - self.geometry.rank :]
        is_first = self.geometry.channel_axis == 1
        return (batch, channels, *sizes) if is_first else (batch, *sizes, channels)

    def _take(self, x: Value) -> Pending:
        """As much of the input's pending steps as the kernel can apply."""
        pending = x.pending
        if pending.padding is not None:
            pads_channels = any(pending.padding[self.geometry.channel_axis])
            if pads_channels or not self.takes_padding:
                return Pending(x.tensor())
        if self._reads(pending):
            return x.take().grounded()
        if pending.unpadded is None:
            return Pending(x.tensor())
        return Pending(pending.unpadded.tensor(), padding=pending.padding, parts=pending.parts[-1:])

    def _reads(self, pending: Pending) -> bool:
        norm = pending.norm
        if pending.residual is not None or (norm and not self.takes(norm)):
            return False
        # The kernel before applies all this for nothing as it writes, unless it has to measure
        # first. A lone rectifier is better read, since its gradient then needs no pass of its own.
        is_measured = (
            norm and norm.wants_moments and pending.producer and pending.producer.takes(norm)
        )
        is_rectifier = not norm and pending.activation.kind in ("relu", "leaky_relu")
        if pending.producer and not (is_measured or is_rectifier):
            return False
        return self.takes_stage or not (norm or pending.activation != LINEAR)

    def _report(self, after: Sequence[Part]) -> None:
        """Each norm's row has its own side, and this layer's has all."""
        if report.current() is None:
            return
        report.ran([part for part in self.before.parts if part.word != "padding"], self.engine.name)
        report.ran(after, self.engine.name)
        report.ran([*self.parts, *after], self.engine.name, only=self.part)

    def _bare_op(self) -> Windowed:
        """For an input that has its padding already."""
        return self._op(None, Stage("in_"), Stage("out_"), measures=False)

    def _op(
        self, padding: windows.Padding | None, before: Stage, after: Stage, measures: bool
    ) -> Windowed:
        geometry = self.geometry
        zeros = [(0, 0)] * geometry.rank
        if padding is not None:
            spatial = (axis for axis in range(1, len(padding)) if axis != geometry.channel_axis)
            zeros = [(padding[axis][0], padding[axis][1]) for axis in spatial]
        if geometry.padding == "causal":
            reach = geometry.dilation_rate[0] * (geometry.size[0] - 1)
            zeros = [(zeros[0][0] + reach, zeros[0][1])]
        steps = zip(geometry.strides, geometry.dilation_rate, zeros)
        moving = [Window(stride, dilation, *sides) for stride, dilation, sides in steps]
        rows, columns = [Window(), Window(), *moving][-2:]
        return self.make_op(rows, columns, geometry.padding == "same", before, after, measures)

    def _as_operand(self, x: Tensor) -> Tensor:
        return windows.as_images(x, self.geometry.data_format)

    def _as_result(self, y: Tensor) -> Tensor:
        return windows.like_input(y, self.geometry.rank + 2, self.geometry.data_format)

    def _run(
        self,
        norm: NormCall | None,
        activation: Activation,
        residual: Tensor | None = None,
        measures: bool = False,
    ) -> Tensors:
        before = self.before
        inputs = {"x": self._as_operand(before.source), **self.weights}
        if residual is not None:
            together = backend.broadcast_batches(inputs["x"], self._as_operand(residual))
            inputs["x"], inputs["out_residual"] = together
        axis = len(inputs["x"].shape) - 1
        first = _stage("in_", before.norm, before.activation, axis)
        second = _stage("out_", norm, activation, axis, residual is not None)
        norms = [(stage, each) for stage, each in ((first, before.norm), (second, norm)) if each]
        for stage, each in norms:
            inputs |= stage.named(each.tensors)
        results = self.engine.run(self._op(before.padding, first, second, measures), inputs)
        for stage, each in norms:
            each.finish(stage.own(results))
        return results | {"y": self._as_result(results["y"])}


def _stage(
    prefix: str, norm: NormCall | None, activation: Activation, axis: int, adds: bool = False
) -> Stage:
    op = norm.op.but(axis=axis, activation=activation, has_residual=adds) if norm else None
    return Stage(prefix, op, activation)
