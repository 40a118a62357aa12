"""What TensorFlow is doing around the current call. It has no public way to ask."""

import inspect
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from types import FrameType

import tensorflow as tf

from keras_fusednorm._private import private
from keras_fusednorm.backend.base import Site, Tensor, callers, once_for_a_call

_FEATURE = "A fused gradient"
_RECORD, _FORWARD_MODE = (
    "tensorflow.python.eager.record",
    "tensorflow.python.eager.forwardprop_util",
)

recording_gradients = private(_RECORD, "could_possibly_record", _FEATURE)
# Hides ops from every gradient tape and forward accumulator.
stop_recording = private(_RECORD, "stop_recording", _FEATURE)
# While forward mode works out a tangent, a tape opened meanwhile would record nothing.
let_new_tapes_record = private(_FORWARD_MODE, "push_forwardprop_state", _FEATURE)
_pack_tangents = private(_FORWARD_MODE, "pack_tangents", _FEATURE)
_in_xla = private("tensorflow.python.ops.control_flow_util", "GraphOrParentsInXlaContext", _FEATURE)
_saving = private("tensorflow.python.saved_model.save_context", "in_save_context", _FEATURE)
_PFOR = private(
    "tensorflow.python.ops.parallel_for.control_flow_ops", "_pfor_impl.__code__", _FEATURE
)
_TRAINER = private("keras.src.backend.tensorflow.trainer", "__name__", _FEATURE)

_HOOKS = (recording_gradients, stop_recording, let_new_tapes_record, _pack_tangents)
MISSING = next((h.reason for h in (*_HOOKS, _in_xla, _saving, _PFOR, _TRAINER) if not h), None)

_of_keras_steps: MutableMapping[tf.Graph, bool] = weakref.WeakKeyDictionary()

# These only make things faster.
xla_barrier = private("tensorflow.compiler.tf2xla.python.xla", "optimization_barrier", "Speed")
uses_onednn = private("tensorflow.python.util._pywrap_util_port", "IsMklEnabled", "Speed")


def site(x: Tensor | None) -> Site:
    if MISSING or tf.executing_eagerly():
        return Site(on_gpu())
    # Exporters trace an ordinary `tf.function` before they say what it is for. So any graph may be
    # an export, unless a tape is watching it, or replicas run it, or it is one of Keras's steps.
    private_use = recording_gradients() or in_replica() or in_keras_step()
    return Site(on_gpu(), compiling_with_xla(), bool(_saving()), not private_use)


def on_gpu() -> bool:
    """Whether an op made now would run on an accelerator. A scope of `tf.device` has its say."""
    if all(device.device_type == "CPU" for device in tf.config.list_logical_devices()):
        return False
    return tf.DeviceSpec.from_string(tf.identity(0.0).device).device_type != "CPU"


def compiling_with_xla() -> bool:
    return not tf.executing_eagerly() and bool(_in_xla(tf.compat.v1.get_default_graph()))


def tapes_are_stopped() -> bool:
    with tf.GradientTape():
        return bool(recording_gradients) and not recording_gradients()


def in_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


def ignores_custom_gradients(tensors: Sequence[Tensor]) -> bool:
    """Vectorization drops them; and in a graph, forward mode takes their tangents for zero."""
    return vectorizing() or bool(_pack_tangents(list(tensors))[1])


def vectorizing() -> bool:
    """Whether `tf.vectorized_map` or `tape.jacobian` will rewrite the ops made now."""
    if tf.executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    # A layer may vectorize a part of its call. That part is made in the same graph, in this scope.
    key = "vectorizing", id(graph), graph.get_name_scope().rpartition("loop_body")[0:2]
    return once_for_a_call(key, lambda: any(frame.f_code is _PFOR for frame in callers()))


def in_keras_step() -> bool:
    """The trainer's inner functions are what it traces. `fit` itself may call an exporter."""
    graph = tf.compat.v1.get_default_graph()
    if graph not in _of_keras_steps:
        _of_keras_steps[graph] = any(f.f_code.co_flags & inspect.CO_NESTED for f in _in_trainer())
    return _of_keras_steps[graph]


def in_stock_step() -> bool:
    """Whether the step is Keras's own, and not one that a subclass has written."""
    steps = ("train_step", "test_step", "predict_step")
    return any(frame.f_code.co_name in steps for frame in _in_trainer())


def _in_trainer() -> Iterator[FrameType]:
    return (frame for frame in callers() if frame.f_globals.get("__name__") == _TRAINER)
