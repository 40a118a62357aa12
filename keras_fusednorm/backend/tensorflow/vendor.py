"""TensorFlow's `FusedBatchNormV3`: cuDNN on a GPU, Eigen or oneDNN on a CPU."""

import math

import keras
import tensorflow as tf

from keras_fusednorm.backend.base import CustomGradient, Names, Tensor, Tensors
from keras_fusednorm.backend.tensorflow import autodiff, tracing

DTYPES = ("float16", "bfloat16", "float32")
KEEPS_NAN = False  # Whether the framework's own activations do.
_MIN_EPSILON = 1.001e-5  # Some releases of cuDNN refuse less, and TensorFlow then raises it.


def batch_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, axis: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor] | None:
    """z, the mean and the unbiased variance; or None where the op would not be exact."""
    if tracing.on_gpu() and epsilon < _MIN_EPSILON:
        return None
    shape = keras.ops.shape(x)
    outer, channels, after = math.prod(shape[:axis]), shape[axis], shape[axis + 1 :]
    image = [outer, channels, math.prod(after), 1] if after else [outer, 1, 1, channels]
    inputs = {"x": tf.reshape(tf.cast(x, tf.float32), image), "gamma": gamma, "beta": beta}
    found = autodiff.differentiable(_rule("NCHW" if after else "NHWC", epsilon), inputs)
    return tf.reshape(found["z"], shape), found["mean"], found["unbiased"]


def _rule(data_format: str, epsilon: float) -> CustomGradient:
    """The op's registered gradients are wrong from the third derivative on."""
    settings = {"epsilon": epsilon, "data_format": data_format, "is_training": True}
    reserves = ("reserve_space_1", "reserve_space_2", "reserve_space_3")

    def forward(t: Tensors, keep: bool) -> Tensors:
        results = tf.raw_ops.FusedBatchNormV3(
            x=t["x"], scale=t["gamma"], offset=t["beta"], mean=[], variance=[], **settings
        )
        return dict(zip(("z", "mean", "unbiased", *reserves), results))

    def backward(t: Tensors, wanted: Names) -> Tensors:
        saved = {name: t[name] for name in reserves}
        gradients = tf.raw_ops.FusedBatchNormGradV3(
            y_backprop=t["dz"], x=t["x"], scale=t["gamma"], **saved, **settings
        )
        return dict(zip(("dx", "dgamma", "dbeta"), gradients))

    def plain(t: Tensors) -> Tensors:
        x = t["x"] if data_format == "NHWC" else tf.transpose(t["x"], (0, 2, 3, 1))
        mean, count = tf.reduce_mean(x, (0, 1, 2)), tf.cast(tf.size(x[..., 0]), x.dtype)
        variance = tf.reduce_mean((x - mean) ** 2, (0, 1, 2))
        z = (x - mean) * tf.math.rsqrt(variance + epsilon) * t["gamma"] + t["beta"]
        z = z if data_format == "NHWC" else tf.transpose(z, (0, 3, 1, 2))
        return {"z": z, "mean": mean, "unbiased": variance * count / (count - 1)}

    return CustomGradient(forward, backward, plain, ("z",), ("mean", "unbiased"), reserves, (), ())


def frozen_batch_norm(x: Tensor, weights: list[Tensor], axis: int, epsilon: float) -> Tensor | None:
    """Only oneDNN has a fast kernel for it, unless it is fused into the convolution before it."""
    if (x.shape.rank, axis, x.dtype) != (4, 3, tf.float32) or tf.executing_eagerly():
        return None
    after_convolution = tf.is_symbolic_tensor(x) and x.op.type == "Conv2D"
    if not (after_convolution or (tracing.uses_onednn and tracing.uses_onednn())):
        return None
    gamma, beta, mean, variance = weights
    return tf.raw_ops.FusedBatchNormV3(
        x=x, scale=gamma, offset=beta, mean=mean, variance=variance, epsilon=epsilon,
        is_training=False,
    ).y  # fmt: skip
