"""Calls csrc/kernels/gate.inc."""

from keras_fusednorm.backend import Spec, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.calling import call_kernel


def forward(op: Op, tensors: Tensors, wanted: Names) -> Tensors:
    return (
        _call(tensors, "y") if "scale" in tensors else {"y": tensors["x"], **_call(tensors, "sums")}
    )


def backward(op: Op, tensors: Tensors, wanted: Names) -> Tensors:
    if "scale" not in tensors:
        return {"dx": _call({"x": tensors["dy"], "shift": tensors["dsums"]}, "y")["y"]}
    inputs = {"x": tensors["dy"], "other": tensors["x"], "scale": tensors["scale"]}
    found = _call(inputs, "y", "sums")
    return {"dx": found["y"], "dscale": found["sums"]}


def _call(inputs: Tensors, *wanted: str) -> Tensors:
    x = inputs["x"]
    outputs = {
        "y": Spec(x.shape, x.dtype),
        "sums": Spec((x.shape[0], x.shape[-1]), backend.real(x)),
    }
    return call_kernel("gate", inputs, only(outputs, *wanted), {})
