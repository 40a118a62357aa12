"""Which op computes a layer, and why none does."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.ops import activations
from keras_fusednorm.ops.activations import Activation
from keras_fusednorm.rewrites import declared

CONVOLUTION = "depthwise_conv"
ROW_NORMS = ("layer_norm", "rms_norm")
RECURRENT = ("lstm", "gru", "rnn")

SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_STOCK = {
    layers.BatchNormalization: "batch_norm",
    layers.GroupNormalization: "group_norm",
    layers.LayerNormalization: "layer_norm",
    layers.RMSNormalization: "rms_norm",
    **dict.fromkeys((*SEPARABLE, *DEPTHWISE, layers.Conv1D, layers.Conv2D), CONVOLUTION),
    **dict.fromkeys((layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN), "rnn"),
}
# What a subclass may define without changing what it computes.
_HARMLESS = ("__init__", "get_config", "from_config")

# What `keras.ops` and `keras.activations` leave in a graph. These classes have no public names.
_OPERATIONS: dict[str, Callable[[Any], Activation | None]] = {
    "Relu": lambda op: Activation("relu", math.inf),
    "Relu6": lambda op: Activation("relu", 6.0),
    "ReLU": lambda op: activations.rectifier(op.negative_slope, op.max_value, op.threshold),
    "LeakyRelu": lambda op: Activation("leaky_relu", float(op.negative_slope)),
    "Silu": lambda op: Activation("silu", 1.0),
    "HardSilu": lambda op: Activation("hard_silu"),
}
_ACTIVATION_LAYERS = (layers.Activation, layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU)


def op_of(layer: Any) -> str | None:
    """The name of the op for a layer of this kind, whether or not it covers this very one."""
    if isinstance(layer, HasEngine):
        return layer.op_name
    if declared.declaration_of(layer):
        return "rms_norm"
    name = _STOCK.get(_stock_class(layer))
    if name == "rnn":
        cells = {layers.LSTMCell: "lstm", layers.GRUCell: "gru"}
        return next((op for kind, op in cells.items() if isinstance(layer.cell, kind)), name)
    if isinstance(layer, layers.Conv1D | layers.Conv2D):
        return (
            name
            if layer.built and layer.groups > 1 and channels_of(layer) == layer.groups
            else None
        )
    return name


def why_stock(layer: keras.Layer) -> str | None:
    """Why a layer of a kind that `op_of` knows has to run its own code. It may change its mind."""
    name = op_of(layer)
    if not layer.built:
        return "it is not built yet"
    if layer.quantization_mode or getattr(layer, "lora_enabled", False):
        return "it is quantized, or has LoRA"
    if declared.declaration_of(layer):
        return None
    for kind in type(layer).__mro__:
        if kind in _STOCK:
            break
        if any(
            key not in _HARMLESS and hasattr(value, "__get__") and key[:2] != "__"
            for key, value in vars(kind).items()
        ):
            return "a subclass may compute anything"
    if name == "batch_norm" and getattr(layer, "renorm", False):
        return "renorm runs the stock code"
    if name == "group_norm" and layer.axis != -1 and layer.axis < 1:
        return "the stock layer forms other groups along that `axis`"
    if name == "rms_norm" and not over_last_axes(layer):
        return "over inner axes the stock layer lays its scale along the last ones"
    if name in RECURRENT:
        if getattr(layer, "use_cudnn", None) is True:
            return "it asks for cuDNN"
        if layer.cell.activity_regularizer or internals.is_watched(layer.cell):
            return "its cell's own outputs are looked at"
        return calls.why_no_recurrent_kernel(layer.cell)
    return None


def is_derived(op: str) -> bool:
    """Whether its formulas have a backward pass, so that they beat the layer's own code."""
    return op != CONVOLUTION and op not in RECURRENT


def channels_of(convolution: keras.Layer) -> int:
    return int(next(iter(convolution.input_spec.axes.values())))


def activation_of(operation: Any) -> Activation | None:
    if isinstance(operation, keras.Layer):
        return activations.as_kernel(operation)
    read = _OPERATIONS.get(type(operation).__name__) if is_keras_op(operation) else None
    return read(operation) if read else None


def is_activation(operation: Any) -> bool:
    return isinstance(operation, _ACTIVATION_LAYERS) or activation_of(operation) is not None


def is_add(operation: Any) -> bool:
    return type(operation) is layers.Add or (
        is_keras_op(operation) and type(operation).__name__ == "Add"
    )


def is_keras_op(operation: Any) -> bool:
    return not isinstance(operation, keras.Layer) and type(operation).__module__.startswith(
        "keras."
    )


def _stock_class(layer: Any) -> Any:
    return next((kind for kind in type(layer).__mro__ if kind in _STOCK), None)


def over_last_axes(layer: keras.Layer) -> bool:
    axes = list(layer.axis)
    shape = (layer.get_build_config() or {}).get("input_shape")
    rank = len(shape) if shape else 0
    return [a - rank if a >= 0 and rank else a for a in axes] == list(range(-len(axes), 0))
