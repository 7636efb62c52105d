"""Fitting text to the terminal."""

from __future__ import annotations

import re
import shutil
import textwrap
from collections.abc import Iterable


def width() -> int:
    """Returns the terminal's columns, or those in `COLUMNS`. A pipe or a file counts as 100."""
    return max(shutil.get_terminal_size((100, 0)).columns, 40)


def fitted(lines: Iterable[str]) -> str:
    """Joins lines, and wraps the long ones under their second column."""
    return "\n".join(_wrapped(printable(line)) for line in lines)


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a model cannot move the cursor."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def _wrapped(line: str) -> str:
    label = re.match(r".{0,24}  (?=\S)", line)
    indent = " " * (label.end() if label else 2)
    return textwrap.fill(line, width(), subsequent_indent=indent, break_on_hyphens=False)
