"""Functions on tensors. Each checks its arguments, picks an engine and attaches the gradient."""

from keras_fusednorm.ops.attention import attention
from keras_fusednorm.ops.depthwise import depthwise_conv
from keras_fusednorm.ops.lrn import local_response_norm, local_response_norm_grad
from keras_fusednorm.ops.norm.batch import BatchNormResult, batch_norm, batch_norm_grad
from keras_fusednorm.ops.norm.group import GroupNormResult, group_norm, group_norm_grad
from keras_fusednorm.ops.norm.group_swish import (
    group_norm_swish_grad,
    group_norm_swish_grad_workspace_size,
)
from keras_fusednorm.ops.row_norm import layer_norm, rms_norm

__all__ = [
    "BatchNormResult",
    "GroupNormResult",
    "attention",
    "batch_norm",
    "batch_norm_grad",
    "depthwise_conv",
    "group_norm",
    "group_norm_grad",
    "group_norm_swish_grad",
    "group_norm_swish_grad_workspace_size",
    "layer_norm",
    "local_response_norm",
    "local_response_norm_grad",
    "rms_norm",
]
