"""Both ops in Keras's own, which the framework differentiates."""

from keras import ops

from keras_fusednorm.backend import Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Op, Style
from keras_fusednorm.ops.arguments import as_tensor, dtype_of


def forward(op: Op, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    x, given = tensors["x"], dtype_of(tensors["x"])
    wide, pixels = as_tensor(x, Style().dtype(given)), tuple(range(1, len(x.shape) - 1))
    if "scale" not in tensors:
        return {"y": x, "sums": ops.sum(wide, pixels)}
    return {"y": as_tensor(wide * ops.expand_dims(tensors["scale"], pixels), given)}
