"""Lets a program say what a trace is for, where the package would have to guess."""

import contextlib
import threading
from collections.abc import Iterator

from keras_fusednorm.backend import backend

_choices: dict[int, bool] = {}  # By thread.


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
    thread = threading.get_ident()
    outer, _choices[thread] = _choices.get(thread), bool(enabled)
    try:
        yield
    finally:
        if outer is None:
            del _choices[thread]
        else:
            _choices[thread] = outer


def choice() -> bool | None:
    if not _choices:
        return None
    own = _choices.get(threading.get_ident())
    if own is None and backend.borrows_thread():
        # Nothing tells whose work this thread is doing, and plain ops are right for all.
        return all(_choices.copy().values())
    return own
