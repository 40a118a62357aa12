"""Runs a command, and turns an error into one message and an exit status."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from keras_fusednorm.cli import terminal
from keras_fusednorm.cli.advice import with_flags
from keras_fusednorm.cli.arguments import parser
from keras_fusednorm.errors import EngineUnavailableError
from keras_fusednorm.printing import printable


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with terminal.own_words_only():
            module = "bench.command" if arguments.command == "bench" else arguments.command
            importlib.import_module(f"keras_fusednorm.cli.{module}").run(arguments)
    except BrokenPipeError:  # Piped into `head`, say.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, NotImplementedError, EngineUnavailableError) as error:
        print(f"error: {printable(with_flags(str(error)))}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
