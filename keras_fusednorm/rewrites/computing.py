"""Computes stock layers, alone or in a chain, on the ops. `accelerate` decides when.

Each function reads the layers as they are now, and returns None to leave the call to them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.layers import calls
from keras_fusednorm.ops import activations, arguments, depthwise, rms_norm
from keras_fusednorm.ops.activations import LINEAR, Activation
from keras_fusednorm.ops.depthwise.op import Depthwise, Stage
from keras_fusednorm.ops.recurrent import recurrent
from keras_fusednorm.ops.recurrent.op import Recurrence
from keras_fusednorm.rewrites import declared, kinds, matcher


class Side(NamedTuple):
    """What a convolution has before or after it."""

    norm: keras.Layer | None = None
    training: Any = None
    activation: Activation = LINEAR


def engine_for(name: str, layer: keras.Layer, x: Any, training: Any) -> engines.Engine | None:
    """None where the layer's own code is all that there is, or just as good."""
    op = kinds.op_of(layer)
    if op is None or not engines.covers(name, op) or kinds.why_stock(layer):
        return None
    if not backend.is_dense(x) or arguments.dtype_of(x) not in arguments.FLOATS:
        return None
    trains = training is True and (op != "batch_norm" or layer.trainable)
    engine = engines.select(
        name, engines.request_for(op, x, training=trains, derived=kinds.is_derived(op))
    )
    return None if engine is engines.PLAIN else engine


def norm(
    name: str,
    layer: keras.Layer,
    x: Tensor,
    training: Any,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = LINEAR,
) -> Tensor:
    if residual is not None:
        x, residual = backend.broadcast_together(x, residual)
    if isinstance(layer, keras.layers.BatchNormalization):
        return calls.batch_norm(layer, name, x, training, mask, residual, activation)
    return calls.group_norm(layer, name, x, True, residual, activation)


def row_norm(name: str, layer: keras.Layer, x: Tensor, pre_add: Tensor | None = None) -> Any:
    """y, or with `pre_add`, y and the sum."""
    adds = pre_add is not None
    if declaration := declared.declaration_of(layer):
        return rms_norm(
            arguments.as_tensor(x, layer.compute_dtype), declaration.scale_of(layer),
            epsilon=declaration.epsilon_of(layer), pre_add=pre_add, return_sum=adds, engine=name,
        )  # fmt: skip
    call = (
        calls.layer_norm if isinstance(layer, keras.layers.LayerNormalization) else calls.rms_norm
    )
    return call(layer, name, x, True, pre_add, adds)


@backend.untraced
def convolution(
    engine: engines.Engine,
    layer: keras.Layer,
    x: Tensor,
    before: Side = Side(),  # noqa: B008
    padding: keras.Layer | None = None,
    after: Side = Side(),  # noqa: B008
) -> Tensor:
    rank, separable = layer.rank + 2, isinstance(layer, kinds.SEPARABLE)
    images = depthwise.as_images(arguments.as_tensor(x, layer.compute_dtype), layer.data_format)
    kernel = arguments.as_tensor(layer.depthwise_kernel if separable else layer.kernel)
    if not separable and not isinstance(layer, kinds.DEPTHWISE):
        kernel = ops.reshape(
            kernel, (*kernel.shape[:-2], layer.groups, matcher.multiplier_of(layer))
        )
    fused, last = (LINEAR, layer.activation) if separable else activations.split(layer.activation)

    windows = depthwise.windows(
        layer.rank, layer.strides, layer.dilation_rate, _zeros(layer, padding)
    )
    first, own = _stage("in_", before, layer)
    second, others = _stage("out_", after if fused == LINEAR else Side(activation=fused), layer)
    chain = Depthwise(windows[0], windows[1], layer.padding == "same", first, second)
    bias = layer.bias if layer.use_bias and not separable else None
    results = engine.run(
        chain, depthwise.operands(chain, images, kernel, bias, rank) | own | others
    )
    for side, stage in ((before, first), (after, second)):
        calls.update_moving_statistics(side.norm, stage.own(results))

    y = depthwise.like_input(results["y"], rank, layer.data_format)
    if separable:
        pointwise = arguments.as_tensor(layer.pointwise_kernel, layer.compute_dtype)
        y = ops.conv(y, pointwise, data_format=layer.data_format)
        if layer.use_bias:
            trailing = [1] * layer.rank if layer.data_format == "channels_first" else []
            y = y + ops.reshape(
                arguments.as_tensor(layer.bias, layer.compute_dtype), [-1, *trailing]
            )
    return last(y)


def inner_loop(
    engine: engines.Engine, layer: keras.Layer, x: Tensor, states: Any, mask: Any, training: Any
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """What `keras.layers.RNN.inner_loop` returns."""
    cell = layer.cell
    if training and cell.dropout:
        x = x * ops.expand_dims(cell.get_dropout_mask(x[:, 0, :]), 1)
    op = Recurrence(
        calls.recurrent_mode(cell),
        cell.units,
        bool(layer.go_backwards),
        bool(layer.return_sequences),
    )
    last, y, states = recurrent(
        engine, op, x, [cell.kernel, cell.recurrent_kernel, cell.bias], keras.tree.flatten(states),
        keras.tree.flatten(mask)[0], zero_output_for_mask=layer.zero_output_for_mask,
        unrolled=layer.unroll,
    )  # fmt: skip
    return last, last if y is None else ops.flip(y, 1) if layer.go_backwards else y, states


def _zeros(layer: keras.Layer, padding: keras.Layer | None) -> Sequence[Sequence[int]]:
    pairs = (
        [(0, 0)] * layer.rank
        if padding is None
        else [padding.padding]
        if layer.rank == 1
        else padding.padding
    )
    if layer.padding == "causal":
        return [(pairs[0][0] + layer.dilation_rate[0] * (layer.kernel_size[0] - 1), pairs[0][1])]
    return pairs


def _stage(prefix: str, side: Side, convolution: keras.Layer) -> tuple[Stage, Tensors]:
    if side.norm is None:
        return Stage(prefix, None, side.activation), {}
    dtype = arguments.at_least_float32(convolution.compute_dtype)
    op, tensors = calls.batch_norm_on_images(side.norm, side.training, side.activation, dtype)
    stage = Stage(prefix, op, side.activation)
    return stage, stage.named(tensors)
