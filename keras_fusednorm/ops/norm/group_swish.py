"""The stand-alone backward of group norm + Swish, after Ascend's aclnnGroupNormSwishGrad."""

import math
from typing import Any

import keras

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.activations import Activation
from keras_fusednorm.ops.norm import kernel
from keras_fusednorm.ops.norm.group import check_statistics, group_norm_grad
from keras_fusednorm.ops.norm.op import Norm

_CHANNELS_FIRST = ("NCHW", "NC", "NCL", "NCW", "NCDHW", "channels_first")
_CHANNELS_LAST = ("NHWC", "NLC", "NWC", "NDHWC", "channels_last")


@backend.untraced
def group_norm_swish_grad(
    dy: Any,
    mean: Any,
    rstd: Any,
    x: Any,
    gamma: Any,
    beta: Any,
    num_groups: int,
    data_format: str = "NCHW",
    swish_scale: float = 1.0,
    need_dgamma: bool = True,
    need_dbeta: bool = True,
    *,
    engine: str = "auto",
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Gradients of `swish(gamma * (x - mean) * rstd + beta)`.

    All six tensors have one dtype, which the results have too. The result is deterministic.

    Args:
        dy: The gradient of the output, of x's shape.
        mean: Of shape (N, num_groups). It is used as given.
        rstd: Likewise.
        x: A non-empty tensor of rank 2 to 8, with the batch axis first.
        gamma: Of shape (C,).
        beta: Likewise.
        num_groups: A divisor of C.
        data_format: "NCHW" for channels second, or "NHWC" for channels last, at any rank.
        swish_scale: Swish is `z * sigmoid(swish_scale * z)`.
        need_dgamma: False gives None in place of dgamma.
        need_dbeta: False gives None in place of dbeta.
        engine: "auto", or the name of an engine.

    Returns:
        `(dx, dgamma, dbeta)`.
    """
    norm, t = _check(dy, mean, rstd, x, gamma, beta, num_groups, data_format, swish_scale)
    dx, dgamma, dbeta = group_norm_grad(
        **t, groups=norm.groups, axis=norm.axis, activation="silu", swish_scale=swish_scale,
        engine=engine,
    )  # fmt: skip
    return (
        dx,
        keras.ops.cast(dgamma, dx.dtype) if need_dgamma else None,
        keras.ops.cast(dbeta, dx.dtype) if need_dbeta else None,
    )


def group_norm_swish_grad_workspace_size(
    dy: Any,
    mean: Any,
    rstd: Any,
    x: Any,
    gamma: Any,
    beta: Any,
    num_groups: int,
    data_format: str = "NCHW",
    swish_scale: float = 1.0,
    need_dgamma: bool = True,
    need_dbeta: bool = True,
    *,
    engine: str = "auto",
) -> int:
    """Checks the arguments of `group_norm_swish_grad`, and computes nothing.

    A `keras.KerasTensor`, a `tf.TensorSpec` or the like may stand for any tensor.

    Args:
        dy: The gradient of the output, of x's shape.
        mean: Of shape (N, num_groups). It is used as given.
        rstd: Likewise.
        x: A non-empty tensor of rank 2 to 8, with the batch axis first.
        gamma: Of shape (C,).
        beta: Likewise.
        num_groups: A divisor of C.
        data_format: "NCHW" for channels second, or "NHWC" for channels last, at any rank.
        swish_scale: Swish is `z * sigmoid(swish_scale * z)`.
        need_dgamma: False gives None in place of dgamma.
        need_dbeta: False gives None in place of dbeta.
        engine: "auto", or the name of an engine.

    Returns:
        A bound on the bytes that the call takes beyond its inputs and outputs.
    """
    norm, t = _check(dy, mean, rstd, x, gamma, beta, num_groups, data_format, swish_scale)
    x = t["x"]
    shape = tuple(x.shape)
    if None in shape:
        raise ValueError(f"The workspace depends on every dimension of `x`. Received: {shape}.")
    request = engines.Request("group_norm", x.dtype, on_gpu=engines.on_gpu())
    if engines.select(engine, request).name == "native":
        return kernel.backward_workspace(
            norm, shape, 8 if arguments.dtype_of(x) == "float64" else 4
        )
    live_temporaries = 8  # In float64: x, x_hat, z, dy, g, and the terms of SiLU's slope.
    return live_temporaries * math.prod(shape) * 8


def _is_spec(value: Any) -> bool:
    has_values = hasattr(value, "__array__") or isinstance(value, keras.Variable)
    return isinstance(value, keras.KerasTensor) or (hasattr(value, "shape") and not has_values)


def _check(
    dy: Any,
    mean: Any,
    rstd: Any,
    x: Any,
    gamma: Any,
    beta: Any,
    groups: int,
    data_format: str,
    swish_scale: float,
) -> tuple[Norm, dict[str, Tensor]]:
    given = {"dy": dy, "mean": mean, "rstd": rstd, "x": x, "gamma": gamma, "beta": beta}
    t = {n: v if _is_spec(v) else arguments.floats(n, v) for n, v in given.items()}
    x = t["x"]
    for name, tensor in t.items():
        if 0 in tuple(tensor.shape):
            raise ValueError(f"`{name}` must not be empty. Received shape: {tuple(tensor.shape)}.")
        ours, theirs = arguments.dtype_of(x), arguments.dtype_of(tensor)
        if theirs != ours or theirs not in arguments.FLOATS:
            raise TypeError(
                "All six tensors must have one floating-point dtype. Received: "
                f"`x` is {ours}, `{name}` is {theirs}. Cast them alike."
            )
    if not 2 <= len(x.shape) <= 8:
        raise ValueError(f"`x` must have a rank from 2 to 8. Received shape: {tuple(x.shape)}.")
    if data_format not in _CHANNELS_FIRST + _CHANNELS_LAST:
        raise ValueError(f"`data_format` must be 'NCHW' or 'NHWC'. Received: {data_format!r}.")
    axis = arguments.check_axis(1 if data_format in _CHANNELS_FIRST else -1, x.shape)
    arguments.check_number("num_groups", groups, lowest=1)
    groups = arguments.check_groups(groups, x.shape[axis])
    arguments.check_shape("dy", t["dy"].shape, x.shape, "that of `x`")
    for name in ("gamma", "beta"):
        arguments.check_shape(name, t[name].shape, [x.shape[axis]], "one value per channel")
    check_statistics(x, groups, mean=t["mean"], rstd=t["rstd"])
    swish = Activation("silu", arguments.check_number("swish_scale", swish_scale))
    return Norm(axis, groups, 0.0, swish), t
