"""Finds and loads the compiled kernels, and spells out a call for them."""

import ctypes
import functools
import itertools
import os
import struct
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

ISA_VARIABLE = "KERAS_FUSEDNORM_ISA"
LIBRARY_VARIABLE = "KERAS_FUSEDNORM_LIBRARY"

_CURE = "reinstall this package with `pip install --force-reinstall --no-deps --no-cache-dir`"
_PACKAGE = Path(__file__).parent.parent


class Library(NamedTuple):
    path: str
    functions: ctypes.CDLL
    instruction_sets: tuple[str, ...]  # Those that this CPU can run, fastest first.


def _load() -> Library | str:
    """The library, or why there is none."""
    bundled = _PACKAGE / ("_kernels.dll" if sys.platform == "win32" else "_kernels.abi3.so")
    path = os.environ.get(LIBRARY_VARIABLE) or (str(bundled) if bundled.exists() else None)
    if path is None:
        excuse = _PACKAGE / "_kernels.txt"  # setup.py writes it.
        cause = f": {excuse.read_text('utf-8')}" if excuse.exists() else ""
        return (
            f"the native kernels were not compiled when this package was installed{cause} (mend "
            f"that, and {_CURE})"
        )
    try:
        functions = ctypes.CDLL(path)
        functions.fusednorm_run.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        return f"the native kernels failed to load: {error} ({_CURE})"
    functions.fusednorm_run.argtypes = [ctypes.c_char_p] * 2 + [ctypes.c_int64] * 2
    functions.fusednorm_register_with_tensorflow.restype = ctypes.c_char_p
    functions.fusednorm_target.restype = ctypes.c_char_p
    functions.fusednorm_target.argtypes = [ctypes.c_size_t]
    functions.fusednorm_backward_workspace.restype = ctypes.c_int64
    functions.fusednorm_backward_workspace.argtypes = [ctypes.c_int64] * 7
    functions.fusednorm_hold.argtypes = functions.fusednorm_release.argtypes = [ctypes.c_void_p]
    functions.fusednorm_kept_bytes.restype = ctypes.c_int64
    functions.fusednorm_reaches_tensorflow_variables.restype = ctypes.c_bool
    names = itertools.takewhile(bool, map(functions.fusednorm_target, itertools.count()))
    return Library(path, functions, tuple(name.decode() for name in names))


_LOADED = _load()
WHY_MISSING = _LOADED if isinstance(_LOADED, str) else None


def get() -> Library:
    if isinstance(_LOADED, str):
        raise RuntimeError(_LOADED)
    return _LOADED


def instruction_set() -> str:
    supported = get().instruction_sets
    chosen = os.environ.get(ISA_VARIABLE) or supported[0]
    if chosen not in supported:
        raise ValueError(
            f"{ISA_VARIABLE} must name an instruction set that this CPU can run: one of "
            f"{', '.join(supported)}. Received: {chosen!r}. Unset it to get the fastest."
        )
    return chosen


@functools.cache
def multiplies_in(half: str) -> bool:
    """Whether this processor has instructions for products in "float16" or "bfloat16"."""
    function = get().functions.fusednorm_multiplies_in_half
    function.argtypes, function.restype = [ctypes.c_bool], ctypes.c_bool
    return bool(function(half == "bfloat16"))


def signature(
    kernel: str,
    inputs: Iterable[str],
    outputs: Iterable[str],
    settings: Mapping[str, float],
    threads: int,
) -> str:
    """The text that `Signature` parses in csrc/core/call.h."""
    numbers = _spelled((*settings.items(), ("threads", threads)))
    return f"{kernel};{instruction_set()};{','.join(inputs)};{','.join(outputs)};{numbers}"


@functools.lru_cache(maxsize=4096)
def _spelled(settings: tuple[tuple[str, float], ...]) -> str:
    return ",".join(f"{name}={struct.pack('>d', value).hex()}" for name, value in settings)
