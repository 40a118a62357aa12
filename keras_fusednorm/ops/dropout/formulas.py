"""Both ops in the framework's own, which it differentiates."""

from typing import Any

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.arguments import as_tensor, dtype_of


def dropped(x: Tensor, kept: Tensor, rate: float) -> Tensor:
    return ops.where(kept, x * (1 / (1 - rate)), as_tensor(0, dtype_of(x)))


def forward(op: Any, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    if "x" in tensors:
        return {"y": dropped(tensors["x"], tensors["kept"], op.rate)}
    shape = tensors["shape"] if None in op.shape else op.shape
    return {"kept": backend.kept(shape, "float32", op.rate, tensors["seed"])}
