"""Starts the `keras-fusednorm` command with the frameworks' logs silenced.

TensorFlow writes some while it is imported, before any setting can stop it. Importing
`keras_fusednorm` imports the framework, so this has to stand outside the package.
"""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence


def main(argv: Sequence[str] | None = None) -> int:
    # A console or a pipe that is not UTF-8 cannot take every name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _without_logs():
            from keras_fusednorm.cli import main as command

            return command.main(argv)
    except ModuleNotFoundError as error:
        cure = "Install it, or set KERAS_BACKEND to a back end that is installed"
        print(f"error: {error}. {cure}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """`sys.stderr` still reaches the terminal. What native code and loggers write does not."""
    with contextlib.ExitStack() as stack:
        shown = stack.enter_context(open(os.dup(2), "w", buffering=1, errors="backslashreplace"))
        if sys.stderr is sys.__stderr__:
            stack.enter_context(contextlib.redirect_stderr(shown))
        stack.callback(os.dup2, shown.fileno(), 2)
        os.dup2(stack.enter_context(open(os.devnull, "w")).fileno(), 2)
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.ERROR)
        yield
