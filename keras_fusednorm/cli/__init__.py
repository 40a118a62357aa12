"""The `keras-fusednorm` command."""

import sys
from pathlib import Path


def started_as_command() -> bool:
    """Whether this process is the command, or one of the benchmark's own."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m").split(".")[0] == "keras_fusednorm"
    return bool(sys.argv) and Path(sys.argv[0]).stem == "keras-fusednorm"
