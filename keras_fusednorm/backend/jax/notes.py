"""Notes on JAX's tracers, and a trace that shows the ops which Python code calls on them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import keras

from keras_fusednorm._private import private
from keras_fusednorm.backend.base import Tensor
from keras_fusednorm.backend.notes import Notes, NotesInGraph, OnShown, Shown

# Newer releases of JAX have moved it.
_trace_state = private("jax.extend.core", "get_opaque_trace_state", "A chain") or private(
    "jax.core", "get_opaque_trace_state", "A chain"
)
_take_trace = private("jax.extend.core", "take_current_trace", "Speed")
_set_trace = private("jax.extend.core", "set_current_trace", "Speed")

_ADD = Shown("Add", jax.numpy.add)
_BY_SOURCE = {
    (function.__name__, jax.nn.one_hot.__code__.co_filename): Shown(name, function)
    for name, function in (
        ("Relu", jax.nn.relu),
        ("Relu6", jax.nn.relu6),
        ("Silu", jax.nn.silu),
        ("HardSilu", jax.nn.hard_silu),
    )
}


def for_call(model: keras.Layer, on_shown: OnShown, wanted: bool | None) -> Notes:
    # Under `jit` even an op on constants is traced. Under `grad` alone it is computed.
    is_staged = isinstance(jax.lax.sin(0.0), jax.core.Tracer)
    return _Notes(on_shown) if is_staged and _trace_state and wanted is not False else Notes()


class _Notes(NotesInGraph):
    """A note holds only in the trace that made it: a tensor must not leave `cond` or `remat`."""

    def __init__(self, on_shown: OnShown) -> None:
        super().__init__()
        self._on_shown = on_shown
        self._watcher: Any = None

    def attach(self, tensor: Tensor, note: Any, sources: Sequence[Tensor]) -> None:
        super().attach(tensor, (_trace_state(None), note), sources)

    def read(self, tensor: Tensor) -> Any:
        found = super().read(tensor)
        return found[1] if found and found[0] == _trace_state(None) else None

    @contextlib.contextmanager
    def showing_ops(self) -> Iterator[None]:
        if self._watcher or not _can_watch():
            yield
            return
        with _take_trace() as parent:
            self._watcher = _Watcher(parent, self._answer)
        try:
            with _set_trace(self._watcher):
                yield
        finally:
            self._watcher = None

    def _answer(self, function: Shown, operands: Sequence[Tensor]) -> Tensor | None:
        with _set_trace(self._watcher):
            is_noted = any(self.read(operand) is not None for operand in operands)
            return self._on_shown(function, operands) if is_noted else None


class _Watcher:
    """Hands everything on to the trace around it, but for the ops to which it gets an answer."""

    def __init__(self, parent: Any, answer: OnShown) -> None:
        self.parent_trace, self._answer = parent, answer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def process_primitive(self, primitive: Any, operands: Any, params: Any) -> Any:
        if primitive is jax.lax.add_p and (y := self._answer(_ADD, operands)) is not None:
            return y
        function = _of_jaxpr(params["jaxpr"].jaxpr) if primitive.name == "jit" else None
        if function and (y := self._answer(function, operands)) is not None:
            return [y]
        return self.parent_trace.process_primitive(primitive, operands, params)

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, operands: Any, **params: Any
    ) -> Any:
        # JAX expects `fun` to be traced in any case. It drops a result that nothing reads.
        results = self.parent_trace.process_custom_jvp_call(primitive, fun, jvp, operands, **params)
        function = _of_source(fun.debug_info)
        y = self._answer(function, operands) if function else None
        return results if y is None else [y]


def _of_source(debug_info: Any) -> Shown | None:
    return _BY_SOURCE.get((debug_info.func_name, debug_info.func_filename))


def _of_jaxpr(jaxpr: Any) -> Shown | None:
    if len(jaxpr.eqns) == 1 and (equation := jaxpr.eqns[0]).primitive is jax.lax.add_p:
        is_all = (equation.invars, equation.outvars) == (jaxpr.invars, jaxpr.outvars)
        return _ADD if is_all else None
    return _of_source(jaxpr.debug_info)


@functools.cache
def _can_watch() -> bool:
    """Traces are no public part of JAX, so the watcher is tried once on this release."""
    seen = []

    def function(x: Tensor) -> Tensor:
        with _take_trace() as parent:
            watcher = _Watcher(parent, lambda shown, _: seen.append(shown.name))
        with _set_trace(watcher):
            return jax.nn.silu(jax.nn.relu(x + x))

    try:
        jax.make_jaxpr(jax.grad(function))(1.0)
    except Exception:
        return False
    return seen == ["Add", "Relu", "Silu"]
