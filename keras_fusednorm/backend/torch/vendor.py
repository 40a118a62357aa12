"""PyTorch's own fused kernels: cuDNN's or its CUDA ones on a GPU. They run on a CPU too."""

import warnings
from collections.abc import Sequence

import torch
from torch.nn import functional

from keras_fusednorm.backend.base import Tensor

DTYPES = ("float16", "bfloat16", "float32", "float64")
KEEPS_NAN = True  # Whether the framework's own activations do.


def batch_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, axis: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor] | None:
    """z, the mean and the unbiased variance. The moving averages are the caller's to keep."""
    mean, unbiased = torch.zeros_like(gamma), torch.zeros_like(gamma)
    z = torch.batch_norm(
        _channels_second(x, axis), gamma, beta, mean, unbiased, True, 1.0, epsilon,
        torch.backends.cudnn.enabled,
    )  # fmt: skip
    return _like(z, x, axis), mean, unbiased


def frozen_batch_norm(x: Tensor, weights: list[Tensor], axis: int, epsilon: float) -> Tensor | None:
    gamma, beta, mean, variance = weights
    if mean.requires_grad or variance.requires_grad or not epsilon or x.numel() == 0:
        return None
    if x.dtype == mean.dtype:  # The kernel's `x * scale + shift` loses beta beside a large mean.
        x, mean = x - mean.reshape(-1, *[1] * (x.dim() - 1 - axis)), torch.zeros_like(mean)
    z = functional.batch_norm(_channels_second(x, axis), mean, variance, gamma, beta, eps=epsilon)
    return _like(z, x, axis)


def group_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, axis: int, groups: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`F.group_norm`'s kernel, which also gives the mean and rstd."""
    planes = x.movedim(axis, 1).to(gamma.dtype).contiguous()
    samples, channels = planes.shape[:2]
    z, mean, rstd = torch.native_group_norm(
        planes, gamma, beta, samples, channels, planes[0, 0].numel(), groups, epsilon
    )
    return z.movedim(1, axis), mean, rstd


def row_norm(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, axis: int, epsilon: float, centered: bool
) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if centered:
        return functional.layer_norm(x, x.shape[axis:], gamma, beta, epsilon)
    return functional.rms_norm(x, x.shape[axis:], gamma, epsilon)


def recurrent(
    mode: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    """y and the last states, from weights in cuDNN's form: `W`, `R`, and perhaps `bW`, `bR`."""
    if torch.compiler.is_compiling():  # It cannot trace these.
        return None
    first = [state[None] for state in states]
    with warnings.catch_warnings():  # cuDNN gathers the weights into a buffer of its own.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        y, *last = getattr(torch, mode)(
            x, first if mode == "lstm" else first[0], [w.contiguous() for w in weights],
            len(weights) > 2, 1, 0.0, torch.is_grad_enabled(), False, True,
        )  # fmt: skip
    return [y, *(state[0] for state in last)]


def _channels_second(x: Tensor, axis: int) -> Tensor:
    """A view: Keras's channels last are PyTorch's memory format of that name."""
    return x.movedim(axis, 1) if x.dim() > 1 else x[None]


def _like(z: Tensor, x: Tensor, axis: int) -> Tensor:
    return z.movedim(1, axis) if x.dim() > 1 else z[0]
