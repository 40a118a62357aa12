"""Which Keras activations the kernels can apply, under each of their spellings."""

import math
import numbers
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend

Function = Callable[[Tensor], Tensor]

# As in csrc/core/activations.inc.
_KINDS = ("linear", "relu", "leaky_relu", "silu", "hard_silu", "gelu")
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


class Activation(NamedTuple):
    """An activation that the kernels apply themselves."""

    kind: str = "linear"
    # ReLU's ceiling, leaky ReLU's slope, the scale in SiLU's sigmoid, or 1 for GELU by tanh.
    parameter: float = 0.0

    @property
    def word(self) -> str:
        kind, parameter = self
        if self == ("relu", 6):
            return "relu6"
        is_shown = kind == "leaky_relu" or (kind == "relu" and parameter != math.inf)
        return f"{kind}({parameter:g})" if is_shown else kind

    def settings(self, prefix: str = "") -> dict[str, float]:
        return {
            f"{prefix}activation": _KINDS.index(self.kind),
            f"{prefix}parameter": self.parameter,
            f"{prefix}open_at_zero": backend.leaky_relu_is_open_at_zero,
        }


LINEAR = Activation()

_FUNCTIONS = {
    keras.activations.linear: LINEAR,
    keras.activations.relu: Activation("relu", math.inf),
    keras.activations.relu6: Activation("relu", 6.0),
    keras.activations.leaky_relu: Activation("leaky_relu", 0.2),
    keras.activations.silu: Activation("silu", 1.0),
    keras.activations.hard_silu: Activation("hard_silu"),
    keras.activations.gelu: Activation("gelu"),
    ops.gelu: Activation("gelu", 1.0),
    ops.relu: Activation("relu", math.inf),
    ops.relu6: Activation("relu", 6.0),
    ops.leaky_relu: Activation("leaky_relu", 0.2),
    ops.silu: Activation("silu", 1.0),
    ops.hard_silu: Activation("hard_silu"),
}
# Other packages' functions go by name, so that those need not be imported.
_BY_NAME = {"keras_hub.src.utils.keras_utils.gelu_approximate": Activation("gelu", 1.0)}


def get(identifier: Any) -> Function:
    """As `keras.activations.get`, with an error that lists the choices."""
    try:
        return keras.activations.get(identifier)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`activation` must be None, a callable, or the name of a Keras activation (relu, "
            "relu6, leaky_relu, silu, swish, hard_silu and gelu are fused). "
            f"Received: activation={identifier!r}."
        ) from error


def as_kernel(activation: Any) -> Activation | None:
    """The kernel form of a Keras activation function or layer, if it has an exact one."""
    kind = type(activation)
    if kind is keras.layers.Activation:
        inner = activation.activation
        return None if isinstance(inner, keras.Layer) else as_kernel(inner)
    if kind is keras.layers.LeakyReLU:
        return leaky(activation.negative_slope)
    if kind is keras.layers.ReLU:
        return rectifier(activation.negative_slope, activation.max_value, activation.threshold)
    if kind is not types.FunctionType:
        return None
    name = f"{activation.__module__}.{activation.__qualname__}"
    return _FUNCTIONS.get(activation) or _BY_NAME.get(name)


def leaky(slope: Any) -> Activation | None:
    return Activation("leaky_relu", float(slope)) if isinstance(slope, numbers.Real) else None


def rectifier(slope: Any, ceiling: Any, threshold: Any) -> Activation | None:
    given = (slope, math.inf if ceiling is None else ceiling, threshold)
    if not all(isinstance(value, numbers.Real) for value in given):
        return None
    if threshold != 0 or (slope != 0 and ceiling is not None):
        return None
    if slope != 0:
        return Activation("leaky_relu", float(slope))
    return Activation("relu", math.inf if ceiling is None else float(ceiling))


