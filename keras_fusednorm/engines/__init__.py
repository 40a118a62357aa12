"""Interchangeable ways to run an op, and the one rule that picks among them."""

import warnings
from typing import Any

from keras_fusednorm.backend import Site, Tensor, Tensors, backend
from keras_fusednorm.engines import override, rehearsal
from keras_fusednorm.engines.base import PLAIN, REFERENCE, Engine, Op, Request
from keras_fusednorm.engines.cudnn import Cudnn
from keras_fusednorm.engines.native import Native
from keras_fusednorm.engines.xla import Xla
from keras_fusednorm.errors import EngineUnavailableError, SlowEngineWarning

__all__ = ["NAMES", "check_name", "request_for", "select", "why_missing"]

NATIVE, _XLA, _CUDNN = Native(), Xla(), Cudnn()
_ENGINES = {engine.name: engine for engine in (NATIVE, _XLA, _CUDNN, REFERENCE)}
NAMES = tuple(_ENGINES)

_warned: set[str] = set()


def check_name(name: str) -> str:
    """Checks a value of `engine=`.

    Args:
        name: "auto", or one of `NAMES`.

    Returns:
        The same name.
    """
    if name != "auto" and name not in NAMES:
        raise ValueError(
            f"`engine` must be 'auto' or one of {', '.join(map(repr, NAMES))}. "
            f"Received: engine={name!r}."
        )
    return name


def why_missing(name: str) -> str | None:
    """Tells whether an engine can run in this process.

    Args:
        name: "auto", or one of `NAMES`.

    Returns:
        Why it cannot, or None if it can.
    """
    return None if check_name(name) == "auto" else _ENGINES[name].why_missing()


def request_for(kernel: str, x: Tensor, *, training: bool = True, derived: bool = True) -> Request:
    """Gathers the facts about a call that is being made now.

    Args:
        kernel: The op's name, such as "batch_norm".
        x: Its input.
        training: False if the trace may be one for inference, and so for export.
        derived: Whether the op has hand-derived backward formulas, which XLA can compile.

    Returns:
        What `select` takes.
    """
    return request_at(backend.site(x), kernel, x.dtype, training, derived)


def request_at(site: Site, kernel: str, dtype: Any, training: bool, derived: bool) -> Request:
    if rehearsed := rehearsal.current():
        site = rehearsed.site
    chosen = override.choice()
    plain = site.plain or (site.may_be_exported and not training if chosen is None else not chosen)
    return Request(kernel, dtype, site.in_xla, site.on_gpu, plain, site.sharded, derived)


def select(name: str, request: Request) -> Engine:
    """Picks the engine for a call. A named engine runs or raises; only "auto" falls back.

    Args:
        name: "auto", or one of `NAMES`.
        request: From `request_for`.

    Returns:
        The engine. Its `name` is one of `NAMES`.
    """
    if not rehearsal.current():
        return _select(name, request)
    try:
        engine = _select(name, request)
    except EngineUnavailableError as error:
        return rehearsal.StandIn("none", str(error))
    is_second_best = name == "auto" and engine is not NATIVE and not request.on_gpu
    why = why_not_native(request) if is_second_best else ""
    return engine if engine is PLAIN else rehearsal.StandIn(engine.name, why)


def why_not_native(request: Request) -> str:
    """For a request to which "auto" gives another engine."""
    if request.plain:
        return "only the framework's own ops will do here"
    if request.on_gpu:
        return "on this device the framework's own kernel is the fastest"
    spread = "the model is spread over devices"
    return NATIVE.why_missing() or (spread if request.sharded else "the model is compiled by XLA")


def _select(name: str, request: Request) -> Engine:
    check_name(name)
    if request.plain:
        return PLAIN
    if name != "auto":
        if reason := _ENGINES[name].why_not(request):
            raise EngineUnavailableError(
                f"The {name!r} engine cannot run this call: {reason}. "
                "Pass engine='auto' to get one that can."
            )
        return _ENGINES[name]
    if not (request.on_gpu or request.in_xla or (request.sharded and not request.splits)):
        if (reason := NATIVE.why_not(request)) is None:
            return NATIVE
        _warn_once(reason)
    if backend.has_xla:  # Without a backward pass of ours, XLA would gain nothing.
        return _XLA if request.derived and _XLA.why_not(request) is None else PLAIN
    return _CUDNN if _CUDNN.why_not(request) is None else PLAIN


def covers(name: str, kernel: str) -> bool:
    """Whether an engine has this op at all."""
    return name != "cudnn" or kernel in backend.vendor_kernels


def choose(name: str, op: Op, x: Tensor, training: bool = True) -> Engine:
    request = request_for(op.name, x, training=training, derived=op.derived)
    return select(name, request._replace(splits=op.splits))


def run(name: str, op: Op, inputs: Tensors, training: bool = True) -> Tensors:
    return choose(name, op, inputs["x"], training).run(op, inputs)


def on_gpu() -> bool:
    return backend.site().on_gpu


def _warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        message = f"keras_fusednorm is using a slower engine, because {reason}."
        warnings.warn(message, SlowEngineWarning, stacklevel=2)
