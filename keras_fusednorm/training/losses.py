"""Puts a method on a compiled cross-entropy, through which one kernel computes it from the logits.

Keras's own code still applies the masks and the sample weights, and reduces the result.
"""

import functools
import numbers
from typing import Any

import keras
from keras import ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.engines.base import Use
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.cross_entropy.op import CrossEntropy
from keras_fusednorm.training import step

_SPARSE, _DENSE = (
    keras.losses.sparse_categorical_crossentropy,
    keras.losses.categorical_crossentropy,
)
_OPTIONS = {"from_logits", "label_smoothing", "ignore_class", "axis"}


def cover(compiled: Any, enabled: bool = True) -> None:
    """`compiled` holds a model's losses. It makes them when it is first called."""

    def build(*shapes: Any) -> None:
        type(compiled).build(compiled, *shapes)
        cover(compiled)

    vars(compiled).pop("build", None)
    vars(compiled).update({"build": build} if enabled else {})
    for loss in internals.losses_in(compiled):
        is_known = type(loss).__module__.startswith("keras.src.") and getattr(loss, "fn", None) in (
            _SPARSE,
            _DENSE,
        )
        if enabled and is_known and "call" not in vars(loss):
            vars(loss)["call"] = functools.partial(_call, loss)
        elif not enabled and getattr(vars(loss).get("call"), "func", None) is _call:
            del vars(loss)["call"]


@backend.untraced
def _call(loss: keras.Loss, y_true: Any, y_pred: Any) -> Any:
    """The loss's own `call`, on a copy that has our function in place of Keras's."""
    copy = step.with_attributes(loss, fn=functools.partial(_cross_entropy, loss.fn))
    return type(loss).call(copy, y_true, y_pred)


def _cross_entropy(stock: Any, y_true: Tensor, y_pred: Tensor, **options: Any) -> Tensor:
    found = _problem(stock, y_true, y_pred, options)
    if found is None:
        return stock(y_true, y_pred, **options)
    op, inputs = found
    losses = engines.NATIVE.run(op, inputs)["y"]
    if op.ignored is not None:
        internals.set_mask(losses, ops.not_equal(inputs["labels"], op.ignored))
    return losses


def _problem(stock: Any, y_true: Tensor, y_pred: Tensor, options: dict[str, Any]) -> Any:
    """The op and its inputs, or None for a case that is left to Keras."""
    if stock not in (_SPARSE, _DENSE) or not (
        backend.is_dense(y_true) and backend.is_dense(y_pred)
    ):
        return None
    smoothing, ignored = options.get("label_smoothing", 0.0), options.get("ignore_class")
    shape = tuple(y_pred.shape) if getattr(y_pred.shape, "rank", 0) is not None else ()
    is_known = (
        set(options) <= _OPTIONS
        and len(shape) > 1
        and isinstance(shape[-1], int)
        and options.get("axis", -1) in (-1, len(shape) - 1)
        and isinstance(smoothing, numbers.Real)
        and 0 <= float(smoothing) <= 1
        and isinstance(ignored, int | None)
        and arguments.dtype_of(y_pred) in ("float32", "float64")
    )
    if not is_known or (logits := _logits(stock, y_pred, options)) is None:
        return None
    op = CrossEntropy(float(smoothing), ignored, logits[1])
    dtype = arguments.dtype_of(y_pred)
    request = engines.request_for(op.name, y_pred, derived=False)
    if op.why_slower(Use(dtype, shape)) or engines.select("auto", request) is not engines.NATIVE:
        return None
    if stock is _SPARSE and tuple(y_true.shape[len(shape) - 1 :]) == (1,):
        y_true = ops.squeeze(y_true, -1)
    name, expected = ("labels", shape[:-1]) if stock is _SPARSE else ("targets", shape)
    # A target may have a gradient of its own, as in distillation, unless it is a step's data.
    current = step.current()
    may_move = stock is _DENSE and not (current and current.has_stock_loss)
    if tuple(y_true.shape) != expected or may_move or arguments.dtype_of(logits[0]) != dtype:
        return None
    return op, {"logits": logits[0], name: arguments.as_tensor(y_true, dtype)}


def _logits(stock: Any, y_pred: Tensor, options: dict[str, Any]) -> tuple[Tensor, float] | None:
    """The logits, and how far from 0 and 1 Keras would keep the probabilities."""
    if backend.name == "tensorflow" and (own := internals.cached_logits(y_pred)) is not None:
        # Keras goes back to those itself, but for these options, which read the probabilities.
        reads = stock is _SPARSE and (
            options.get("ignore_class") is not None or options.get("label_smoothing")
        )
        return None if reads or options.get("from_logits") else (own, 0.0)
    if options.get("from_logits"):
        return y_pred, 0.0
    current = step.current()
    logits = current.logits_of(y_pred) if current else None
    return None if logits is None else (logits, keras.config.epsilon())
