"""Calls csrc/kernels/recurrent.inc."""

from keras_fusednorm.backend import Spec, Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.recurrent.settings import RecurrenceSettings


def forward(op: RecurrenceSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x = tensors["x"]
    state, sequence = Spec((x.shape[0], op.units), x.dtype), Spec((*x.shape[:2], op.units), x.dtype)
    outputs = only(
        {"y": sequence, "h": state, "c": state, "h_before": sequence, "c_before": sequence}, *wanted
    )
    return backend.call_kernel(
        "recurrent_forward", tensors, outputs | {"gates": _gates(op, x)}, _settings(op)
    )


def backward(op: RecurrenceSettings, tensors: Tensors, wanted: Names) -> Tensors:
    """Three kernels, so that a graph can drop those whose results nothing reads."""
    x, settings = tensors["x"], _settings(op)

    def gradients(*names: str) -> dict[str, Spec]:
        return {f"d{n}": Spec(tensors[n].shape, x.dtype) for n in names if f"d{n}" in wanted}

    inputs = only(tensors, "gates", "recurrent_kernel", "dy", "dh", "dc", "mask", op.saves[-1])
    outputs = {"dgates": _gates(op, x), **gradients("h0", "c0")}
    found = backend.call_kernel("recurrent_backward", inputs, outputs, settings)
    if outputs := gradients("x"):
        inputs = {"dgates": found["dgates"], "kernel": tensors["kernel"]}
        found |= backend.call_kernel(
            "recurrent_input_gradient", inputs, outputs, settings | {"inputs": x.shape[2]}
        )
    if outputs := gradients("kernel", "recurrent_kernel", "bias"):
        inputs = {"dgates": found["dgates"], **only(tensors, "x", "h_before")}
        found |= backend.call_kernel("recurrent_weight_gradients", inputs, outputs, settings)
    return found


def _gates(op: RecurrenceSettings, x: Tensor) -> Spec:
    """A GRU keeps the state's side of n as a fourth block."""
    return Spec((*x.shape[:2], (op.gates + (op.mode == "gru")) * op.units), x.dtype)


def _settings(op: RecurrenceSettings) -> dict[str, float]:
    return {
        "mode": op.code,
        "units": op.units,
        "reverse": op.reverse,
        "cudnn_layout": op.cudnn_layout,
    }
