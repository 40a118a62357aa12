"""Group normalization on tensors."""

from typing import Any, NamedTuple

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.ops import activations, arguments
from keras_fusednorm.ops.activations import Activation
from keras_fusednorm.ops.norm import batch
from keras_fusednorm.ops.norm.op import Norm


class GroupNormResult(NamedTuple):
    """The output, and its statistics of shape (samples, groups). Only `y` has a gradient.

    Attributes:
        y: The output.
        mean: Each group's mean. It is float64 on TensorFlow.
        rstd: `1 / sqrt(variance + epsilon)`, likewise.
    """

    y: Tensor
    mean: Tensor
    rstd: Tensor


@backend.untraced
def group_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    groups: int = 32,
    axis: int = -1,
    epsilon: float = 1e-3,
    activation: Any = None,
    swish_scale: float = 1.0,
    residual: Any = None,
    training: bool = True,
    engine: str = "auto",
) -> GroupNormResult:
    """Computes `activation(gamma * x_hat + beta + residual)`, over each sample's groups.

    Args:
        x: A floating-point tensor with the batch axis first.
        gamma: One value per channel, or None for ones.
        beta: One value per channel, or None for zeros.
        groups: A divisor of the channel count, or -1 for one group per channel.
        axis: The channel axis.
        epsilon: Added to the variance.
        activation: Any Keras activation.
        swish_scale: Swish is `z * sigmoid(swish_scale * z)`.
        residual: A tensor of x's shape.
        training: Changes no result. False traces plain ops into a graph that may be exported.
        engine: "auto", or the name of an engine.

    Returns:
        The output, and the statistics that it was normalized by.
    """
    fused, after = activations.split(activation, swish_scale)
    norm, inputs = problem(x, gamma, beta, groups, axis, epsilon, fused, residual)
    results = engines.run(engine, norm, inputs, training)
    statistics = batch.public_statistics(results["statistics"], inputs["x"])
    return GroupNormResult(after(results["y"]), statistics[0] + statistics[1], statistics[3])


@backend.untraced
def group_norm_grad(
    dy: Any,
    x: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    rstd: Any,
    *,
    groups: int = 32,
    axis: int = -1,
    activation: Any = None,
    swish_scale: float = 1.0,
    engine: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward pass of `group_norm` on its own.

    Args:
        dy: The gradient of the output.
        x: The input.
        gamma: As for `group_norm`.
        beta: As for `group_norm`.
        mean: Of shape (samples, groups). It is used as given.
        rstd: Likewise.
        groups: As for `group_norm`.
        axis: The channel axis.
        activation: One of the fused activations.
        swish_scale: As for `group_norm`.
        engine: "auto", or the name of an engine.

    Returns:
        `(dx, dgamma, dbeta)`.
    """
    fused = activations.require_kernel(activation, swish_scale)
    norm, inputs = problem(x, gamma, beta, groups, axis, 0.0, fused)
    wide = "float64" if arguments.dtype_of(inputs["x"]) == "float64" else backend.widest_float()
    mean, rstd = arguments.as_tensor(mean, wide), arguments.as_tensor(rstd, wide)
    check_statistics(inputs["x"], norm.groups, mean=mean, rstd=rstd)
    return batch.backward(engine, norm, inputs, dy, mean, rstd)[:3]


def problem(
    x: Any,
    gamma: Any,
    beta: Any,
    groups: int,
    axis: int,
    epsilon: float,
    activation: Activation,
    residual: Any = None,
) -> tuple[Norm, Tensors]:
    """The op and its inputs, checked."""
    x = arguments.floats("x", x)
    axis = arguments.check_axis(axis, x.shape, lowest=1)
    groups = arguments.check_groups(groups, x.shape[axis])
    inputs = {"x": x, **arguments.per_channel(x, axis, gamma=gamma, beta=beta)}
    if residual is not None:
        inputs["residual"] = arguments.like("residual", residual, x)
    epsilon = arguments.check_number("epsilon", epsilon, 0)
    return Norm(axis, groups, epsilon, activation, has_residual=residual is not None), inputs


def check_statistics(x: Tensor, groups: int, **statistics: Tensor) -> None:
    for name, tensor in statistics.items():
        arguments.check_shape(name, tensor.shape, (x.shape[0], groups), "(samples, groups)")
