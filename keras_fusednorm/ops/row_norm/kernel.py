"""Calls csrc/kernels/row_norm.inc."""

from keras_fusednorm.backend import Spec, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.calling import call_kernel
from keras_fusednorm.ops.row_norm.settings import RowSettings


def forward(norm: RowSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x = tensors["x"]
    data, statistics = (
        Spec(x.shape, x.dtype),
        Spec((*x.shape[: norm.first_axis], 3), backend.real(x)),
    )
    outputs = only({"y": data, "sum": data, "statistics": statistics}, *wanted)
    return call_kernel("row_norm_forward", tensors, outputs, _settings(norm))


def backward(norm: RowSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x = tensors["x"]
    row = Spec(x.shape[norm.first_axis :], backend.real(x))
    data = Spec(x.shape, x.dtype)
    outputs = only({"dx": data, "dpre_add": data, "dgamma": row, "dbeta": row}, *wanted)
    inputs = only(tensors, "x", "dy", "dsum", "gamma", "statistics", "kept")
    return call_kernel("row_norm_backward", inputs, outputs, _settings(norm))


def _settings(norm: RowSettings) -> dict[str, float]:
    kind = ("layer", "rms", "scaled").index(norm.kind)
    return {"kind": kind, "first_axis": norm.first_axis, "epsilon": norm.epsilon, "rate": norm.rate}
