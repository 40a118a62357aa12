"""The loss in Keras's own ops, which the framework differentiates.

With log_p = z - logsumexp(z), and t for the smoothed target, the loss is -sum(t * clip(log_p)).
A clipped term has no gradient. So with u for t where log_p is not clipped, and else zero:

    dz = exp(log_p) * sum(u) - u

TensorFlow's own gradient takes sum(u) to be 1, also for a row of zeros. There, so does this one.
"""

import math
from typing import Any

from keras import ops

from keras_fusednorm.backend import Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.arguments import dtype_of


def forward(op: Any, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    logits = tensors["logits"]
    classes, targets = logits.shape[-1], tensors.get("targets")
    if targets is None:
        is_counted = (
            ops.not_equal(tensors["labels"], op.ignored) if op.ignored is not None else True
        )
        logits = ops.where(ops.expand_dims(is_counted, -1), logits, ops.zeros_like(logits))
        targets = ops.equal(ops.cast(tensors["labels"], "int32")[..., None], ops.arange(classes))
        targets = ops.cast(targets, dtype_of(logits))
    log_p = ops.log_softmax(logits)
    if op.clip:
        log_p = ops.clip(log_p, math.log(op.clip), math.log1p(-op.clip))
    targets = targets * (1 - op.smoothing) + op.smoothing / classes
    loss = -ops.sum(targets * log_p, -1)
    if "targets" not in tensors:
        return {"y": ops.where(is_counted, loss, ops.zeros_like(loss))}
    if op.assumes_whole_targets:
        total = ops.logsumexp(logits, -1)
        loss += (1 - ops.sum(targets, -1)) * (total - ops.stop_gradient(total))
    return {"y": loss}
