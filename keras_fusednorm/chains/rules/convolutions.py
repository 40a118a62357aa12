"""A depthwise convolution applies what is pending as it reads, and waits for what follows it."""

import dataclasses
from collections.abc import Sequence

import keras
from keras import layers, ops

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.chains import report
from keras_fusednorm.chains.norm_call import NormCall
from keras_fusednorm.chains.pending import Measured, Pending, Shape, Value
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.layers.calls import DEPTHWISE, SEPARABLE
from keras_fusednorm.ops import activations, arguments, depthwise
from keras_fusednorm.ops.activations import LINEAR, Activation
from keras_fusednorm.ops.depthwise.op import Depthwise
from keras_fusednorm.ops.depthwise.settings import MOMENTS, Stage

_GROUPED = (layers.Conv1D, layers.Conv2D)


class DepthwiseConvolution(Rule):
    layers = (*DEPTHWISE, *SEPARABLE, *_GROUPED)
    is_derived = False

    def covers(self, layer: keras.Layer) -> bool:
        if isinstance(layer, _GROUPED):
            return bool(layer.built and layer.groups > 1 and _channels_of(layer) == layer.groups)
        return super().covers(layer)

    def op_of(self, layer: keras.Layer) -> str:
        return "depthwise_conv"

    def apply(self, call: Call) -> Result:
        layer, shape = call.operation, call.x.shape
        engine = call.engine("depthwise_conv", derived=False)
        if engine is None or not call.is_in_own_dtype() or len(shape) != layer.rank + 2:
            return Declined()
        if shape[_channel_axis(layer)] != _channels_of(layer):
            return Declined("the count of its input's channels is not known")
        is_separable = isinstance(layer, SEPARABLE)
        weights = {"kernel": _kernel_of(layer), "bias": None if is_separable else layer.bias}
        dtype = arguments.at_least_float32(call.x.dtype)
        convolution = _Convolution(
            layer, engine, arguments.tensors(weights, dtype), call.x.unfinished
        )
        if any(size is not None and size < 1 for size in convolution.shape[1:]):
            return Declined("its output is empty")
        convolution = dataclasses.replace(convolution, before=convolution.take(call.x))
        if is_separable:
            return layer.activation(_pointwise(layer, convolution.finish(None, LINEAR, ())))
        fused, last = activations.split(layer.activation)
        if last is not keras.activations.linear:
            return last(convolution.finish(None, LINEAR, ()))
        return Pending(convolution.before.source, convolution, activation=fused)


