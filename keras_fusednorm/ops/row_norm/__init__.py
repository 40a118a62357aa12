"""Layer normalization and RMS normalization on tensors."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.row_norm.op import RowNorm


@backend.untraced
def layer_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-3,
    rms_scaling: bool = False,
    pre_add: Any = None,
    return_sum: bool = False,
    training: bool = True,
    engine: str = "auto",
) -> Any:
    """Computes `gamma * (s - mean) / sqrt(variance + epsilon) + beta`, with `s = x + pre_add`.

    Args:
        x: A floating-point tensor.
        gamma: It has x's sizes along `axis`, in ascending order of axis. None stands for ones.
        beta: Likewise. None stands for zeros.
        axis: The axis, or the axes, that the statistics are taken over.
        epsilon: Added to the variance.
        rms_scaling: As in Keras: `gamma * s / sqrt(variance + epsilon)`. That is not `rms_norm`.
        pre_add: A tensor to add to x first.
        return_sum: Whether to return `s` too.
        training: Changes no result. False traces plain ops into a graph that may be exported.
        engine: "auto", or the name of an engine.

    Returns:
        The output, or with `return_sum=True`, `(output, s)`.
    """
    kind, beta = ("scaled", None) if rms_scaling else ("layer", beta)
    return _normalize(kind, x, gamma, beta, axis, epsilon, pre_add, return_sum, training, engine)


@backend.untraced
def rms_norm(
    x: Any,
    scale: Any = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-6,
    pre_add: Any = None,
    return_sum: bool = False,
    training: bool = True,
    engine: str = "auto",
) -> Any:
    """Computes `scale * s / sqrt(mean(s^2) + epsilon)`, with `s = x + pre_add`.

    Args:
        x: A floating-point tensor.
        scale: It has x's sizes along `axis`, in ascending order of axis. None stands for ones.
        axis: The axis, or the axes, that the mean is taken over.
        epsilon: Added to the mean.
        pre_add: A tensor to add to x first.
        return_sum: Whether to return `s` too.
        training: Changes no result. False traces plain ops into a graph that may be exported.
        engine: "auto", or the name of an engine.

    Returns:
        The output, or with `return_sum=True`, `(output, s)`.
    """
    return _normalize("rms", x, scale, None, axis, epsilon, pre_add, return_sum, training, engine)


def check_axes(axis: int | Sequence[int], shape: Any) -> list[int]:
    """The axes, counted from the front, in ascending order."""
    given: Any = axis if isinstance(axis, list | tuple) else [axis]
    axes = sorted([arguments.check_axis(a, shape) for a in given])
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"`axis` must name at least one axis, and none twice. Received: {axis}.")
    return axes


def check_addend(shape: Any, other: Any) -> None:
    pairs = zip(tuple(shape)[::-1], tuple(other)[::-1])
    if len(other) > len(shape) or any(
        None not in (a, b) and 1 not in (a, b) and a != b for a, b in pairs
    ):
        raise ValueError(
            f"`pre_add` must have shape {tuple(shape)}, or broadcast to it. "
            f"Received: {tuple(other)}."
        )


def _normalize(
    kind: str,
    x: Any,
    gamma: Any,
    beta: Any,
    axis: int | Sequence[int],
    epsilon: float,
    pre_add: Any,
    return_sum: bool,
    training: bool,
    engine: str,
) -> Any:
    x = arguments.floats("x", x)
    rank, dtype = len(x.shape), arguments.dtype_of(x)
    axes = check_axes(axis, x.shape)
    inner = axes[0] != rank - len(axes)
    inputs = {"x": x}
    if pre_add is not None:
        pre_add = arguments.as_tensor(pre_add, dtype)
        check_addend(x.shape, pre_add.shape)
        if inner or tuple(pre_add.shape) != tuple(x.shape):
            inputs["x"] = x = x + pre_add
        else:
            inputs["x"], inputs["pre_add"] = backend.broadcast_together(x, pre_add)
    for name, value in (("gamma", gamma), ("beta", beta)):
        if value is not None:
            inputs[name] = arguments.as_tensor(value, arguments.at_least_float32(dtype))
            label = "scale" if kind == "rms" else name
            arguments.check_shape(
                label, inputs[name].shape, [x.shape[a] for a in axes], "x's along `axis`"
            )

    adds = "pre_add" in inputs
    epsilon = arguments.check_number("epsilon", epsilon, 0)
    # As an output, the sum can stand in for both addends in a second derivative.
    gives_sum = adds and (bool(return_sum) or backend.keeps_every_input)
    norm = RowNorm(kind, rank - len(axes), epsilon, adds, gives_sum)
    order = [a for a in range(rank) if a not in axes] + axes
    if inner:
        inputs["x"] = ops.transpose(x, order)
    results = engines.run(engine, norm, inputs, training)
    y: Tensor = (
        ops.transpose(results["y"], [order.index(a) for a in range(rank)])
        if inner
        else results["y"]
    )
    return (y, results["sum"] if adds else x) if return_sum else y
