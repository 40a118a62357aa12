"""Calls csrc/kernels/norm.inc."""

import math

from keras_fusednorm.backend import Spec, Tensor, Tensors, backend, library
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import dtype_of, only
from keras_fusednorm.ops.calling import call_kernel
from keras_fusednorm.ops.norm.settings import NormSettings


def forward(norm: NormSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x, real = tensors["x"], backend.real(tensors["x"])
    groups = (x.shape[0], norm.groups) if norm.groups else (x.shape[norm.axis],)
    outputs = {
        "y": Spec(x.shape, x.dtype),
        "statistics": Spec((4, *groups), real),
        "next_mean": Spec(groups, real),
        "next_variance": Spec(groups, real),
    }
    settings = {**_settings(norm), "epsilon": norm.epsilon, "momentum": norm.momentum or 0}
    return call_kernel("norm_forward", tensors, only(outputs, *wanted), settings)


def backward(norm: NormSettings, tensors: Tensors, wanted: Names) -> Tensors:
    dy = tensors["dy"]
    gated = norm.activation.kind != "linear"
    needs_x_hat = norm.measured or "dgamma" in wanted or "mean_g" in tensors
    use_y = "y" in tensors and _shows_gate(norm, dy) and (norm.has_residual or not needs_x_hat)
    names = ["dy", "gamma", "beta", "statistics", "mean_g", "mean_g_x_hat"]
    names += ["y"] if use_y else ["residual"] * gated
    names += ["x"] * (needs_x_hat or (gated and not use_y))

    data, channels = Spec(dy.shape, dy.dtype), Spec((dy.shape[norm.axis],), backend.real(dy))
    outputs = {"dx": data, "dgamma": channels, "dbeta": channels}
    if gated:
        outputs["dresidual"] = data
    settings = {**_settings(norm), "measured": norm.measured}
    found = call_kernel("norm_backward", only(tensors, *names), only(outputs, *wanted), settings)
    return {"dresidual": dy, **found} if "dresidual" in wanted else found


def backward_workspace(norm: NormSettings, shape: tuple[int, ...], real_bytes: int) -> int:
    first, channels = (1 if norm.groups else 0), shape[norm.axis]
    return int(
        library.get().functions.fusednorm_backward_workspace(
            math.prod(shape[:first]),
            math.prod(shape[first : norm.axis]),
            channels,
            math.prod(shape[norm.axis + 1 :]),
            norm.groups or channels,
            real_bytes,
            backend.threads(),
        )
    )


def _shows_gate(norm: NormSettings, y: Tensor) -> bool:
    """Half precision may round an output up to the ceiling."""
    kind, parameter = norm.activation
    return not (kind == "relu" and parameter < math.inf and dtype_of(y) in ("float16", "bfloat16"))


def _settings(norm: NormSettings) -> dict[str, float]:
    return {"axis": norm.axis, "groups": norm.groups, **norm.activation.settings()}
