"""Batch normalization with cuDNN's arguments and conventions, on any device.

These are functions of their arguments: where cuDNN would overwrite a tensor, they take its prior
value and return the new one. docs/cudnn.md has a worked example.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.activations import LINEAR
from keras_fusednorm.ops.norm import batch

SPATIAL = "SPATIAL"
PER_ACTIVATION = "PER_ACTIVATION"
MIN_EPSILON = 0.0  # CUDNN_BN_MIN_EPSILON. It was 1e-5 in older releases.

_MODES = {"SPATIAL": SPATIAL, "SPATIAL_PERSISTENT": SPATIAL, "PER_ACTIVATION": PER_ACTIVATION}
_CHANNELS_LAST = {"NCHW": False, "NCDHW": False, "NHWC": True, "NDHWC": True}


class TrainingResult(NamedTuple):
    y: Tensor
    running_mean: Tensor | None
    running_variance: Tensor | None
    saved_mean: Tensor
    saved_inv_variance: Tensor  # cuDNN's name for 1 / sqrt(variance + epsilon).


class BackwardResult(NamedTuple):
    dx: Tensor
    dscale: Tensor
    dbias: Tensor


def derive_param_shape(
    x_shape: Sequence[int], mode: str = SPATIAL, data_format: str = "NCHW"
) -> tuple[int, ...]:
    """`cudnnDeriveBNTensorDescriptor`: the shape of the scale, the bias and the statistics.

    It is in the order of `data_format`, so that it broadcasts against x. Flat parameters are in
    cuDNN's memory order, which is channels first whatever the data's format.

    Args:
        x_shape: The data's shape, of rank 4 or 5.
        mode: "SPATIAL" or "PER_ACTIVATION".
        data_format: "NCHW" or "NHWC".

    Returns:
        A shape of the same rank.

    Examples:
        >>> derive_param_shape((8, 3, 4, 5)), derive_param_shape((8, 3, 4, 5), PER_ACTIVATION)
        ((1, 3, 1, 1), (1, 3, 4, 5))
    """
    shape = tuple(x_shape)
    if len(shape) not in (4, 5):
        raise ValueError(
            f"cuDNN takes tensors of rank 4 or 5. Received shape: {shape}. Pad it with ones: "
            "a dense layer's (N, C) is (N, C, 1, 1)."
        )
    if data_format not in _CHANNELS_LAST:
        raise ValueError(f"`data_format` must be 'NCHW' or 'NHWC'. Received: {data_format!r}.")
    if _mode(mode) == PER_ACTIVATION:
        return (1, *shape[1:])
    axis = len(shape) - 1 if _CHANNELS_LAST[data_format] else 1
    return tuple(size if i == axis else 1 for i, size in enumerate(shape))


@backend.untraced
def batch_norm_forward_inference(
    x: Any,
    scale: Any,
    bias: Any,
    estimated_mean: Any,
    estimated_variance: Any,
    *,
    epsilon: float = 1e-5,
    mode: str = SPATIAL,
    data_format: str = "NCHW",
    alpha: float = 1.0,
    beta: float = 0.0,
    y: Any = None,
    engine: str = "auto",
) -> Tensor:
    """`cudnnBatchNormalizationForwardInference`.

    Args:
        x: A tensor of rank 4 or 5.
        scale: Gamma: flat, or of the shape from `derive_param_shape`.
        bias: Beta, likewise.
        estimated_mean: The running mean, likewise.
        estimated_variance: The running variance, likewise.
        epsilon: Added to the variance.
        mode: "SPATIAL" or "PER_ACTIVATION".
        data_format: "NCHW" or "NHWC".
        alpha: The weight of the result.
        beta: The weight of the prior `y`. With 0, that is not read.
        y: The prior output.
        engine: "auto", or the name of an engine.

    Returns:
        `alpha * result + beta * y`.
    """
    p = _Problem(x, mode, data_format, epsilon)
    parameters = p.flat(
        scale=scale, bias=bias, estimated_mean=estimated_mean, estimated_variance=estimated_variance
    )
    result = batch.batch_norm(p.data, *parameters, axis=p.axis, epsilon=epsilon, engine=engine)
    return _blend(alpha, p.as_x(result.y), beta, y, "y")


@backend.untraced
def batch_norm_forward_training(
    x: Any,
    scale: Any,
    bias: Any,
    running_mean: Any = None,
    running_variance: Any = None,
    *,
    exponential_average_factor: float = 0.1,
    epsilon: float = 1e-5,
    mode: str = SPATIAL,
    data_format: str = "NCHW",
    alpha: float = 1.0,
    beta: float = 0.0,
    y: Any = None,
    engine: str = "auto",
) -> TrainingResult:
    """`cudnnBatchNormalizationForwardTraining`.

    The output is normalized by the biased variance, and blended as `alpha * result + beta * y`.
    Each running statistic becomes `(1 - factor) * running + factor * batch`, where the batch's
    variance is the unbiased one.

    Args:
        x: A tensor of rank 4 or 5.
        scale: Gamma: flat, or of the shape from `derive_param_shape`.
        bias: Beta, likewise.
        running_mean: The prior running mean, likewise, or None.
        running_variance: The prior running variance. Pass both or neither.
        exponential_average_factor: The weight of the new batch.
        epsilon: Added to the variance.
        mode: "SPATIAL" or "PER_ACTIVATION".
        data_format: "NCHW" or "NHWC".
        alpha: The weight of the result.
        beta: The weight of the prior `y`. With 0, that is not read.
        y: The prior output.
        engine: "auto", or the name of an engine.

    Returns:
        `(y, running_mean, running_variance, saved_mean, saved_inv_variance)`. The statistics have
        the shape of `scale`.
    """
    p = _Problem(x, mode, data_format, epsilon)
    _both_or_neither(running_mean=running_mean, running_variance=running_variance)
    factor = arguments.check_number("exponential_average_factor", exponential_average_factor)
    gamma, shift = p.flat(scale=scale, bias=bias)
    result = batch.batch_norm(p.data, gamma, shift, axis=p.axis, epsilon=epsilon, engine=engine)

    running: list[Tensor | None] = [None, None]
    if running_mean is not None:
        n: Tensor = result.size
        moments = (result.mean, result.variance * n / ops.maximum(n - 1, 1))
        priors = p.flat(running_mean=running_mean, running_variance=running_variance)
        for i, (new, old) in enumerate(zip(moments, priors)):
            blended = _blend(factor, ops.cast(new, old.dtype), 1 - factor, old, "running")
            running[i] = p.like(scale, ops.where(n > 0, blended, old))
    return TrainingResult(
        _blend(alpha, p.as_x(result.y), beta, y, "y"),
        running[0],
        running[1],
        p.like(scale, result.mean),
        p.like(scale, ops.rsqrt(result.variance + epsilon)),
    )


@backend.untraced
def batch_norm_backward(
    x: Any,
    dy: Any,
    scale: Any,
    saved_mean: Any = None,
    saved_inv_variance: Any = None,
    *,
    epsilon: float = 1e-5,
    mode: str = SPATIAL,
    data_format: str = "NCHW",
    alpha_data_diff: float = 1.0,
    beta_data_diff: float = 0.0,
    alpha_param_diff: float = 1.0,
    beta_param_diff: float = 0.0,
    dx: Any = None,
    dscale: Any = None,
    dbias: Any = None,
    engine: str = "auto",
) -> BackwardResult:
    """`cudnnBatchNormalizationBackward`.

    Args:
        x: A tensor of rank 4 or 5.
        dy: The gradient of the output.
        scale: Gamma: flat, or of the shape from `derive_param_shape`.
        saved_mean: From the forward pass. It is used as given.
        saved_inv_variance: Likewise. Without the pair, x is measured again.
        epsilon: For that measurement.
        mode: "SPATIAL" or "PER_ACTIVATION".
        data_format: "NCHW" or "NHWC".
        alpha_data_diff: The weight of the new dx.
        beta_data_diff: The weight of the prior `dx`.
        alpha_param_diff: The weight of the new dscale and dbias.
        beta_param_diff: The weight of the prior ones. 1 accumulates.
        dx: The prior dx.
        dscale: The prior dscale.
        dbias: The prior dbias.
        engine: "auto", or the name of an engine.

    Returns:
        `(dx, dscale, dbias)`.
    """
    p = _Problem(x, mode, data_format, epsilon)
    _both_or_neither(saved_mean=saved_mean, saved_inv_variance=saved_inv_variance)
    dy = ops.reshape(arguments.like("dy", dy, p.x), ops.shape(p.data))
    (gamma,) = p.flat(scale=scale)
    if saved_mean is None:
        _, mean, variance, _ = batch.batch_norm(p.data, axis=p.axis, epsilon=epsilon, engine=engine)
        rstd = ops.rsqrt(variance + epsilon)
    else:
        mean, rstd = p.flat(saved_mean=saved_mean, saved_inv_variance=saved_inv_variance)
    norm, inputs = batch.problem(
        p.data, gamma, None, axis=p.axis, epsilon=epsilon, activation=LINEAR
    )
    found = batch.backward(engine, norm, inputs, dy, mean, rstd)

    def parameter(gradient: Tensor, prior: Any, name: str) -> Tensor:
        prior = None if prior is None or beta_param_diff == 0 else p.flat(**{name: prior})[0]
        return p.like(scale, _blend(alpha_param_diff, gradient, beta_param_diff, prior, name))

    return BackwardResult(
        _blend(alpha_data_diff, p.as_x(found.dx), beta_data_diff, dx, "dx"),
        parameter(found.dgamma, dscale, "dscale"),
        parameter(found.dbeta, dbias, "dbias"),
    )


class _Problem:
    """Checks x and its descriptors. Per-activation mode is batch norm over (N, everything else)."""

    def __init__(self, x: Any, mode: str, data_format: str, epsilon: float) -> None:
        arguments.check_number("epsilon", epsilon, lowest=MIN_EPSILON)
        self.x = arguments.floats("x", x)
        self._shape = derive_param_shape(self.x.shape, mode, data_format)
        if None in self._shape:
            raise ValueError(f"The parameters' shape must be known. Received x: {self.x.shape}.")
        self._channels_last, self._nchw = _CHANNELS_LAST[data_format], self._shape
        if self._channels_last:
            self._nchw = (1, self._shape[-1], *self._shape[1:-1])
        self._size = math.prod(self._shape)
        self._accepted = [(self._size,), self._shape]
        if _mode(mode) == SPATIAL:  # Per activation, (1, C, H, W) could be taken for (1, H, W, C).
            self._accepted.append(self._nchw)
        self._dtype = arguments.at_least_float32(arguments.dtype_of(self.x))
        if _mode(mode) == PER_ACTIVATION:
            self.data, self.axis = ops.reshape(self.x, [ops.shape(self.x)[0], self._size]), 1
        else:
            self.data, self.axis = self.x, len(self._shape) - 1 if self._channels_last else 1

    def flat(self, **parameters: Any) -> list[Tensor]:
        """The parameters as vectors, in the order of the data's memory."""
        flattened = []
        for name, value in parameters.items():
            tensor = None if value is None else arguments.as_tensor(value, self._dtype)
            if tensor is None or tuple(tensor.shape) not in self._accepted:
                raise ValueError(
                    f"`{name}` must have shape {(self._size,)} or {self._shape} in this mode. "
                    f"Received: {None if tensor is None else tuple(tensor.shape)}."
                )
            if self._in_other_order(tensor):
                tensor = ops.moveaxis(ops.reshape(tensor, self._nchw), 1, -1)
            flattened.append(ops.reshape(tensor, [self._size]))
        return flattened

    def like(self, parameter: Any, flat: Tensor) -> Tensor:
        """The reverse of `flat`."""
        parameter = arguments.as_tensor(parameter)
        if self._in_other_order(parameter):
            flat = ops.moveaxis(ops.reshape(flat, self._shape), -1, 1)
        return ops.reshape(ops.cast(flat, self._dtype), parameter.shape)

    def _in_other_order(self, parameter: Tensor) -> bool:
        """cuDNN's own descriptor for the parameters is NCHW, even beside NHWC data."""
        return self._channels_last and tuple(parameter.shape) != self._shape

    def as_x(self, data: Tensor) -> Tensor:
        return ops.reshape(data, ops.shape(self.x))


def _mode(mode: str) -> str:
    name = str(mode).upper().removeprefix("CUDNN_BATCHNORM_")
    if name not in _MODES:
        raise ValueError(f"`mode` must be 'SPATIAL' or 'PER_ACTIVATION'. Received: {mode!r}.")
    return _MODES[name]


def _both_or_neither(**pair: Any) -> None:
    if len({value is None for value in pair.values()}) == 2:
        raise ValueError(f"Pass both `{'` and `'.join(pair)}`, or neither.")


def _blend(alpha: float, result: Tensor, beta: float, prior: Any, name: str) -> Tensor:
    alpha, beta = arguments.check_number("alpha", alpha), arguments.check_number("beta", beta)
    wide = arguments.at_least_float32(arguments.dtype_of(result))
    blended = result if (alpha, beta) == (1, 0) else alpha * ops.cast(result, wide)
    if beta != 0:
        if prior is None:
            raise ValueError(f"A beta of {beta} blends with a prior value. Pass it as `{name}`.")
        blended += beta * ops.cast(arguments.like(name, prior, result), wide)
    return ops.cast(blended, result.dtype)
