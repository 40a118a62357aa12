"""Where a message advises an argument in Python, the command advises its flag."""

import ast
import re
import shlex
from collections.abc import Callable

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NAMES = rf"(?:{_QUOTED}|[ ,:\[\]])*"


def _names(match: re.Match[str]) -> str:
    pairs = ast.literal_eval(match[1]).items()
    words = (f"{old}={new if isinstance(new, str) else ','.join(new)}" for old, new in pairs)
    return shlex.join(["--names", *words])


def _listed(match: re.Match[str]) -> str:
    return shlex.join([f"--{match[1]}", *ast.literal_eval(match[2])])


_FLAGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    rf"\bnames=(\{{{_NAMES}\}})": _names,
    rf"\b(accept|skip)=([(\[]{_NAMES}[)\]])": _listed,
    r'\bflatten="(\w+)"': r"--flatten \1",
    r"`(strict|optimizer)=False`": r"--no-\1",
    r"`(scope|names|skip)`": r"--\1",
    r"\bunder scope=": "under --scope ",
    r"`forget_bias`": "--forget-bias",
    r"(as|in) `custom_objects[^`]*`": "with --import MODULE",
}


def with_flags(message: str) -> str:
    for pattern, flag in _FLAGS.items():
        message = re.sub(pattern, flag, message)
    return message
