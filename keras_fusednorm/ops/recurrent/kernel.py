"""Calls csrc/kernels/recurrent.inc, and the dense layer's kernels for the large products."""

from keras import ops

from keras_fusednorm.backend import Spec, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.calling import call_kernel
from keras_fusednorm.ops.conv import kernel as dense_kernel
from keras_fusednorm.ops.conv.op import Dense
from keras_fusednorm.ops.recurrent.settings import RecurrenceSettings
from keras_fusednorm.ops.windows.settings import Window

_DENSE = {flag: Dense(Window(), Window(), False, transposed=flag) for flag in (False, True)}


def forward(op: RecurrenceSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x = tensors["x"]
    projected = dense_kernel.forward(_DENSE[op.cudnn_layout], only(tensors, "x", "kernel"), ("y",))
    inputs = only(tensors, "recurrent_kernel", "bias", "h0", "c0", "mask")
    state, sequence = Spec((x.shape[0], op.units), x.dtype), Spec((*x.shape[:2], op.units), x.dtype)
    # A GRU keeps the state's side of n as a fourth block.
    gates = Spec((*x.shape[:2], (op.gates + (op.mode == "gru")) * op.units), x.dtype)
    outputs = {"y": sequence, "h": state, "c": state, "h_before": sequence, "c_before": sequence}
    outputs = only(outputs | {"gates": gates}, *wanted)
    return call_kernel(
        "recurrent_forward", {"projected": projected["y"], **inputs}, outputs, _settings(op)
    )


def backward(op: RecurrenceSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x, dense, is_gru = tensors["x"], _DENSE[op.cudnn_layout], op.mode == "gru"
    products = Spec((*x.shape[:2], op.gates * op.units), x.dtype)
    outputs = {"dprojected": products, **({"drecurrent": products} if is_gru else {})}
    outputs |= {f"d{n}": Spec(tensors[n].shape, x.dtype) for n in ("h0", "c0") if f"d{n}" in wanted}
    inputs = only(tensors, "gates", "recurrent_kernel", "dy", "dh", "dc", "mask", op.saves[-1])
    found = call_kernel("recurrent_backward", inputs, outputs, _settings(op))

    inputs = only(tensors, "x", "kernel") | {"dy": found["dprojected"]}
    found |= dense_kernel.backward(dense, inputs, wanted)
    inputs = {"x": tensors["h_before"], "kernel": tensors["recurrent_kernel"]}
    inputs["dy"] = found["drecurrent" if is_gru else "dprojected"]
    needed = {"dkernel": "drecurrent_kernel" in wanted, "dbias": is_gru and "dbias" in wanted}
    of_state = dense_kernel.backward(dense, inputs, tuple(name for name in needed if needed[name]))
    if needed["dkernel"]:
        found["drecurrent_kernel"] = of_state["dkernel"]
    if needed["dbias"]:
        found["dbias"] = ops.stack([found["dbias"], of_state["dbias"]])
    return found


def _settings(op: RecurrenceSettings) -> dict[str, float]:
    return {
        "mode": op.code,
        "units": op.units,
        "reverse": op.reverse,
        "cudnn_layout": op.cudnn_layout,
    }
