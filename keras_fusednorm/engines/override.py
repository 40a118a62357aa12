"""Lets a program say what a trace is for, where the package would have to guess."""

import contextlib
import threading
from collections.abc import Iterator

from keras_fusednorm.backend import backend

_this_thread = threading.local()
_all_threads: list[bool] = []


@contextlib.contextmanager
def kernels(enabled: bool = True) -> Iterator[None]:
    """Under this context, what is called or traced uses the kernels, or else plain ops.

    Without it, a `tf.function` of yours that does not train gets plain ops, since it may be on its
    way to another runtime. A function keeps what it was traced with. What `model.export` and
    `tf.saved_model.save` write has plain ops in any case.

    Args:
        enabled: True for the kernels, and False for plain ops whatever a layer's `engine`.

    Yields:
        Nothing.
    """
    outer = getattr(_this_thread, "choice", None)
    _this_thread.choice = bool(enabled)
    _all_threads.append(bool(enabled))
    try:
        yield
    finally:
        _this_thread.choice = outer
        _all_threads.pop()


def choice() -> bool | None:
    own = getattr(_this_thread, "choice", None)
    return _all_threads[-1] if own is None and _all_threads and backend.borrows_thread() else own