@dataclasses.dataclass(frozen=True)
class _Convolution:
    layer: keras.Layer
    engine: Engine
    weights: Tensors
    before: Pending

    @property
    def norm_before(self) -> NormCall | None:
        return self.before.norm

    @property
    def shape(self) -> Shape:
        batch, *rest = self.before.shape
        is_first, kernel = self.layer.data_format == "channels_first", self.weights["kernel"].shape
        sizes = rest[1:] if is_first else rest[:-1]
        missing = (1,) * (2 - self.layer.rank)  # A sequence is an image of one row.
        plain = self._op(None, Stage("in_"), Stage("out_"))
        *_, channels = whole = plain.output_shape((batch, *missing, *sizes), (*missing, *kernel))
        sizes = list(whole[1 + len(missing) : 3])
        return (batch, channels, *sizes) if is_first else (batch, *sizes, channels)

    def takes(self, norm: NormCall) -> bool:
        on_channels = norm.op.axis == _channel_axis(self.layer) and not norm.op.groups
        return on_channels and norm.engine.name == self.engine.name

    def take(self, x: Value) -> Pending:
        """As much of the input's pending steps as the kernel can apply."""
        pending = x.pending
        if pending.padding is not None and any(pending.padding[_channel_axis(self.layer)]):
            return Pending(x.tensor())
        if self._reads(pending):
            return x.take().grounded()
        if pending.unpadded is None:
            return Pending(x.tensor())
        return Pending(pending.unpadded.tensor(), padding=pending.padding, parts=pending.parts[-1:])

    def finish(
        self, norm: NormCall | None, activation: Activation, parts: Sequence[Part]
    ) -> Tensor:
        self._report(parts)
        return self._run(norm, activation, measures=False)["y"]

    def measure(self) -> Measured:
        self._report(())
        results = self._run(None, LINEAR, measures=True)
        return Measured(
            results["y"], arguments.only(results, *MOMENTS), _channel_axis(self.layer), self._parts
        )

    @property
    def _parts(self) -> tuple[Part, ...]:
        return *self.before.parts, Part(self.layer, "depthwise", leads=True)

    def _report(self, after: Sequence[Part]) -> None:
        """Each norm's row has its own side, and the convolution's has all."""
        report.ran([part for part in self.before.parts if part.word != "padding"], self.engine.name)
        report.ran(after, self.engine.name)
        report.ran([*self._parts, *after], self.engine.name, only=self._parts[-1])

    def _reads(self, pending: Pending) -> bool:
        norm = pending.norm
        if pending.residual is not None or (norm and not self.takes(norm)):
            return False
        # Unless it has to measure first, the kernel before does all this for nothing as it writes.
        if pending.producer and not (norm and norm.wants_moments and pending.producer.takes(norm)):
            return False
        return self.weights["kernel"].shape[-1] == 1 or not (norm or pending.activation != LINEAR)

    def _op(
        self, padding: depthwise.Padding | None, before: Stage, after: Stage, measures: bool = False
    ) -> Depthwise:
        layer = self.layer
        zeros = [(0, 0)] * layer.rank
        if padding is not None:
            zeros = [
                (a, b)
                for axis, (a, b) in enumerate(padding)
                if axis not in (0, _channel_axis(layer))
            ]
        if layer.padding == "causal":
            zeros = [
                (zeros[0][0] + layer.dilation_rate[0] * (layer.kernel_size[0] - 1), zeros[0][1])
            ]
        rows, columns = depthwise.windows(layer.rank, layer.strides, layer.dilation_rate, zeros)
        return Depthwise(rows, columns, layer.padding == "same", before, after, measures)

    def _run(self, norm: NormCall | None, activation: Activation, measures: bool) -> Tensors:
        layer, before, rank = self.layer, self.before, self.layer.rank + 2
        norms = {
            _stage("in_", before.norm, before.activation): before.norm,
            _stage("out_", norm, activation): norm,
        }
        first, second = norms
        op = self._op(before.padding, first, second, measures)
        images = depthwise.as_images(before.source, layer.data_format)
        inputs = depthwise.operands(
            op, images, self.weights["kernel"], self.weights.get("bias"), rank
        )
        for stage, each in norms.items():
            inputs |= stage.named(each.tensors) if each else {}
        results = self.engine.run(op, inputs)
        for stage, each in norms.items():
            if each:
                each.finish(stage.own(results))
        return results | {"y": depthwise.like_input(results["y"], rank, layer.data_format)}


def _stage(prefix: str, norm: NormCall | None, activation: Activation) -> Stage:
    op = norm.op.but(axis=3, activation=activation) if norm else None
    return Stage(prefix, op, activation)


def _channel_axis(layer: keras.Layer) -> int:
    return 1 if layer.data_format == "channels_first" else int(layer.rank) + 1


def _channels_of(layer: keras.Layer) -> int:
    return int(next(iter(layer.input_spec.axes.values())))


def _kernel_of(layer: keras.Layer) -> Tensor:
    """As (*size, channels, multiplier)."""
    kernel = arguments.as_tensor(
        layer.depthwise_kernel if isinstance(layer, SEPARABLE) else layer.kernel
    )
    if isinstance(layer, _GROUPED):
        return ops.reshape(
            kernel, (*kernel.shape[:-2], layer.groups, layer.filters // layer.groups)
        )
    return kernel


def _pointwise(layer: keras.Layer, x: Tensor) -> Tensor:
    kernel = arguments.as_tensor(layer.pointwise_kernel, layer.compute_dtype)
    y = ops.conv(x, kernel, data_format=layer.data_format)
    if not layer.use_bias:
        return y
    trailing = [1] * layer.rank if layer.data_format == "channels_first" else []
    return y + ops.reshape(arguments.as_tensor(layer.bias, layer.compute_dtype), [-1, *trailing])
