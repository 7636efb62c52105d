"""What every command makes of the options that they share."""

from __future__ import annotations

import sys
from argparse import Namespace

from nnopt.options import HIGHEST_LEVEL, Fixed, choose_level


def note(text: str) -> None:
    """Results go to standard output, and notes to standard error."""
    print(f"note: {text}", file=sys.stderr)


def chosen_level(arguments: Namespace) -> int:
    level = arguments.default_level if arguments.level is None else arguments.level
    if level > HIGHEST_LEVEL:
        note(f"-O{level} works as -O{HIGHEST_LEVEL}, the highest level")
    return choose_level(level)


def chosen_fixed(arguments: Namespace) -> Fixed:
    shapes, dims = dict(arguments.shape or ()), dict(arguments.dim or ())
    return Fixed.checked(shapes, dims, arguments.outputs, arguments.signature)
