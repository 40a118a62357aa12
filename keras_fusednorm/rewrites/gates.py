"""Squeeze-and-excite blocks: a tensor is scaled by what small layers make of its mean."""

from collections.abc import Iterator
from typing import Any

import keras
from keras import layers, ops

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor
from keras_fusednorm.ops import arguments, gate
from keras_fusednorm.rewrites import kinds
from keras_fusednorm.rewrites.graph import Graph, Step

_POOLS = (layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D)
_LONGEST = 12  # Steps between the pool and the multiplication.


def steps(graph: Graph) -> Iterator[Step]:
    """Those of each block that `compute` has a faster way for."""
    for step in graph.steps:
        if _multiplies(step.operation) and len(step.inputs) == 2:
            x, scale = sorted(step.inputs, key=_is_one_pixel)
            if _is_one_pixel(scale) and not _is_one_pixel(x) and _alike(x, scale):
                yield from _block(graph, step, x, scale)


def _block(
    graph: Graph, multiply: Step, x: keras.KerasTensor, scale: keras.KerasTensor
) -> list[Step]:
    found = [multiply]
    for _ in range(_LONGEST):
        step = graph.writer(scale)
        if step is None or len(step.inputs) != 1:
            break
        layer, scale = step.operation, step.inputs[0]
        if type(layer) in _POOLS and layer.data_format == "channels_last" and scale is x:
            return [*found, step]
        if (
            type(layer) in (layers.Conv1D, layers.Conv2D)
            and _is_one_pixel(scale)
            and _is_dense(layer)
        ):
            found.append(step)
    return []


def compute(engine: engines.Engine, step: Step, inputs: list[Tensor]) -> dict[int, Tensor] | None:
    """New values by the `id` of their symbolic tensors, or None to leave the step to its layer."""
    layer, (output,) = step.operation, step.outputs
    if any(arguments.dtype_of(x) != output.dtype for x in inputs):
        return None
    if type(layer) in _POOLS:
        x, mean = gate.squeeze(engine, inputs[0])
        return {id(step.inputs[0]): x, id(output): ops.reshape(mean, (-1, *output.shape[1:]))}
    if _multiplies(layer):
        x, scale = inputs[:: -1 if _is_one_pixel(step.inputs[0]) else 1]
        return {id(output): gate.excite(engine, x, scale)}
    if kinds.why_stock(layer):
        return None
    # On one pixel, setting up a convolution costs the frameworks several times its arithmetic.
    kernel = ops.reshape(arguments.as_tensor(layer.kernel, output.dtype), (-1, layer.filters))
    y = ops.reshape(inputs[0], (-1, kernel.shape[0])) @ kernel
    y = y + arguments.as_tensor(layer.bias, output.dtype) if layer.use_bias else y
    return {id(output): layer.activation(ops.reshape(y, (-1, *output.shape[1:])))}


def _multiplies(operation: Any) -> bool:
    is_op = kinds.is_keras_op(operation) and type(operation).__name__ == "Multiply"
    return is_op or type(operation) is layers.Multiply


def _is_one_pixel(tensor: keras.KerasTensor) -> bool:
    return set(tensor.shape[1:-1]) == {1}


def _alike(x: keras.KerasTensor, scale: keras.KerasTensor) -> bool:
    ends = [(t.shape[0], t.shape[-1], len(t.shape), t.dtype) for t in (x, scale)]
    return ends[0] == ends[1] and bool(x.shape[-1]) and x.dtype in arguments.FLOATS


def _is_dense(convolution: keras.Layer) -> bool:
    plain = set(convolution.kernel_size) == {1} and convolution.groups == 1
    return plain and convolution.data_format == "channels_last"
