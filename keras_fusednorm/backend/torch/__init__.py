"""PyTorch: kernels on raw pointers, gradients by an autograd function."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import torch

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm._private import private
from keras_fusednorm.backend import holds, library
from keras_fusednorm.backend.base import (
    Backend,
    CustomGradient,
    Positional,
    Site,
    Spec,
    Tensor,
    Tensors,
)
from keras_fusednorm.backend.notes import Notes, OnShown
from keras_fusednorm.backend.torch import autodiff, kernels, lazy, notes, plain, vendor

_DEFAULT_DEVICE = private("keras.src.backend.torch", "core.DEFAULT_DEVICE", "A packed layer") or (
    private("keras.src.backend.torch.ops.core", "DEFAULT_DEVICE", "A packed layer")
)
_has_global_hook = private("torch.nn.modules.module", "_has_any_global_hook", "A chain")
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # New in PyTorch 2.7.
_KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
# The first releases of Keras that pad these on PyTorch as they do on the other back ends.
_PADS_ALIKE_SINCE = {"transposed": (3, 15), "average": (3, 16)}


class Torch(Backend):
    why_only_stock = None
    vendor_kernels = ("batch_norm", "group_norm", "layer_norm", "rms_norm", "lstm", "gru", "rnn")
    vendor = vendor
    keeps_every_input = writes_variables = True
    label_of_no_class = -100

    def site(self, x: Tensor | None = None) -> Site:
        if x is None:
            x = keras.ops.zeros(())
        x = notes.plain(x)
        exporting = _is_exporting() or torch.jit.is_tracing()
        return Site(on_gpu=not x.is_cpu, plain=exporting or not plain.are_plain(x))

    def pads_same_differently(self, op: str) -> bool:
        return _PADS_ALIKE_SINCE[op] > _KERAS

    def unrolls_loops(self) -> bool:
        return bool(torch.jit.is_tracing())

    def uses_half_instructions(self) -> bool:
        return True

    def why_no_gradients(self) -> str | None:
        return plain.MISSING

    def why_no_kernels(self) -> str | None:
        return plain.MISSING or library.WHY_MISSING

    def differentiable(self, rule: CustomGradient, inputs: Tensors) -> Tensors:
        return autodiff.differentiable(rule, {name: notes.plain(t) for name, t in inputs.items()})

    def differentiable_later(self, rule: CustomGradient, inputs: Tensors) -> Tensor:
        return autodiff.differentiable_later(rule, inputs)

    def notes(self, model: keras.Layer, on_shown: OnShown, wanted: bool | None) -> Notes:
        return notes.for_call(on_shown, wanted)

    def is_tracing_python(self) -> bool:
        return bool(torch.compiler.is_compiling())

    def watches_every_layer(self) -> bool:
        return not _has_global_hook or bool(_has_global_hook())

    def call_kernel(
        self,
        name: str,
        inputs: Tensors,
        outputs: Mapping[str, Spec],
        settings: Mapping[str, float],
        lines: str = "",
    ) -> Tensors:
        if lines or not outputs:  # `shortcut` or `update_variables` has looked at these tensors.
            return kernels.run(name, inputs, outputs, settings, lines)
        return kernels.call(name, inputs, outputs, settings)

    def shortcut(self, fast: Positional, stepwise: Positional, inputs: Sequence[Tensor]) -> Any:
        has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if has_gradient or torch.compiler.is_compiling() or not plain.are_plain(*inputs):
            return stepwise(*inputs)
        return fast(*inputs)

    def hold(self, variable: keras.Variable, value: Tensor) -> None:
        holds.hold(variable, kernels.address_of(value), lambda: lazy.guard(value))

    def stored_values(self, variables: Sequence[keras.Variable]) -> list[Tensor] | None:
        return internals.stored_values(variables)

    def threads(self) -> int:
        return kernels.threads()

    def pull_back(self, function: Callable[..., Any], inputs: Sequence[Tensor], dys: Any) -> Any:
        return autodiff.pull_back(function, [x.detach() for x in inputs], dys)

    def replicas(self) -> int:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_world_size() if distributed else 1

    def replica(self) -> Tensor:
        return torch.distributed.get_rank()

    def sum_over_replicas(self, values: Tensor) -> Tensor:
        return values if values.is_meta else autodiff.SumOverReplicas.apply(values)

    def is_dense(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def kept(self, shape: Sequence[Any], dtype: str, rate: float, seed: Any) -> Tensor:
        like = keras.ops.zeros((), "bool")
        if not self.dropout_multiplies(seed) or not like.is_cpu:
            return super().kept(shape, dtype, rate, seed)
        return like.new_empty(shape).bernoulli_(1 - rate)  # As `torch.dropout` draws them.

    def dropout_multiplies(self, seed: Any) -> bool:
        """Keras hands a dropout without a seed of its own to `torch.dropout`."""
        return internals.is_unseeded(seed)

    def can_update(self, variables: Sequence[keras.Variable]) -> bool:
        values = internals.stored_values(variables)
        if values is None or torch.compiler.is_compiling() or not plain.are_plain(*values):
            return False
        return all(value.is_cpu and value.is_contiguous() for value in values)

    def update_variables(
        self,
        state: Mapping[str, keras.Variable],
        given: Tensors,
        settings: Mapping[str, float],
        by_stock: Callable[[], None],
    ) -> None:
        values = internals.stored_values(list(state.values())) or []
        if not plain.are_plain(*given.values()):
            return by_stock()
        for value in values:
            value.data_ptr()  # A tensor that shares its memory with a lazy clone now gets its own.
        torch.autograd.graph.increment_version(values)
        self.call_kernel("update", dict(zip(state, values)) | given, {}, settings)

    def look_up(self, table: keras.Variable, ids: Tensor, notes: dict[int, Any]) -> Tensor:
        values = notes[id(table)] = table.value
        ids = torch.where(ids < 0, ids + len(values), ids)
        is_sparse = values.is_cpu and values.is_leaf and not values._backward_hooks
        return torch.nn.functional.embedding(ids.long(), values, sparse=is_sparse)

    def as_rows(self, gradient: Any, notes: Mapping[int, Any]) -> tuple[Tensor, Tensor] | None:
        is_rows = gradient.is_sparse and gradient.sparse_dim() == 1
        return (gradient._indices()[0], gradient._values()) if is_rows else None

    def forget_rows(self, notes: Mapping[int, Any]) -> None:
        for values in notes.values():
            if values.is_leaf and values.grad is not None and values.grad.is_sparse:
                values.grad = lazy.Lazy(
                    lazy.Cell(values.grad.to_dense), values, is_handed_out=False
                )

    def densified(self, gradient: Any) -> Any:
        return gradient.to_dense() if gradient.is_sparse else gradient

    def changes_of(self, x: Tensor) -> int:
        return 0 if x.is_inference() else int(x._version)

    def is_contiguous(self, x: Tensor) -> bool:
        return bool(x.is_contiguous())

    def dtype_name(self, dtype: Any) -> str:
        return "float32" if dtype is torch.float32 else super().dtype_name(dtype)

    def real(self, x: Tensor) -> Any:
        return torch.float64 if x.dtype == torch.float64 else torch.float32

    def widest_float(self) -> str:
        return "float32" if torch.backends.mps.is_available() else super().widest_float()

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        inferring_shapes = keras.ops.zeros(()).is_meta
        return keras.device(_DEFAULT_DEVICE) if inferring_shapes else contextlib.nullcontext()
