"""Notes on lazy tensors, and the way round for a gradient at one that was read through."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from keras_fusednorm._private import private
from keras_fusednorm.backend.base import Tensor
from keras_fusednorm.backend.notes import Notes, OnShown, Shown
from keras_fusednorm.backend.torch import autodiff
from keras_fusednorm.backend.torch.lazy import Lazy, Watch, snapshot
from keras_fusednorm.backend.torch.plain import are_plain

_saved_tensor_hooks = private("torch._C", "_autograd._top_saved_tensors_default_hooks", "Speed")
_SHOWN = {
    **dict.fromkeys((torch.relu, torch.Tensor.relu, functional.relu), "Relu"),
    **dict.fromkeys(
        (torch.add, torch.Tensor.add, torch.Tensor.__add__, torch.Tensor.__radd__), "Add"
    ),
    functional.relu6: "Relu6",
    functional.leaky_relu: "LeakyRelu",
    functional.silu: "Silu",
    functional.hardswish: "HardSilu",
}


def for_call(on_shown: OnShown, wanted: bool | None) -> Notes:
    return Notes() if wanted is False or torch.compiler.is_compiling() else _Notes(on_shown)


class _Notes(Notes):
    def __init__(self, on_shown: OnShown) -> None:
        self._on_shown: OnShown | None = on_shown
        self._thread = threading.get_ident()
        self._notes = WeakIdKeyDictionary()

    def is_open(self, tensor: Tensor) -> bool:
        # In inference mode nothing counts the changes to a tensor.
        if torch.is_inference_mode_enabled() or tensor.is_inference() or _may_be_recomputed():
            return False
        return tensor.is_meta or are_plain(tensor)

    def attach(self, tensor: Tensor, note: Any, sources: Sequence[Tensor]) -> None:
        if any(source.is_inference() for source in sources):
            return
        if isinstance(tensor, Lazy):
            tensor.listener = self._listen
        self._notes[tensor] = note, sources, _state(tensor, sources)

    def read(self, tensor: Tensor) -> Any:
        if not self._notes or (found := self._notes.get(tensor)) is None:
            return None
        note, sources, state = found
        is_void = isinstance(tensor, Lazy) and not self.is_unread(tensor)
        return None if is_void or _may_be_recomputed() or state != _state(tensor, sources) else note

    def is_unread(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Lazy) and tensor.cell.is_empty and not tensor.watch.was_asked

    def plain(self, tensor: Tensor) -> Tensor:
        return plain(tensor)

    def with_detour(
        self, y: Tensor, stepwise: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> Tensor:
        if not y.requires_grad:
            return y
        trail = tuple(w for x in inputs if isinstance(x, Lazy) for w in (*x.trail, x.watch))
        y = _Detour.apply(stepwise, trail, y, *map(_kept, inputs))
        if isinstance(y, Lazy):
            y.trail = trail
        return y

    def close(self) -> None:
        self._on_shown = None
        self._notes.clear()

    def _listen(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        if function is torch.empty_like and args[0].is_meta and not kwargs.get("dtype"):
            return args[0]  # This is how Keras converts a placeholder, which has no value to lose.
        name = _SHOWN.get(function)
        if name is None or self._on_shown is None or threading.get_ident() != self._thread:
            return None
        options = {key: value for key, value in kwargs.items() if value is not False}
        slope = options.pop("negative_slope", 0.01) if name == "LeakyRelu" else 0.0
        if options or len(args) != 1 + (name == "Add") or not are_plain():
            return None
        return self._on_shown(Shown(name, function, slope), args)


def plain(tensor: Tensor) -> Tensor:
    return tensor.plain() if isinstance(tensor, Lazy) else tensor


def _may_be_recomputed() -> bool:
    """Checkpointing runs a function again when its notes are gone, and expects the same ops."""
    return not _saved_tensor_hooks or _saved_tensor_hooks(False) is not None


def _kept(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Lazy):
        return tensor.twin()
    return tensor if isinstance(tensor, torch.nn.Parameter) else snapshot(tensor)


def _state(tensor: Tensor, sources: Sequence[Tensor]) -> tuple[Any, ...]:
    watched = sources if isinstance(tensor, Lazy) else [tensor, *sources]
    return torch.is_grad_enabled(), *(each._version for each in watched)


class _Detour(torch.autograd.Function):
    """Sends the gradient through the fused op, unless a tensor that it skipped is still wanted."""

    @staticmethod
    def forward(
        ctx: Any, stepwise: Any, trail: tuple[Watch, ...], y: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.stepwise, ctx.trail = stepwise, trail
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return Lazy(y.cell, y) if isinstance(y, Lazy) else y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None or not any(watch.is_wanted for watch in ctx.trail):
            return None, None, dy, *[None] * (len(ctx.needs_input_grad) - 3)
        inputs = [*map(plain, ctx.saved_tensors)]
        gradients = autodiff.pull_back(lambda *xs: [ctx.stepwise(*xs)], inputs, [dy])
        return None, None, None, *gradients
