"""Tensors that have a true place in autograd's graph, but no value until something reads them."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from keras_fusednorm._private import private
from keras_fusednorm.backend.base import Tensor

_count_references = private("torch._C", "_storage_Use_Count", "Speed")
_T = torch.Tensor
# These read no value.
_METADATA = {
    _T.shape.__get__, _T.dtype.__get__, _T.device.__get__, _T.ndim.__get__, _T.is_cpu.__get__,
    _T.is_meta.__get__, _T.requires_grad.__get__, _T.layout.__get__, _T.is_sparse.__get__,
    _T.size, _T.dim, _T.numel, _T.is_floating_point, _T.to,
}  # fmt: skip
# These are about the tensor's own place in the graph.
_AUTOGRAD = {
    _T.grad.__get__, _T.grad_fn.__get__, _T.retains_grad.__get__, _T.retain_grad, _T.register_hook,
    _T.backward, torch.autograd.grad, torch.autograd.backward,
}  # fmt: skip
# Native code asks one of these before it reads a tensor's memory by itself, as DLPack does.
_LAYOUT = {
    "stride", "sym_stride", "is_contiguous", "sym_is_contiguous", "is_strides_like_format",
    "is_non_overlapping_and_dense",
}  # fmt: skip


class Cell:
    """A value that is computed once, when it is first asked for."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._compute: Callable[[], Tensor] | None = compute
        self._value: Tensor = None

    @property
    def is_empty(self) -> bool:
        return self._compute is not None

    def value(self) -> Tensor:
        if self._compute is not None:
            with torch.no_grad():
                self._value, self._compute = self._compute(), None
        return self._value


@dataclasses.dataclass
class Watch:
    """Tells, during the backward pass, whether anybody could want one tensor's gradient."""

    tensor: weakref.ref[Any]
    was_asked: bool = False

    @property
    def is_wanted(self) -> bool:
        return self.was_asked or self.tensor() is not None


class Lazy(torch.Tensor):
    cell: Cell
    watch: Watch
    trail: tuple[Watch, ...] = ()  # The tensors that were read through to make this one.
    # Is offered each function that is called on it, and may answer without reading it.
    listener: Callable[[Any, Sequence[Any], dict[str, Any]], Tensor | None] | None = None
    _plain: Tensor = None
    _memory: Tensor = None  # Its own, which stays unwritten unless native code comes to read it.

    @staticmethod
    def __new__(cls: Any, cell: Cell, like: Tensor, is_handed_out: bool = True) -> Any:
        if is_handed_out:
            memory = torch.empty(like.shape, dtype=like.dtype, device=like.device)
            lazy = _T._make_subclass(cls, memory, False, dispatch_sizes_strides_policy="strides")
            lazy._memory = memory.data
        else:
            lazy = _T._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        lazy.cell, lazy.watch = cell, Watch(weakref.ref(lazy))
        return lazy

    def __init__(self, cell: Cell, like: Tensor, is_handed_out: bool = True) -> None:
        pass

    def plain(self) -> Tensor:
        """From now on this ordinary tensor stands for it, and takes any change in place."""
        with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
            # An autograd function that returns this tensor gives it a history only afterwards.
            if self._plain is None or self.requires_grad > self._plain.requires_grad:
                self._plain = _Same.apply(self, False)
        return self._plain

    def twin(self) -> Tensor:
        """Its gradient goes through this tensor's node, but it does not keep this tensor alive."""
        return _Same.apply(self, True)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA:
            choose = Lazy._current
        elif function in _AUTOGRAD:
            choose = Lazy._in_graph
        else:
            choose = Lazy.plain
            listener = next((x.listener for x in args if isinstance(x, Lazy) and x.listener), None)
            if listener and (answer := listener(function, args, kwargs)) is not None:
                return answer
        args, kwargs = _pytree.tree_map_only(Lazy, choose, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For callers below Python, such as TorchScript."""
        if function.overloadpacket.__name__ in _LAYOUT:
            args[0]._move_into_memory()
        args, kwargs = _pytree.tree_map_only(Lazy, lambda x: x.cell.value(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def _move_into_memory(self) -> None:
        """From now on its value lies where native code looks for it, and may be changed there."""
        value = self.cell.value()
        if self._memory is not None:
            memory, self._memory = self._memory.copy_(value.detach()), None
            value.data = memory
            if self._plain is not None:
                self._plain.data = memory

    def _current(self) -> Tensor:
        return self if self._plain is None else self._plain

    def _in_graph(self) -> Tensor:
        """Every path goes through its own node, unless its plain form has a history of its own."""
        self.watch.was_asked = True
        with torch._C.DisableTorchFunctionSubclass():
            is_own = self.requires_grad and (self._plain is None or not self._plain._version)
        return self if is_own else self.plain()


class _Same(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: Lazy, stays_lazy: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        if stays_lazy:
            return Lazy(lazy.cell, lazy, is_handed_out=False)
        return lazy.cell.value().detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


def snapshot(tensor: Tensor) -> Tensor:
    """The same value, whatever is done to the original. A large one is copied only if need be."""
    if torch.compiler.is_compiling():
        return tensor.clone()
    is_shareable = tensor.dim() > 1 and tensor.is_cpu and not tensor.is_shared()
    # NumPy may hold the address of memory that cannot be resized.
    if is_shareable and tensor.untyped_storage().resizable() and hasattr(tensor, "const_data_ptr"):
        return tensor._lazy_clone()
    return tensor.clone()


def guard(tensor: Tensor) -> Tensor | None:
    """While it lives, a change to the tensor moves the tensor's memory. None if one might not."""
    storage = tensor.untyped_storage()
    # Any other reference may be NumPy's or DLPack's, which have the bare address.
    is_alone = _count_references and _count_references(storage._cdata) <= 2
    if not is_alone or tensor.is_shared() or not hasattr(tensor, "const_data_ptr"):
        return None
    try:
        return tensor.detach()._lazy_clone()
    except RuntimeError:  # The memory is not PyTorch's own.
        return None
