"""Holds a weight's memory still, so that the kernels can keep a rearranged copy of it.

A *guard* is an object that makes the framework write any change to that weight elsewhere. While it
lives, the weight's address tells whether the weight has changed. csrc/core/kept.h has the rest.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_fusednorm.backend import library


class _Hold:
    def __init__(self, variable: keras.Variable, address: int, guard: Any) -> None:
        self.address, self._guard = address, guard
        self._release = library.get().functions.fusednorm_release
        key, holds = id(variable), _holds
        self._watcher = weakref.ref(variable, lambda _: holds.pop(key, None))
        library.get().functions.fusednorm_hold(address)

    def __del__(self) -> None:
        self._release(self.address)


_holds: dict[int, _Hold] = {}  # By the `id` of a variable, for as long as it lives.
_lock = threading.Lock()


def hold(variable: keras.Variable, address: int, make_guard: Callable[[], Any]) -> None:
    """`make_guard` gives None for memory that could change all the same."""
    held = _holds.get(id(variable))
    if held is not None and held.address == address:
        return
    with _lock:
        _holds.pop(id(variable), None)
        if (guard := make_guard()) is not None:
            _holds[id(variable)] = _Hold(variable, address, guard)


def release(variables: Iterable[keras.Variable | None]) -> None:
    for variable in variables if _holds else ():
        _holds.pop(id(variable), None)
