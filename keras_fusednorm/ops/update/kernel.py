"""Calls csrc/kernels/update.inc."""

from typing import Any

from keras_fusednorm.backend import Spec, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.calling import call_kernel


def forward(op: Any, tensors: Tensors, wanted: Names) -> Tensors:
    outputs = {name: Spec(tensors[name].shape, tensors[name].dtype) for name in wanted}
    return call_kernel("update", tensors, outputs, settings_of(op))


def settings_of(op: Any) -> dict[str, float]:
    return {
        "kind": ("sgd", "adam", "rmsprop").index(op.kind),
        "momentum": op.momentum,
        "decay": op.decay,
        "epsilon": op.epsilon,
        "nesterov": op.nesterov,
        # Where an index comes twice, Keras on TensorFlow adds up its rows after squaring them.
        "squares_each_row": backend.name == "tensorflow",
        "count": len(op.weight_decays),
        **{f"weight_decay{number}": each for number, each in enumerate(op.weight_decays)},
    }
