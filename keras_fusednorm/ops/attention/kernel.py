"""Calls csrc/kernels/attention.inc."""

from keras import ops

from keras_fusednorm.backend import Spec, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import in_full_precision, only
from keras_fusednorm.ops.attention.settings import AttentionSettings
from keras_fusednorm.ops.calling import call_kernel

_SEQUENCES = ("query", "key", "value")
_widened = in_full_precision(*_SEQUENCES, "y")


@_widened
def forward(op: AttentionSettings, tensors: Tensors, wanted: Names) -> Tensors:
    query = tensors["query"]
    batch, length, heads, _ = query.shape
    outputs = {
        "y": Spec((batch, length, heads, tensors["value"].shape[3]), query.dtype),
        "statistics": Spec((batch, heads, length, 2), query.dtype),
    }
    return call_kernel("attention_forward", tensors, only(outputs, *wanted), _settings(op))


@_widened
def backward(op: AttentionSettings, tensors: Tensors, wanted: Names) -> Tensors:
    def call(outputs: dict[str, Spec]) -> Tensors:
        return call_kernel("attention_backward", tensors, outputs, _settings(op))

    query = tensors["query"]
    results = call({f"d{name}": Spec(tensors[name].shape, query.dtype) for name in _SEQUENCES})
    if "dbias" in wanted and tensors["bias"].shape[3] == 1:
        # A softmax does not see what is added to all of a row. A sum would give rounding errors.
        results["dbias"] = ops.zeros_like(tensors["bias"], query.dtype)
    elif "dbias" in wanted:  # It is as large as the scores, so a graph must be able to drop it.
        batch, length, heads, _ = query.shape
        whole = Spec((batch, heads, length, tensors["key"].shape[1]), query.dtype)
        dscores = call({"dscores": whole})["dscores"]
        axes = [axis for axis, size in enumerate(tensors["bias"].shape) if size == 1]
        results["dbias"] = ops.sum(dscores, axes, keepdims=True) if axes else dscores
    return results


def _settings(op: AttentionSettings) -> dict[str, float]:
    return {
        "scale": op.scale,
        "causal": op.is_causal,
        "cap": op.cap,
        "rate": op.rate,
        "averages": op.averages,
    }
