"""A convolution applies what is pending as it reads, and waits for what follows it."""

import dataclasses
import functools
from typing import Any

import keras
from keras import layers, ops

from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.chains import report
from keras_fusednorm.chains.known import DATA_FORMAT, Known, is_activation, one_of
from keras_fusednorm.chains.pending import Pending
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule
from keras_fusednorm.chains.windowed import Geometry, WindowedCall
from keras_fusednorm.layers.calls import DEPTHWISE, SEPARABLE
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.conv.op import Conv
from keras_fusednorm.ops.depthwise.op import Depthwise

_ORDINARY = (layers.Conv1D, layers.Conv2D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose)
_CONVOLUTION = Known(
    (),
    methods=("call", "convolution_op", "kernel"),
    settings={
        "padding": one_of("valid", "same", "causal"),
        "data_format": DATA_FORMAT,
        "activation": is_activation,
        "output_padding": one_of(None),
        "lora_enabled": one_of(False),
    },
    options=(
        "filters", "kernel_size", "strides", "dilation_rate", "groups", "depth_multiplier",
        "lora_rank", "lora_alpha",
    ),
    weights={"use_bias": "bias"},
)  # fmt: skip


class DepthwiseConvolution(Rule):
    known = dataclasses.replace(_CONVOLUTION, classes=(*DEPTHWISE, *SEPARABLE, *_ORDINARY))
    is_derived = False

    def covers(self, layer: keras.Layer) -> bool:
        if isinstance(layer, _ORDINARY):
            return bool(layer.built and layer.groups > 1 and _channels_of(layer) == layer.groups)
        return super().covers(layer)

    def op_of(self, layer: keras.Layer) -> str:
        return "depthwise_conv"

    def apply(self, call: Call) -> Result:
        layer, engine = call.operation, call.engine("depthwise_conv", derived=False)
        if engine is None:
            return Declined()
        if why := _why_unfit(call):
            return Declined(why)
        is_separable, kernel = isinstance(layer, SEPARABLE), _depthwise_kernel(layer)
        convolution = WindowedCall(
            Part(layer, "depthwise", leads=True),
            engine,
            Depthwise,
            _geometry(layer),
            _weights(call, kernel, None if is_separable else layer.bias),
            call.x.unfinished,
            takes_stage=kernel.shape[-1] == 1,
        )
        if convolution.is_empty:
            return Declined("its output is empty")
        convolution = convolution.reading(call.x)
        if is_separable:
            return _pointwise_half(call, convolution)
        return convolution.followed_by(call)


class DenseConvolution(Rule):
    known = dataclasses.replace(_CONVOLUTION, classes=(*_ORDINARY, *_TRANSPOSED))
    is_derived = False

    def op_of(self, layer: keras.Layer) -> str:
        return "convolution"

    def why_stock(self, layer: keras.Layer) -> str | None:
        is_padded = isinstance(layer, _TRANSPOSED) and layer.padding == "same"
        if is_padded and backend.pads_same_differently("transposed"):
            return "this release of Keras pads it in a way of its own"
        return super().why_stock(layer)

    def apply(self, call: Call) -> Result:
        layer, engine = call.operation, call.engine("convolution", derived=False)
        if engine is None:
            return Declined()
        if why := _why_unfit(call):
            return Declined(why)
        is_transposed = isinstance(layer, _TRANSPOSED)
        make_op = functools.partial(
            Conv,
            groups=1 if is_transposed else layer.groups,
            transposed=is_transposed,
            winograd=call.choices.winograd,
            is_trainable=layer.trainable,
        )
        convolution = WindowedCall(
            Part(layer, "convolution", leads=True),
            engine,
            make_op,
            _geometry(layer),
            _weights(call, layer.kernel, layer.bias),
            call.x.unfinished,
            takes_padding=not is_transposed,
            takes_residual=True,
        )
        if convolution.is_empty:
            return Declined("its output is empty")
        if why := convolution.why_slower(call):
            return _as_product(call) if _is_on_one_pixel(call) else Declined(why)
        return convolution.reading(call.x).followed_by(call)


def _why_unfit(call: Call) -> str | None:
    layer, shape = call.operation, call.x.shape
    if not call.is_in_own_dtype():
        return "it computes in another dtype"
    if len(shape) != layer.rank + 2 or shape[_geometry(layer).channel_axis] != _channels_of(layer):
        return "the count of its input's channels is not known"
    return None


def _geometry(layer: keras.Layer) -> Geometry:
    return Geometry(
        layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding, layer.data_format
    )


def _channels_of(layer: keras.Layer) -> int:
    return int(next(iter(layer.input_spec.axes.values())))


def _weights(call: Call, kernel: Any, bias: Any) -> Tensors:
    dtype = arguments.at_least_float32(call.x.dtype)
    weights = arguments.tensors({"kernel": kernel, "bias": bias}, dtype)
    if call.operation.rank == 1:
        weights["kernel"] = ops.expand_dims(weights["kernel"], 0)
    return weights


def _depthwise_kernel(layer: keras.Layer) -> Any:
    """As (*size, channels, multiplier)."""
    if isinstance(layer, _ORDINARY):
        shape = (*layer.kernel_size, layer.groups, layer.filters // layer.groups)
        return ops.reshape(arguments.as_tensor(layer.kernel), shape)
    return layer.depthwise_kernel if isinstance(layer, SEPARABLE) else layer.kernel


def _pointwise_half(call: Call, depthwise: WindowedCall) -> Result:
    layer, x = call.operation, depthwise.finish()
    ones = (1,) * layer.rank
    pointwise = WindowedCall(
        Part(layer, "convolution", leads=True),
        depthwise.engine,
        functools.partial(Conv, is_trainable=layer.trainable),
        Geometry(ones, ones, ones, "valid", layer.data_format),
        _weights(call, layer.pointwise_kernel, layer.bias),
        # These have run already. They are only for the layer's row.
        Pending(x, parts=tuple(Part(None, part.word) for part in depthwise.parts)),
        takes_residual=True,
    )
    if not pointwise.why_slower(call):
        return pointwise.followed_by(call)
    kernel = arguments.as_tensor(layer.pointwise_kernel, layer.compute_dtype)
    y = ops.conv(x, kernel, data_format=layer.data_format)
    if layer.use_bias:
        trailing = ones if layer.data_format == "channels_first" else ()
        y = y + ops.reshape(arguments.as_tensor(layer.bias, layer.compute_dtype), (-1, *trailing))
    return call.activated(y)


def _is_on_one_pixel(call: Call) -> bool:
    layer = call.operation
    is_product = isinstance(layer, _ORDINARY) and {layer.groups, *layer.kernel_size} == {1}
    return is_product and layer.data_format == "channels_last" and set(call.x.shape[1:-1]) == {1}


def _as_product(call: Call) -> Tensor:
    """On one pixel, setting up a convolution costs the frameworks several times its arithmetic."""
    layer, x = call.operation, call.x
    report.declined(layer, "on one pixel it runs as the framework's matrix product")
    kernel = ops.reshape(arguments.as_tensor(layer.kernel, x.dtype), (-1, layer.filters))
    y = ops.reshape(x.tensor(), (-1, kernel.shape[0])) @ kernel
    y = y + arguments.as_tensor(layer.bias, x.dtype) if layer.use_bias else y
    return call.activated(ops.reshape(y, (-1, *x.shape[1:-1], layer.filters)))
