"""What a call of a stock layer computes, on the ops. The fused layers and `accelerate` share it.

Each function reads its layer's settings and variables as they are now.
"""

from collections.abc import Sequence
from typing import Any

import keras

from keras_fusednorm import engines, ops
from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.activations import LINEAR, Activation
from keras_fusednorm.ops.norm import batch, group
from keras_fusednorm.ops.norm.op import Norm

SEPARABLE = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)


@backend.untraced
def batch_norm(
    layer: keras.Layer,
    engine: str,
    x: Tensor,
    training: Any,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = LINEAR,
) -> Tensor:
    norm, inputs = batch.problem(
        widened(layer, x), layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance,
        axis=layer.axis, epsilon=layer.epsilon, activation=activation, residual=residual, mask=mask,
        synchronized=layer.synchronized, momentum=_momentum(layer, training),
    )  # fmt: skip
    results = engines.run(engine, norm, inputs, training=norm.measured)
    update_moving_statistics(layer, results)
    return arguments.as_tensor(results["y"], layer.compute_dtype)


def batch_norm_op(layer: keras.Layer, training: Any, rank: int) -> Norm:
    """Without a residual or an activation."""
    momentum = _momentum(layer, training)
    return Norm(layer.axis % rank, 0, float(layer.epsilon), LINEAR, momentum is not None, momentum)


def _momentum(layer: keras.Layer, training: Any) -> float | None:
    """None if the layer normalizes by its moving statistics."""
    return float(layer.momentum) if training and layer.trainable else None


def update_moving_statistics(layer: keras.Layer, results: Tensors, prefix: str = "") -> None:
    if f"{prefix}next_mean" in results:
        for variable, name in ((layer.moving_mean, "mean"), (layer.moving_variance, "variance")):
            variable.assign(arguments.as_tensor(results[f"{prefix}next_{name}"], variable.dtype))


@backend.untraced
def group_norm(
    layer: keras.Layer,
    engine: str,
    x: Tensor,
    training: Any,
    residual: Tensor | None = None,
    activation: Activation = LINEAR,
) -> Tensor:
    weights = (layer.gamma, layer.beta)
    norm, inputs = group.problem(
        widened(layer, x), *weights, layer.groups, layer.axis, layer.epsilon, activation, residual
    )
    y = engines.run(engine, norm, inputs, training is True)["y"]
    return arguments.as_tensor(y, layer.compute_dtype)


def layer_norm(
    layer: keras.Layer,
    engine: str,
    x: Tensor,
    training: Any,
    pre_add: Tensor | None = None,
    return_sum: bool = False,
) -> Any:
    results = ops.layer_norm(
        widened(layer, x), layer.gamma, layer.beta, axis=_axes(layer), epsilon=layer.epsilon,
        rms_scaling=layer.rms_scaling, pre_add=pre_add, return_sum=return_sum,
        training=training is True, engine=engine,
    )  # fmt: skip
    return _narrowed(layer, x, results, return_sum)


def rms_norm(
    layer: keras.Layer,
    engine: str,
    x: Tensor,
    training: Any,
    pre_add: Tensor | None = None,
    return_sum: bool = False,
) -> Any:
    epsilon = keras.config.epsilon() if layer.epsilon is None else layer.epsilon
    results = ops.rms_norm(
        widened(layer, x), layer.scale, axis=_axes(layer), epsilon=epsilon, pre_add=pre_add,
        return_sum=return_sum, training=training is True, engine=engine,
    )  # fmt: skip
    return _narrowed(layer, x, results, return_sum)


def _axes(layer: keras.Layer) -> list[int]:
    return [layer.axis] if isinstance(layer.axis, int) else list(layer.axis)


def is_over_last_axes(layer: keras.Layer) -> bool:
    axes = _axes(layer)
    shape = (layer.get_build_config() or {}).get("input_shape")
    rank = len(shape) if shape else 0
    return [a - rank if a >= 0 and rank else a for a in axes] == list(range(-len(axes), 0))


def _as_built(layer: keras.Layer, x: Tensor) -> Tensor:
    """A graph may leave open the sizes that the layer's weights fix."""
    shape = (layer.get_build_config() or {}).get("input_shape") or ()
    sizes = {axis: shape[axis] for axis in _axes(layer) if shape}
    return backend.with_sizes(x, sizes or getattr(layer.input_spec, "axes", {}))


def _narrowed(layer: keras.Layer, x: Tensor, results: Any, return_sum: bool) -> Any:
    """The sum stays in the dtype of its addends."""
    y = arguments.as_tensor(results[0] if return_sum else results, layer.compute_dtype)
    return (y, arguments.as_tensor(results[1], arguments.dtype_of(x))) if return_sum else y


def widened(layer: keras.Layer, x: Tensor) -> Tensor:
    """Inputs in the layer's compute dtype stay in it. Others are never narrowed below float32.

    Keras's own autocast would turn a float32 70,000 into a float16 infinity before it is
    normalized.
    """
    has_rank = backend.is_dense(x) and getattr(x.shape, "rank", None) is not None
    if has_rank and None in tuple(x.shape)[1:]:
        x = _as_built(layer, x)
    if arguments.dtype_of(x) == layer.compute_dtype:
        return x
    return keras.ops.cast(x, arguments.at_least_float32(layer.compute_dtype))


def recurrent_mode(cell: keras.Layer) -> str:
    """The mode of the op that computes a stock cell."""
    simple = "rnn_relu" if cell.activation is keras.activations.relu else "rnn_tanh"
    return {keras.layers.LSTMCell: "lstm", keras.layers.GRUCell: "gru"}.get(type(cell), simple)


def why_no_recurrent_kernel(cell: keras.Layer) -> str | None:
    kind, functions = type(cell), keras.activations
    if kind not in (keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell):
        return f"no kernel computes a {kind.__name__}"
    allowed: Sequence[Any] = [
        functions.tanh,
        *[functions.relu] * (kind is keras.layers.SimpleRNNCell),
    ]
    options = {
        "activation": cell.activation in allowed,
        "recurrent_activation": getattr(cell, "recurrent_activation", functions.sigmoid)
        is functions.sigmoid,
        "recurrent_dropout": not cell.recurrent_dropout,
        "reset_after": getattr(cell, "reset_after", True),
        # That implementation drops other inputs for each gate.
        "dropout": not cell.dropout or getattr(cell, "implementation", 2) == 2,
    }
    left = [name for name, computed in options.items() if not computed]
    return f"no kernel computes its {' or '.join(f'`{name}`' for name in left)}" if left else None
