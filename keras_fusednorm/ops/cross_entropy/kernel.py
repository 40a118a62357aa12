"""Calls csrc/kernels/cross_entropy.inc."""

import math
from typing import Any

from keras_fusednorm.backend import Spec, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.calling import call_kernel


def forward(op: Any, tensors: Tensors, wanted: Names) -> Tensors:
    logits = tensors["logits"]
    rows = tuple(logits.shape[:-1])
    outputs = {"y": Spec(rows, logits.dtype), "statistics": Spec((*rows, 3), logits.dtype)}
    return call_kernel("cross_entropy_forward", tensors, outputs, _settings(op))


def backward(op: Any, tensors: Tensors, wanted: Names) -> Tensors:
    inputs = only(tensors, "logits", "labels", "targets", "statistics", "dy")
    outputs = {"dlogits": Spec(inputs["logits"].shape, inputs["logits"].dtype)}
    return call_kernel("cross_entropy_backward", inputs, outputs, _settings(op))


def _settings(op: Any) -> dict[str, float]:
    return {
        "smoothing": op.smoothing,
        "clip": op.clip,
        "whole_targets": op.assumes_whole_targets,
        "ignored": math.nan if op.ignored is None else op.ignored,
        "checks": backend.refuses_unknown_labels,
        "unlabelled": backend.label_of_no_class,
    }
