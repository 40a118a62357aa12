"""Turns whatever a library raises on a damaged file into a `CheckpointError`."""

import contextlib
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
        raise CheckpointError(f"{what} ({cause}). {cure}.") from error
