"""TensorFlow's `FusedBatchNormV3`: cuDNN on a GPU, Eigen or oneDNN on a CPU."""

import math

import keras
import tensorflow as tf

from keras_fusednorm.backend.base import Tensor
from keras_fusednorm.backend.tensorflow import tracing

DTYPES = ("float16", "bfloat16", "float32")
KEEPS_NAN = False  # Whether the framework's own activations do.
_MIN_EPSILON = 1.001e-5  # Some releases of cuDNN refuse less, and TensorFlow then raises it.


def batch_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, axis: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor] | None:
    """z, the mean and the unbiased variance; or None where the op would not be exact."""
    if tracing.on_gpu() and epsilon < _MIN_EPSILON:
        return None
    shape, none = keras.ops.shape(x), tf.zeros([0])
    outer, channels, after = math.prod(shape[:axis]), shape[axis], shape[axis + 1 :]
    image = [outer, channels, math.prod(after), 1] if after else [outer, 1, 1, channels]
    z, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
        x=tf.reshape(tf.cast(x, tf.float32), image), scale=gamma, offset=beta, mean=none,
        variance=none, epsilon=epsilon, data_format="NCHW" if after else "NHWC", is_training=True,
    )  # fmt: skip
    return tf.reshape(z, shape), mean, unbiased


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
