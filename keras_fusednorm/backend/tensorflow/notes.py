"""When a TensorFlow graph may read through a tensor, and which of its own ops it shows.

A tape that is asked about a tensor which was read through finds no path to it. So notes are kept
only inside Keras's own steps, whose tape is asked about weights alone, or under `kf.kernels()`.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_fusednorm._private import private
from keras_fusednorm.backend.base import Tensor
from keras_fusednorm.backend.notes import Notes, NotesInGraph, Shown
from keras_fusednorm.backend.tensorflow import tracing

# It gives 0 if no tape watches any of the tensors, 1 if one does, and 2 for more.
_count_tapes = private("tensorflow.python.ops.gradients_util", "PossibleTapeGradientTypes", "Speed")
_SHOWN = {
    "Relu": Shown("Relu", tf.nn.relu),
    "Relu6": Shown("Relu6", tf.nn.relu6),
    "LeakyRelu": Shown("LeakyRelu", tf.nn.leaky_relu),
    "AddV2": Shown("Add", tf.add),
}


def for_call(model: keras.Layer, wanted: bool | None) -> Notes:
    if tf.executing_eagerly() or tracing.MISSING or not _count_tapes or wanted is False:
        return Notes()
    return _Notes(model) if wanted or tracing.in_stock_step() else Notes()


class _Notes(NotesInGraph):
    looks_back = True

    def __init__(self, model: keras.Layer) -> None:
        super().__init__()
        self._graph = tf.compat.v1.get_default_graph()
        # Only a tape from outside the model's call can watch this.
        weights = model.trainable_variables[:1] if tracing.recording_gradients() else []
        self._witness = [tf.convert_to_tensor(weight.value) for weight in weights]
        self._tapes = _count_tapes(self._witness)

    def is_open(self, tensor: Tensor) -> bool:
        is_here = tf.compat.v1.get_default_graph() is self._graph and tf.is_symbolic_tensor(tensor)
        return is_here and self._tapes == _count_tapes([tensor, *self._witness]) < 2

    def made_by(self, tensor: Tensor) -> tuple[Shown, Sequence[Tensor]] | None:
        if not tf.is_symbolic_tensor(tensor) or tensor.graph is not self._graph:
            return None
        op = tensor.op
        function, operands = _SHOWN.get(op.type), list(op.inputs)
        if op.type == "IdentityN" and (x := _silu_input(tensor)) is not None:
            function, operands = Shown("Silu", tf.nn.silu), [x]
        # The op may have been made where the tape did not see it, or under a gradient of its own.
        if function is None or not self.is_open(tensor) or _is_detached(tensor, operands):
            return None
        slope = op.get_attr("alpha") if function.name == "LeakyRelu" else 0.0
        return function._replace(negative_slope=slope), operands


def _is_detached(result: Tensor, operands: Sequence[Tensor]) -> bool:
    return _count_tapes([result]) != _count_tapes(list(operands))


def _silu_input(tensor: Tensor) -> Tensor | None:
    """`tf.nn.silu` is x * sigmoid(1 * x), inside a custom gradient that is given x and the 1."""
    inputs = list(tensor.op.inputs)
    if len(inputs) != 3 or tensor.value_index or tf.get_static_value(inputs[2]) != 1:
        return None
    result, x, _ = inputs
    product = result.op.inputs[0].op if result.op.type == "Identity" else result.op
    if product.type != "Mul" or product.inputs[0] is not x:
        return None
    sigmoid = product.inputs[1].op
    scaled = sigmoid.inputs[0].op if sigmoid.type == "Sigmoid" else None
    is_silu = (
        scaled is not None
        and scaled.type == "Mul"
        and set(map(id, scaled.inputs)) == set(map(id, inputs[1:]))
    )
    return x if is_silu else None
