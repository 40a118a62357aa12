"""Calls csrc/kernels/dropout.inc."""

from typing import Any

from keras_fusednorm.backend import Spec, Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.calling import call_kernel


def forward(op: Any, tensors: Tensors, wanted: Names) -> Tensors:
    if "x" in tensors:
        return {"y": _dropped(op, tensors["x"], tensors["kept"])}
    inputs = {"state": backend.generator_state(tensors["seed"]), "shape": tensors["shape"]}
    settings = {"rate": op.rate, "philox": backend.generator == "philox"}
    return call_kernel(
        "dropout_choice", inputs, {"kept": Spec(op.shape, backend.boolean)}, settings
    )


def backward(op: Any, tensors: Tensors, wanted: Names) -> Tensors:
    return {"dx": _dropped(op, tensors["dy"], tensors["kept"])}


def _dropped(op: Any, x: Tensor, kept: Tensor) -> Tensor:
    settings = {"rate": op.rate, "multiplies": op.multiplies}
    return call_kernel("dropout", {"x": x, "kept": kept}, {"y": Spec(x.shape, x.dtype)}, settings)[
        "y"
    ]
