"""Turns whatever a library raises on a damaged file, or by its absence, into a clear error."""

import contextlib
import traceback
from collections.abc import Iterator

from keras_fusednorm.errors import CheckpointError


@contextlib.contextmanager
def as_damage(what: str, cure: str = "Copy or download it again") -> Iterator[None]:
    try:
        yield
    except (CheckpointError, PermissionError, ImportError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        if _is_our_own(error):
            raise CheckpointError(
                f"It holds something that this package does not expect ({type(error).__name__}: "
                f"{cause}). If the program that wrote it still opens it, please report that."
            ) from error
        raise CheckpointError(f"{what} ({cause}). {cure}.") from error


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This file needs {extra}: `pip install "keras-fusednorm[{extra}]"`', name=extra
        ) from error


def _is_our_own(error: Exception) -> bool:
    """A library that cannot decode a file shows damage. A slip in our code shows nothing of it."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    is_slip = isinstance(
        error, LookupError | AttributeError | TypeError | AssertionError | NameError
    )
    return is_slip and frame.f_globals["__name__"].startswith("keras_fusednorm.")
