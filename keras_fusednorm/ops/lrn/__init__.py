"""Local response normalization on tensors."""

import numbers
from typing import Any

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.lrn.op import Lrn


@backend.untraced
def local_response_norm(
    x: Any,
    size: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    average: bool = False,
    axis: int = -1,
    *,
    training: bool = True,
    engine: str = "auto",
) -> Tensor:
    """Computes `x / (k + alpha * window_sum(x^2))^beta`, with the window along `axis`.

    Args:
        x: A floating-point tensor.
        size: Channel c's window runs from `c - (size - 1) // 2` to `c + size // 2`, as in ONNX.
        k: Added to the scaled sum. It must not be negative.
        alpha: Scales the sum. It must not be negative.
        beta: The exponent.
        average: Whether to divide alpha by size, as cuDNN, ONNX and PyTorch do.
        axis: The channel axis.
        training: Changes no result. False traces plain ops into a graph that may be exported.
        engine: "auto", or the name of an engine.

    Returns:
        The output, of x's shape and dtype.
    """
    x = arguments.floats("x", x)
    lrn = constants(size, k, alpha, beta, average, arguments.check_axis(axis, x.shape))
    return engines.run(engine, lrn, {"x": x}, training)["y"]


@backend.untraced
def local_response_norm_grad(
    dy: Any,
    x: Any,
    size: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    average: bool = False,
    axis: int = -1,
    *,
    engine: str = "auto",
) -> Tensor:
    """The backward pass of `local_response_norm` on its own.

    Args:
        dy: The gradient of the output.
        x: The input.
        size: As for `local_response_norm`.
        k: Likewise.
        alpha: Likewise.
        beta: Likewise.
        average: Likewise.
        axis: The channel axis.
        engine: "auto", or the name of an engine.

    Returns:
        dx.
    """
    x = arguments.floats("x", x)
    lrn = constants(size, k, alpha, beta, average, arguments.check_axis(axis, x.shape))
    tensors = {"x": x, "dy": arguments.like("dy", dy, x)}
    return lrn.backward(engines.choose(engine, lrn, x), tensors, ("dx",))["dx"]


def constants(size: int, k: float, alpha: float, beta: float, average: bool, axis: int) -> Lrn:
    if not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(f"`size` must be a positive integer. Received: size={size!r}.")
    k, alpha = arguments.check_number("k", k, 0), arguments.check_number("alpha", alpha, 0)
    beta = arguments.check_number("beta", beta)
    return Lrn(axis, int(size), k, alpha / int(size) if average else alpha, beta)
