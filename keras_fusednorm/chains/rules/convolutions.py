"""A convolution applies what is pending as it reads, and waits for what follows it."""

import dataclasses
import functools
from typing import Any

import keras
from keras import layers, ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.chains.known import DATA_FORMAT, Known, is_activation, one_of
from keras_fusednorm.chains.rule import Call, Declined, Rule, Value, require
from keras_fusednorm.chains.steps import Chain, Step
from keras_fusednorm.chains.windowed import activated, window_step, windows_of
from keras_fusednorm.layers.calls import DEPTHWISE, SEPARABLE
from keras_fusednorm.ops import activations, arguments
from keras_fusednorm.ops.conv.op import Conv
from keras_fusednorm.ops.depthwise.op import Depthwise
from keras_fusednorm.ops.windows.settings import Window
from keras_fusednorm.plans.plan import Shape, Slot

_ORDINARY = (layers.Conv1D, layers.Conv2D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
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


class DepthwiseRule(Rule):
    known = dataclasses.replace(_CONVOLUTION, classes=(*DEPTHWISE, *SEPARABLE, *_ORDINARY))

    def covers(self, layer: keras.Layer) -> bool:
        if isinstance(layer, _ORDINARY):
            return bool(layer.built and layer.groups > 1 and _channels_of(layer) == layer.groups)
        return super().covers(layer)

    def apply(self, call: Call) -> Chain:
        layer, channels = call.operation, _checked_channels(call)
        is_separable = isinstance(layer, SEPARABLE)
        multiplier = (
            layer.filters // channels if isinstance(layer, _ORDINARY) else layer.depth_multiplier
        )
        kernel = (*(1, *layer.kernel_size)[-2:], channels, multiplier)
        op = Depthwise(**_windows(layer), is_multiplied=multiplier > 1)
        step = window_step(call, op, call.x.shape, kernel)
        names = (
            {"kernel": "depthwise_kernel"} if is_separable else {"kernel": "kernel", "bias": "bias"}
        )
        chain = step.reading(call, call.x, _weights(call, kernel, **names))
        return _pointwise_half(call, chain) if is_separable else activated(call, chain)


class ConvolutionRule(Rule):
    known = dataclasses.replace(_CONVOLUTION, classes=(*_ORDINARY, layers.Conv3D, *_TRANSPOSED))

    def why_stock(self, layer: keras.Layer) -> str | None:
        is_padded = isinstance(layer, _TRANSPOSED) and layer.padding == "same"
        if is_padded and backend.pads_same_differently("transposed"):
            return "this release of Keras pads it in a way of its own"
        return super().why_stock(layer)

    def apply(self, call: Call) -> Chain:
        layer, is_transposed = call.operation, isinstance(call.operation, _TRANSPOSED)
        _checked_channels(call)
        kernel = (1,) * (2 - layer.rank) + _shape_of(layer, "kernel")
        op = Conv(
            **_windows(layer),
            groups=1 if is_transposed else layer.groups,
            transposed=is_transposed,
            winograd=call.circumstances.choices.winograd,
            is_trainable=layer.trainable,
        )
        try:
            step = window_step(call, op, call.x.shape, kernel)
        except Declined:
            if not _is_on_one_pixel(call) or call.x.chain.source.outline.site.plain:
                raise
            return _as_product(call)
        weights = _weights(call, kernel, kernel="kernel", bias="bias")
        return activated(call, step.reading(call, call.x, weights))


def _windows(layer: keras.Layer) -> dict[str, Any]:
    return windows_of(layer, layer.kernel_size, layer.dilation_rate)


def _channels_of(layer: keras.Layer) -> int:
    return int(next(iter(layer.input_spec.axes.values())))


def _checked_channels(call: Call) -> int:
    layer, shape = call.operation, call.x.shape
    axis = 1 if layer.data_format == "channels_first" else -1
    fits = len(shape) == layer.rank + 2 and shape[axis] == _channels_of(layer)
    require(fits, "its count of channels is not known")
    return _channels_of(layer)


def _shape_of(layer: keras.Layer, weight: str) -> Shape:
    variable = internals.stored_variable(layer, weight)
    if variable is None:
        raise Declined(f"its `{weight}` is no variable")
    return tuple(variable.shape)


def _weights(call: Call, shape: Shape, **attributes: str) -> dict[str, Slot]:
    """With the kernel in this shape."""
    weights = call.weights(**attributes)
    return weights | {"kernel": call.planner.reshape(weights["kernel"], shape)}


def _pointwise_half(call: Call, depthwise: Chain) -> Chain:
    layer, x = call.operation, depthwise.finish(call.planner)
    kernel = (1, 1, *_shape_of(layer, "pointwise_kernel")[-2:])
    op = Conv(Window(), Window(), False, is_trainable=layer.trainable)
    try:
        step = window_step(call, op, x.outline.shape, kernel)
    except Declined:
        return Chain(call.planner.function(functools.partial(_pointwise, layer), [x], None, layer))
    step = dataclasses.replace(step, word="depthwise + convolution")
    weights = _weights(call, kernel, kernel="pointwise_kernel", bias="bias")
    return activated(call, step.reading(call, Value(call.planner, Chain(x)), weights))


def _pointwise(layer: keras.Layer, x: Tensor) -> Tensor:
    kernel = arguments.as_tensor(layer.pointwise_kernel, layer.compute_dtype)
    y = ops.conv(x, kernel, data_format=layer.data_format)
    if layer.use_bias:
        trailing = (1,) * layer.rank if layer.data_format == "channels_first" else ()
        y = y + ops.reshape(arguments.as_tensor(layer.bias, layer.compute_dtype), (-1, *trailing))
    return activations.get(layer.activation)(y)


def _is_on_one_pixel(call: Call) -> bool:
    layer = call.operation
    is_product = isinstance(layer, _ORDINARY) and {layer.groups, *layer.kernel_size} == {1}
    is_usual = layer.data_format == "channels_last" and call.is_in_own_dtype
    return is_product and is_usual and set(call.x.shape[1:-1]) == {1}


def _as_product(call: Call) -> Chain:
    """On one pixel, setting up a convolution costs the frameworks several times its arithmetic."""
    layer, dtype = call.operation, call.x.dtype

    def multiply(x: Tensor) -> Tensor:
        kernel = ops.reshape(arguments.as_tensor(layer.kernel, dtype), (-1, layer.filters))
        y = ops.reshape(x, (-1, kernel.shape[0])) @ kernel
        y = y + arguments.as_tensor(layer.bias, dtype) if layer.use_bias else y
        return activations.get(layer.activation)(
            ops.reshape(y, (-1, *x.shape[1:-1], layer.filters))
        )

    why, steps = "on one pixel it runs as the framework's matrix product", (Step(visit=call.visit),)
    return Chain(
        call.planner.function(multiply, [call.x.slot()], None, layer, steps=steps, why=why)
    )
