"""Text for a terminal, out of names that come from users and from files."""

import io
from collections.abc import Iterable, Sequence

from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_RULED = Box("    \n    \n -  \n" + "    \n" * 5, ascii=True)  # A line under the header, only.
_UNLIMITED_WIDTH = 100_000  # A row stays on one line, so that it can be searched and copied.


def printable(text: str) -> str:
    """Control codes are spelled out, so that none reaches the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    shown = Table(*header, box=_RULED, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        shown.add_row(*(Text(printable(str(cell)).replace("\n", r"\n")) for cell in row))
    text = io.StringIO()
    Console(file=text, width=_UNLIMITED_WIDTH, color_system=None, force_jupyter=False).print(shown)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
