"""Calls csrc/kernels/lrn.inc."""

from keras_fusednorm.backend import Spec, Tensor, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.calling import call_kernel
from keras_fusednorm.ops.lrn.settings import LrnSettings


def forward(lrn: LrnSettings, tensors: Tensors, wanted: Names) -> Tensors:
    return {"y": _call(lrn, {"x": tensors["x"]})}


def backward(lrn: LrnSettings, tensors: Tensors, wanted: Names) -> Tensors:
    return {"dx": _call(lrn, {"x": tensors["x"], "dy": tensors["dy"]})}


def _call(lrn: LrnSettings, inputs: Tensors) -> Tensor:
    x = inputs["x"]
    size = min(lrn.size, 2 * x.shape[lrn.axis] + 1)
    settings = {"axis": lrn.axis, "size": size, "k": lrn.k, "alpha": lrn.alpha, "beta": lrn.beta}
    return call_kernel("lrn", inputs, {"result": Spec(x.shape, x.dtype)}, settings)["result"]
