"""Calls csrc/kernels/recurrent/gates.inc."""

from keras_fusednorm.backend import Spec, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.calling import call_kernel


def forward(op: Op, tensors: Tensors, wanted: Names) -> Tensors:
    x, c = (Spec(tensors[name].shape, tensors[name].dtype) for name in ("x", "c"))
    outputs = only({"y": c, "next_c": c, "gates": x}, *wanted)
    return call_kernel("lstm_gates_forward", tensors, outputs, {})


def backward(op: Op, tensors: Tensors, wanted: Names) -> Tensors:
    gates, c = (Spec(tensors[name].shape, tensors[name].dtype) for name in ("gates", "c"))
    inputs = only(tensors, "c", "gates", "dy", "dnext_c")
    found = call_kernel("lstm_gates_backward", inputs, {"dx": gates, "dc": c}, {})
    return found | {"drecurrent": found["dx"]}
