"""Attention in Keras's own ops, which store the scores. The framework differentiates them."""

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.arguments import as_tensor, dtype_of
from keras_fusednorm.ops.attention.settings import AttentionSettings
from keras_fusednorm.ops.dropout.formulas import dropped

_HIDDEN = -1e38  # An infinity would give NaN where a query sees no key.


def forward(op: AttentionSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    given = dtype_of(tensors["query"])
    dtype = style.dtype(given)
    query, key, value = (as_tensor(tensors[name], dtype) for name in ("query", "key", "value"))
    if (group := query.shape[2] // key.shape[2]) > 1:
        key, value = ops.repeat(key, group, 2), ops.repeat(value, group, 2)

    scores = ops.einsum("bthd,bshd->bhts", query * op.scale, key)
    if op.cap:
        scores = op.cap * ops.tanh(scores / op.cap)
    if "bias" in tensors:
        scores = scores + as_tensor(tensors["bias"], dtype)
    seen = _seen(op, tensors)
    if seen is not None:
        scores = ops.where(seen, scores, as_tensor(_HIDDEN, dtype))
    weights = ops.softmax(scores)
    if seen is not None and not op.averages:
        weights = ops.where(seen, weights, as_tensor(0, dtype))
    if "kept" in tensors:
        weights = dropped(weights, tensors["kept"], op.rate)
    return {"y": as_tensor(ops.einsum("bhts,bshd->bthd", weights, value), given)}


def _seen(op: AttentionSettings, tensors: Tensors) -> Tensor | None:
    mask = tensors.get("mask")
    if not op.is_causal:
        return mask
    queries, keys = (ops.arange(ops.shape(tensors[name])[1]) for name in ("query", "key"))
    is_past = queries[:, None] >= keys
    return is_past if mask is None else mask & is_past
