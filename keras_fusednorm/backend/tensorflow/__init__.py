"""TensorFlow: kernels as ops on its C API, gradients by `tf.custom_gradient`."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm._private import private
from keras_fusednorm.backend import cpus, holds, library
from keras_fusednorm.backend.base import (
    Backend,
    CustomGradient,
    Function,
    Pass,
    Positional,
    Site,
    Spec,
    Tensor,
    Tensors,
)
from keras_fusednorm.backend.notes import Notes, OnShown
from keras_fusednorm.backend.tensorflow import (
    alternatives,
    autodiff,
    checkpoints,
    notes,
    optimizers,
    restores,
    tracing,
    vendor,
)

# XLA compiles once per shape and frees nothing. Past this many shapes for one pass, eager calls run
# its formulas uncompiled, so that memory stays bounded.
MAX_SHAPES = 16

_apply_op = private("tensorflow.python.framework.op_def_library", "apply_op", "A native kernel")
_execute = private("tensorflow.python.eager.execute", "execute", "A native kernel")
_context = private("tensorflow.python.eager.context", "context", "A native kernel")


class TensorFlow(Backend):
    why_only_stock = None
    has_xla = jit_excludes_kernels = shows_ops_afterwards = True
    vendor_kernels = ("batch_norm",)
    vendor = vendor
    boolean, generator = tf.bool, "philox"
    writes_variables = has_row_gradients = assumes_whole_targets = True

    def __init__(self) -> None:
        self._compiled: dict[Any, dict[Any, Function]] = collections.defaultdict(dict)
        # Registering ops is not safe while another thread traces, so it is done on import.
        self._why_no_kernels = (
            tracing.MISSING
            or next((hook.reason for hook in (_apply_op, _execute, _context) if not hook), None)
            or library.WHY_MISSING
            or library.get().functions.fusednorm_register_with_tensorflow().decode()
            or None
        )

    def site(self, x: Tensor | None = None) -> Site:
        return tracing.site(x)

    def max_pool_of_nan(self, size: Sequence[int], strides: Sequence[int], dtype: str) -> float:
        if len(size) == 3:  # Which kernel takes volumes depends on oneDNN.
            return self.tried_max_pool_of_nan(tuple(size), tuple(strides), dtype)
        return float(tf.as_dtype(dtype).min)

    def uses_half_instructions(self) -> bool:
        return tracing.uses_onednn()

    def why_no_gradients(self) -> str | None:
        return tracing.MISSING

    def why_no_kernels(self) -> str | None:
        return self._why_no_kernels

    def differentiable(self, rule: CustomGradient, inputs: Tensors) -> Tensors:
        return autodiff.differentiable(rule, inputs)

    def notes(self, model: keras.Layer, on_shown: OnShown, wanted: bool | None) -> Notes:
        return notes.for_call(model, wanted)

    def run_pass(self, work: Pass, inputs: Tensors, is_asked_for: bool) -> Tensors:
        # Keras traces its steps again whenever it compiles them differently.
        if tf.executing_eagerly() or is_asked_for or tracing.in_keras_step():
            return work.by_kernel(inputs)
        return alternatives.run(work, inputs, (library.instruction_set(), self.threads()))

    def call_kernel(
        self,
        name: str,
        inputs: Tensors,
        outputs: Mapping[str, Spec],
        settings: Mapping[str, float],
        lines: str = "",
    ) -> Tensors:
        op, tensors = f"Fusednorm{name.title().replace('_', '')}", list(inputs.values())
        if lines:
            settings = {**settings, "in_graph": not tf.executing_eagerly()}
        signature = library.signature(name, inputs, outputs, settings, self.threads()) + lines
        dtypes = [spec.dtype for spec in outputs.values()]
        if tf.executing_eagerly():
            given, wanted = (
                [t.as_datatype_enum for t in ts] for ts in ((t.dtype for t in tensors), dtypes)
            )
            attributes = ("Tin", given, "Tout", wanted, "signature", signature.encode())
            results = _execute(op.encode(), len(dtypes), tensors, attributes, _context())
            return dict(zip(outputs, results or ()))
        results = _apply_op(op, inputs=tensors, Tout=dtypes, signature=signature)
        for index, spec in enumerate(outputs.values()):
            results[index].set_shape(spec.shape)
        return dict(zip(outputs, results)) if outputs else {}

    def shortcut(self, fast: Positional, stepwise: Positional, inputs: Sequence[Tensor]) -> Any:
        if tracing.recording_gradients() or tracing.ignores_custom_gradients(inputs):
            return stepwise(*inputs)
        if tf.executing_eagerly() or tracing.in_keras_step():
            return fast(*inputs)

        @tf.custom_gradient  # Any other graph may be differentiated later.
        def function(*given: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
            return list(fast(*given)), lambda *dys: self.pull_back(stepwise, given, list(dys))

        return function(*inputs)

    def hold(self, variable: keras.Variable, value: Tensor) -> None:
        """TensorFlow changes in place only what nobody else holds. A graph's op holds its own."""
        if tf.executing_eagerly():
            holds.hold(variable, np.asarray(memoryview(value)).ctypes.data, lambda: value)

    def after(self, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        if tf.executing_eagerly() or not tracing.in_keras_step():
            return contextlib.nullcontext()
        return tf.control_dependencies(tensors)

    def threads(self) -> int:
        from_environment = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
        limit = tf.config.threading.get_intra_op_parallelism_threads()
        limit = limit or (int(from_environment) if from_environment.isdigit() else 0)
        return min(limit, cpus.available()) if limit else cpus.available()

    def compiled(self, key: Hashable, function: Function, inputs: Tensors) -> Tensors | None:
        if tracing.compiling_with_xla():
            return function(inputs)
        x = next(iter(inputs.values()))
        shape = tuple(x.shape)
        by_shape = self._compiled[key, x.dtype, tuple(inputs), _parameter_shapes(inputs)]
        too_many = shape not in by_shape and len(by_shape) >= MAX_SHAPES and tf.executing_eagerly()
        if too_many or None in shape[1:]:  # Such a graph may be fed any number of shapes.
            return None
        if shape not in by_shape:
            by_shape[shape] = tf.function(function, jit_compile=True, autograph=False)
        return by_shape[shape](inputs)

    def stored(self, tensor: Tensor) -> Tensor:
        useful = tracing.xla_barrier and not tracing.on_gpu()
        return tracing.xla_barrier(tensor)[0] if useful else tensor

    def xla_row(self) -> int:
        return 1 if tracing.on_gpu() else 256

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        return tf.nn.bias_add(x, bias) if x.shape.rank > 1 else x + bias  # Faster than a broadcast.

    def with_sizes(self, x: Tensor, sizes: Mapping[int, int]) -> Tensor:
        shape = list(x.shape)
        for axis, size in sizes.items():
            shape[axis] = shape[axis] or size
        return x if shape == list(x.shape) else tf.ensure_shape(x, shape)

    def broadcast_together(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if a.shape.is_fully_defined() and b.shape.is_fully_defined():
            return super().broadcast_together(a, b)
        known = tf.broadcast_static_shape(a.shape, b.shape)
        shape = tf.broadcast_dynamic_shape(tf.shape(a), tf.shape(b))
        a, b = tf.broadcast_to(a, shape), tf.broadcast_to(b, shape)
        a.set_shape(known), b.set_shape(known)
        return a, b

    def broadcast_batches(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if a.shape[0] is not None and a.shape[0] == b.shape[0]:
            return a, b
        known = tf.broadcast_static_shape(a.shape[:1], b.shape[:1])
        batch = tf.broadcast_dynamic_shape(tf.shape(a)[:1], tf.shape(b)[:1])
        results = [tf.broadcast_to(x, tf.concat([batch, tf.shape(x)[1:]], 0)) for x in (a, b)]
        for result, x in zip(results, (a, b)):
            result.set_shape(known + x.shape[1:])
        return results[0], results[1]

    def kept(self, shape: Sequence[Any], dtype: str, rate: float, seed: Any) -> Tensor:
        if tf.is_tensor(seed):  # Keras has drawn it already.
            return tf.random.stateless_uniform(shape, _narrowed(seed), dtype=dtype) >= rate
        return keras.random.uniform(shape, dtype=dtype, seed=seed) >= rate

    def generator_state(self, seed: Tensor) -> Tensor:
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=_narrowed(seed))
        return tf.reshape(
            tf.concat([tf.bitcast(each, tf.int32) for each in (key, counter)], 0), [6]
        )

    def can_update(self, variables: Sequence[keras.Variable]) -> bool:
        return (
            library.get().functions.fusednorm_reaches_tensorflow_variables()
            and not (tf.distribute.has_strategy() or internals.is_stateless())
            and all(_is_on_a_cpu_alone(variable.value) for variable in variables)
        )

    def update_variables(
        self,
        state: Mapping[str, keras.Variable],
        given: Tensors,
        settings: Mapping[str, float],
        by_stock: Callable[[], None],
    ) -> None:
        def by_kernel() -> None:
            handles = {name: variable.value.handle for name, variable in state.items()}
            self.call_kernel("update", handles | given, {}, settings)

        if tf.executing_eagerly() or tracing.in_keras_step():
            return by_kernel()
        alternatives.run_for_effect(by_kernel, by_stock)

    def as_rows(self, gradient: Any, notes: Mapping[int, Any]) -> tuple[Tensor, Tensor] | None:
        return (
            (gradient.indices, gradient.values) if isinstance(gradient, tf.IndexedSlices) else None
        )

    def scan(
        self, step: Callable[[list[Tensor], list[Tensor]], list[Tensor]], states: Any, xs: Any
    ) -> tuple[Tensor, list[Tensor]]:
        if xs[0].shape[0] and tracing.vectorizing():  # A vectorized loop has no gradient.
            return super().scan(step, states, [tf.unstack(x) for x in xs])
        steps = tf.shape(xs[0])[0]
        slices = [tf.TensorArray(x.dtype, steps, element_shape=x.shape[1:]).unstack(x) for x in xs]

        def body(t: Tensor, outputs: tf.TensorArray, states: list[Tensor]) -> tuple[Any, ...]:
            updated = step(states, [array.read(t) for array in slices])
            updated = [tf.ensure_shape(new, old.shape) for new, old in zip(updated, states)]
            return t + 1, outputs.write(t, updated[0]), updated

        outputs = tf.TensorArray(states[0].dtype, steps, element_shape=states[0].shape)
        _, outputs, states = tf.while_loop(
            lambda t, *_: t < steps, body, (0, outputs, states), maximum_iterations=steps
        )
        return tf.ensure_shape(outputs.stack(), [xs[0].shape[0], *states[0].shape]), states

    def pull_back(self, function: Callable[..., Any], inputs: Sequence[Tensor], dys: Any) -> Any:
        def in_graph() -> Any:
            xs = [tf.identity(x) for x in inputs]
            gradients = tf.gradients(list(function(*xs)), xs, dys, unconnected_gradients="zero")
            return [tf.convert_to_tensor(dx) for dx in gradients]

        if not tf.executing_eagerly():
            return in_graph()
        if tracing.tapes_are_stopped():  # As they are inside a custom gradient.
            return tf.function(in_graph, autograph=False)()
        return autodiff.pull_back(function, inputs, dys, strict=False)

    def replicas(self) -> int:
        context = tf.distribute.get_replica_context()
        return context.num_replicas_in_sync if context else 1

    def replica(self) -> Tensor:
        return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)

    def sum_over_replicas(self, values: Tensor) -> Tensor:
        return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, values)

    def optimizer_sums_replicas(self) -> bool:
        return self.replicas() > 1

    def borrows_thread(self) -> bool:
        return type(threading.current_thread()).__module__.startswith("tensorflow.")

    def is_dense(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor)

    def as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, tf.IndexedSlices):
            return tf.convert_to_tensor(value)
        if hasattr(value, "read_value"):
            return value.read_value()
        return keras.ops.convert_to_tensor(value, sparse=False)

    def real(self, x: Tensor) -> Any:
        return tf.float64 if x.dtype == tf.float64 else tf.float32

    def widest_float(self) -> str:
        return "float64"

    def statistics_dtype(self, working: str) -> str:
        return "float64"

    def untraced(self, function: Callable[..., Any]) -> Any:
        return tf.autograph.experimental.do_not_convert(function)

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def beside(self, variable: keras.Variable) -> contextlib.AbstractContextManager[Any]:
        strategy = getattr(variable.value, "_distribute_strategy", None)
        return strategy.scope() if strategy else contextlib.nullcontext()

    def show_twin(
        self, layer: Any, twin: keras.Layer, weights: Mapping[str, Any]
    ) -> dict[str, Any]:
        return checkpoints.show_twin(layer, twin, weights)

    def showing_slots(
        self, optimizer: keras.Optimizer, trained: Sequence[keras.Variable], find: Callable[[], Any]
    ) -> contextlib.AbstractContextManager[Any]:
        return optimizers.TwinOptimizer(optimizer, trained, find).building()

    def guard_restore(self) -> None:
        restores.guard()

    def checkpoint_seed(self, buffer: keras.Variable, seed: keras.Variable) -> None:
        checkpoints.keep_seed(buffer, seed)


def _narrowed(seed: Tensor) -> Tensor:
    """As Keras hands a seed to TensorFlow."""
    return seed if seed.dtype == tf.int32 else tf.cast(seed % (tf.int32.max - 1), tf.int32)


def _is_on_a_cpu_alone(variable: Any) -> bool:
    # The second kind is made inside a trace, as the slots of an optimizer are in `fit`.
    kinds = "ResourceVariable", "UnliftedInitializerVariable"
    is_plain = type(variable).__name__ in kinds and not variable._distribute_strategy
    return is_plain and tf.DeviceSpec.from_string(variable.device).device_type == "CPU"


def _parameter_shapes(inputs: Tensors) -> tuple[Any, ...]:
    """So that layers of different widths do not use up each other's allowance of shapes."""
    return tuple(tensor.shape[0] for tensor in inputs.values() if tensor.shape.rank == 1)