def split(identifier: Any, swish_scale: float = 1.0) -> tuple[Activation, Function]:
    """The part that the kernel applies, and the part to apply after it. One of them is linear."""
    function = get(identifier)
    has_to_run = isinstance(function, keras.Layer) and internals.is_more_than_its_call(function)
    fused = None if has_to_run else as_kernel(function)
    if swish_scale != 1.0:
        if fused is None or fused.kind != "silu":
            raise ValueError(
                "`swish_scale` applies only to activation='swish' (or 'silu'). "
                f"Received: swish_scale={swish_scale}, activation={identifier!r}."
            )
        fused = Activation("silu", float(swish_scale))
    return (LINEAR, function) if fused is None else (fused, keras.activations.linear)


def require_kernel(identifier: Any, swish_scale: float = 1.0) -> Activation:
    fused, after = split(identifier, swish_scale)
    if after is not keras.activations.linear:
        raise ValueError(
            "A stand-alone backward pass needs a fused activation: relu, relu6, leaky_relu, silu, "
            f"hard_silu or gelu. Received: activation={identifier!r}. "
            "Take dy back through it first."
        )
    return fused


def apply(activation: Activation, z: Tensor, exact: bool) -> Tensor:
    """Converters know how to fuse Keras's own ops. But those may hide a NaN, or narrow a float64.

    Every comparison in the `exact` forms is false for a NaN, which therefore stays one.
    """
    kind, parameter = activation
    if kind == "relu" and not exact:
        return keras.activations.relu(z, max_value=None if math.isinf(parameter) else parameter)
    if kind == "relu":
        y = ops.where(z <= 0, _constant(0, z), z)
        return y if math.isinf(parameter) else ops.where(z >= parameter, _constant(parameter, z), y)
    if kind == "leaky_relu":
        return ops.where(_leaks(z), z * parameter, z) if exact else ops.leaky_relu(z, parameter)
    if kind == "silu":
        return ops.silu(z) if parameter == 1 and not exact else z * ops.sigmoid(z * parameter)
    if kind == "hard_silu":
        return z * apply(Activation("relu", 6.0), z + 3, exact) / 6 if exact else ops.hard_silu(z)
    if kind == "gelu":
        return z * _gelu_share(z, parameter) if exact else ops.gelu(z, bool(parameter))
    return z


def gate(activation: Activation, z: Tensor, dy: Tensor) -> Tensor:
    """g: dy times the activation's slope at z."""
    kind, parameter = activation
    if kind == "relu":
        is_open = (z > 0) if math.isinf(parameter) else (z > 0) & (z < parameter)
        return ops.where(is_open, dy, _constant(0, z))
    if kind == "leaky_relu":
        return ops.where(
            z >= 0 if backend.leaky_relu_is_open_at_zero else z > 0, dy, dy * parameter
        )
    if kind == "silu":
        sigmoid = ops.sigmoid(z * parameter)
        return dy * sigmoid * (1 + z * parameter * (1 - sigmoid))
    if kind == "hard_silu":
        return ops.where(z <= -3, _constant(0, z), ops.where(z >= 3, dy, dy * (z / 3 + 0.5)))
    if kind == "gelu":
        share = _gelu_share(z, parameter)
        if parameter:
            return dy * (share + z * share * (1 - share) * (_GELU_LINEAR + 3 * _GELU_CUBIC * z * z))
        return dy * (share + z * ops.exp(-0.5 * z * z) / math.sqrt(2 * math.pi))
    return dy


def _gelu_share(z: Tensor, by_tanh: float) -> Tensor:
    if by_tanh:
        return ops.sigmoid(z * (_GELU_LINEAR + _GELU_CUBIC * z * z))
    return 0.5 + 0.5 * ops.erf(z * math.sqrt(0.5))


def _leaks(z: Tensor) -> Tensor:
    return z < 0 if backend.leaky_relu_is_open_at_zero else z <= 0


def _constant(value: float, like: Tensor) -> Tensor:
    return ops.convert_to_tensor(value, keras.backend.standardize_dtype(like.dtype))
