"""What the commands show on standard error."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from keras_fusednorm.printing import printable


@contextlib.contextmanager
def own_words_only() -> Iterator[None]:
    """Shows this package's warnings, each on one line, and no others."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        yield


def progress() -> Progress:
    """Bars that vanish when they are done, and never reach a file or a pipe."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], TimeElapsedColumn())
    columns[0].markup = False  # type: ignore[attr-defined]
    return Progress(
        *columns, console=console, transient=True, refresh_per_second=2,
        redirect_stdout=False, disable=not console.is_terminal,
    )  # fmt: skip


def _show_warning(
    message: Warning | str, category: type[Warning], filename: str, *_: object
) -> None:
    if "keras_fusednorm" in filename or category.__module__.startswith("keras_fusednorm"):
        print(f"warning: {printable(str(message))}", file=sys.stderr)
