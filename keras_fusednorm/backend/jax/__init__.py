"""JAX: kernels through XLA's foreign function interface, gradients by a linear primitive."""

import contextlib
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import keras

from keras_fusednorm.backend import cpus, library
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
    callers,
    once_for_a_call,
)
from keras_fusednorm.backend.jax import autodiff, lowering, notes, serving
from keras_fusednorm.backend.notes import Notes, OnShown

_TARGET = "fusednorm"
# These read the trace itself. Any other export finds plain ops when the trace is lowered.
_EXPORTERS = ("jax.experimental.jax2tf", "keras.src.export", "jax2onnx")


class Jax(Backend):
    why_only_stock = None
    has_xla = True
    generator, refuses_unknown_labels = "threefry", False
    masked_step_gives_state = leaky_relu_is_open_at_zero = True

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Function] = {}
        if not library.WHY_MISSING:  # For the CPU alone: no kernel can be handed a device's memory.
            handler = jax.ffi.pycapsule(library.get().functions.fusednorm_xla_handler)
            jax.ffi.register_ffi_target(_TARGET, handler, platform="cpu")

    def site(self, x: Tensor | None = None) -> Site:
        if x is not None and not isinstance(x, jax.core.Tracer):
            devices = x.devices()
            return Site(any(d.platform != "cpu" for d in devices), sharded=len(devices) > 1)
        default = jax.config.jax_default_device
        platform = getattr(default, "platform", default) or jax.default_backend()
        distribution, mesh = keras.distribution.distribution(), jax.sharding.get_abstract_mesh()
        has_free_size = x is not None and not all(isinstance(size, int) for size in x.shape)
        exporting = has_free_size or once_for_a_call("exporting", _is_exporting)
        return Site(
            on_gpu=platform != "cpu",
            plain=exporting or bool(mesh.manual_axes or mesh.explicit_axes),
            sharded=mesh.size > 1
            or bool(distribution and distribution.device_mesh.devices.size > 1),
        )

    def max_pool_of_nan(self, size: Sequence[int], strides: Sequence[int], dtype: str) -> float:
        """XLA has several kernels for it, which differ in this."""
        return self.tried_max_pool_of_nan(tuple(size), tuple(strides), dtype)

    def why_no_gradients(self) -> str | None:
        return None

    def why_no_kernels(self) -> str | None:
        return library.WHY_MISSING

    def differentiable(self, rule: CustomGradient, inputs: Tensors) -> Tensors:
        return autodiff.differentiable(rule, inputs)

    def notes(self, model: keras.Layer, on_shown: OnShown, wanted: bool | None) -> Notes:
        return notes.for_call(model, on_shown, wanted)

    def run_pass(self, work: Pass, inputs: Tensors, is_asked_for: bool) -> Tensors:
        return lowering.run(work, inputs, (library.instruction_set(), self.threads()))

    def call_kernel(
        self,
        name: str,
        inputs: Tensors,
        outputs: Mapping[str, Spec],
        settings: Mapping[str, float],
        lines: str = "",
    ) -> Tensors:
        shapes = [jax.ShapeDtypeStruct(*spec) for spec in outputs.values()]
        signature = library.signature(name, inputs, outputs, settings, self.threads()) + lines
        # The optimizer's kernel names each result as the input whose memory it can take.
        places = {key: index for index, key in enumerate(inputs)} if name == "update" else {}
        aliases = {places[key]: index for index, key in enumerate(outputs) if key in places}
        call = jax.ffi.ffi_call(
            _TARGET, shapes, vmap_method="sequential", input_output_aliases=aliases
        )
        return dict(zip(outputs, call(*inputs.values(), signature=signature)))

    def shortcut(self, fast: Positional, stepwise: Positional, inputs: Sequence[Tensor]) -> Any:
        return autodiff.shortcut(fast, stepwise, inputs)

    def hold(self, variable: keras.Variable, value: Tensor) -> None:
        serving.hold(variable, value)

    def model_methods(self) -> Mapping[str, Callable[[keras.Model], Callable[..., Any]]]:
        return {"predict_on_batch": serving.predict_on_batch}

    def random_settings(self) -> Hashable:
        names = ("jax_default_prng_impl", "jax_threefry_partitionable", "jax_enable_x64")
        return tuple(getattr(jax.config, name, None) for name in names)

    def look_up(self, table: keras.Variable, ids: Tensor, notes: dict[int, Any]) -> Tensor:
        shape = table.shape

        def forward(values: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
            return keras.ops.take(values, ids, axis=0), ids

        def backward(ids: Tensor, dy: Tensor) -> tuple[Tensor, None]:
            indices, rows = ids.reshape(-1), dy.reshape(-1, shape[1])
            dense = jax.numpy.zeros(shape, dy.dtype).at[indices].add(rows)  # Unread, XLA drops it.
            notes[id(dense)] = dense, (indices, rows)
            return dense, None

        function = jax.custom_vjp(lambda values, ids: forward(values, ids)[0])
        function.defvjp(forward, backward)
        return function(table.value, ids)

    def as_rows(self, gradient: Any, notes: Mapping[int, Any]) -> tuple[Tensor, Tensor] | None:
        return notes[id(gradient)][1] if id(gradient) in notes else None

    def threads(self) -> int:
        return min(_xla_threads(), cpus.available())

    def compiled(self, key: Hashable, function: Function, inputs: Tensors) -> Tensors | None:
        if key not in self._compiled:
            self._compiled[key] = jax.jit(function)
        return self._compiled[key](inputs)

    def stored(self, tensor: Tensor) -> Tensor:
        return jax.lax.optimization_barrier(tensor) if jax.default_backend() == "cpu" else tensor

    def scan(
        self, step: Callable[[list[Tensor], list[Tensor]], list[Tensor]], states: Any, xs: Any
    ) -> tuple[Tensor, list[Tensor]]:
        # XLA's loop copies all that each step saves. For a few large steps that costs a third more.
        sizes = (xs[0].shape[0], *states[0].shape)
        if all(isinstance(n, int) for n in sizes) and sizes[0] <= 32 and states[0].size >= 1 << 15:
            return super().scan(step, states, xs)

        def body(states: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            states = step(states, slices)
            return states, states[0]

        states, outputs = jax.lax.scan(body, states, xs)
        return outputs, states

    def pull_back(self, function: Callable[..., Any], inputs: Sequence[Tensor], dys: Any) -> Any:
        return list(jax.vjp(function, *inputs)[1](dys))

    def replicas(self) -> int:
        """Under `jit` a batch is whole, however it is sharded."""
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise NotImplementedError(
                "`synchronized=True` does not know which axis of a `shard_map` or a `pmap` holds "
                "the batch. Shard under `jax.jit`, or with `keras.distribution.DataParallel`."
            )
        return 1

    def is_dense(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()


def _xla_threads() -> int:
    """XLA takes its limit from the environment alone."""
    if "--xla_cpu_multi_thread_eigen=false" in os.environ.get("XLA_FLAGS", "").lower():
        return 1
    limit = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC", "")
    return max(int(limit), 1) if limit.isdigit() else cpus.available()


def _is_exporting() -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(_EXPORTERS) for frame in callers())
