"""Batch normalization on tensors."""

from typing import Any, NamedTuple

from keras import ops

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.ops import activations, arguments
from keras_fusednorm.ops.activations import Activation
from keras_fusednorm.ops.norm import moments
from keras_fusednorm.ops.norm.op import Norm, PooledNorm


class BatchNormResult(NamedTuple):
    """The output, and the statistics that it was normalized by. Only `y` has a gradient.

    Attributes:
        y: The output.
        mean: One value per channel. Measured ones are float64 on TensorFlow.
        variance: The biased variance, likewise.
        size: How many values per channel they were measured on; None if they were given.
    """

    y: Tensor
    mean: Tensor
    variance: Tensor
    size: Tensor | None


class Gradients(NamedTuple):
    dx: Tensor
    dgamma: Tensor
    dbeta: Tensor
    dresidual: Tensor | None = None


@backend.untraced
def batch_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    mean: Any = None,
    variance: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-3,
    activation: Any = None,
    residual: Any = None,
    mask: Any = None,
    synchronized: bool = False,
    engine: str = "auto",
) -> BatchNormResult:
    """Computes `activation(gamma * (x - mean) / sqrt(variance + epsilon) + beta + residual)`.

    Args:
        x: A floating-point tensor.
        gamma: One value per channel, or None for ones.
        beta: One value per channel, or None for zeros.
        mean: One value per channel, for inference. None measures it on x.
        variance: Likewise. Pass both or neither.
        axis: The channel axis.
        epsilon: Added to the variance.
        activation: Any Keras activation.
        residual: A tensor of x's shape.
        mask: Booleans that broadcast against x without its last axis. Only the values where it is
            true are measured; all are normalized.
        synchronized: Whether to measure over all the replicas of a `tf.distribute` strategy, or
            all the processes of `torch.distributed`.
        engine: "auto", or the name of an engine.

    Returns:
        The output, and the statistics that it was normalized by.
    """
    fused, after = activations.split(activation)
    if (mean is None) != (variance is None):
        raise ValueError("Pass both `mean` and `variance` for inference, or neither for training.")
    norm, inputs = problem(
        x, gamma, beta, mean, variance, axis=axis, epsilon=epsilon, activation=fused,
        residual=residual, mask=mask, synchronized=synchronized,
    )  # fmt: skip
    results = engines.run(engine, norm, inputs, training=norm.measured)
    if not norm.measured:
        return BatchNormResult(after(results["y"]), inputs["mean"], inputs["variance"], None)
    statistics = public_statistics(results["statistics"], inputs["x"])
    count = (
        results["count"]
        if "count" in results
        else moments.count(norm.axis, inputs["x"], statistics)
    )
    mean, count = (
        statistics[0] + statistics[1],
        arguments.as_tensor(count, arguments.dtype_of(statistics)),
    )
    return BatchNormResult(after(results["y"]), mean, statistics[2], count)


@backend.untraced
def batch_norm_grad(
    dy: Any,
    x: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    variance: Any,
    *,
    training: bool = True,
    axis: int = -1,
    epsilon: float = 1e-3,
    activation: Any = None,
    residual: Any = None,
    engine: str = "auto",
) -> Gradients:
    """The backward pass of `batch_norm` on its own.

    Args:
        dy: The gradient of the output.
        x: The input.
        gamma: As for `batch_norm`.
        beta: As for `batch_norm`.
        mean: What `batch_norm` measured on x, or with `training=False`, was given.
        variance: Likewise.
        training: Whether the statistics are those of x. If not, they are constants.
        axis: The channel axis.
        epsilon: Added to the variance.
        activation: One of the fused activations.
        residual: As for `batch_norm`.
        engine: "auto", or the name of an engine.

    Returns:
        `(dx, dgamma, dbeta, dresidual)`. The last is None without a residual.
    """
    fused = activations.require_kernel(activation)
    norm, inputs = problem(
        x, gamma, beta, axis=axis, epsilon=epsilon, activation=fused, residual=residual
    )
    given = arguments.per_channel(
        inputs["x"], norm.axis, backend.widest_float(), mean=mean, variance=variance
    )
    rstd = ops.rsqrt(given["variance"] + norm.epsilon)
    return backward(engine, norm.but(measured=training), inputs, dy, given["mean"], rstd)


def problem(
    x: Any,
    gamma: Any,
    beta: Any,
    mean: Any = None,
    variance: Any = None,
    *,
    axis: int,
    epsilon: float,
    activation: Activation,
    residual: Any = None,
    mask: Any = None,
    synchronized: bool = False,
    momentum: float | None = None,
) -> tuple[Norm, Tensors]:
    """The op and its inputs, checked. With a `momentum`, the given moments are the moving ones."""
    x = arguments.floats("x", x)
    axis, measured = arguments.check_axis(axis, x.shape), mean is None or momentum is not None
    prefix = "" if momentum is None else "moving_"
    given = {"gamma": gamma, "beta": beta, f"{prefix}mean": mean, f"{prefix}variance": variance}
    inputs = {"x": x, **arguments.per_channel(x, axis, **given)}
    if residual is not None:
        inputs["residual"] = arguments.like("residual", residual, x)
    epsilon = arguments.check_number("epsilon", epsilon, 0)
    constants = (axis, 0, epsilon, activation, measured, momentum, residual is not None)
    if mask is not None and measured:
        inputs["mask"] = _check_mask(mask, x)
    synchronized = synchronized and measured and backend.replicas() > 1
    pooled = synchronized or "mask" in inputs
    return PooledNorm(*constants, synchronized) if pooled else Norm(*constants), inputs


def backward(
    engine: str, norm: Norm, inputs: Tensors, dy: Any, mean: Tensor, rstd: Tensor
) -> Gradients:
    """A backward pass on its own, from statistics that are used as given."""
    x = inputs["x"]
    parts = moments.Moments(mean, ops.zeros_like(mean), rstd, None).given(x)
    statistics = ops.stack([parts["mean"], parts["offset"], parts["variance"], parts["variance"]])
    tensors = inputs | {"dy": arguments.like("dy", dy, x), "statistics": statistics}
    wanted = Gradients._fields[: 3 + norm.has_residual]
    found = norm.backward(engines.choose(engine, norm, x), tensors, wanted)
    return Gradients(*(found[name] for name in wanted))


def public_statistics(statistics: Tensor, x: Tensor) -> Tensor:
    working = arguments.at_least_float32(arguments.dtype_of(x))
    return arguments.as_tensor(statistics, backend.statistics_dtype(working))


def _check_mask(mask: Any, x: Tensor) -> Tensor:
    """The mask with a last axis, so that it broadcasts against x."""
    mask = arguments.as_tensor(mask)
    shape, rank = tuple(mask.shape), len(x.shape)
    clashes = any(None not in (a, b) and a not in (1, b) for a, b in zip(shape, x.shape))
    if len(shape) != rank - 1 or clashes:
        raise ValueError(
            "`mask` must broadcast against the input without its last axis. "
            f"Received: mask shape {shape}, input shape {tuple(x.shape)}."
        )
    return ops.expand_dims(ops.cast(mask, "bool"), -1)
