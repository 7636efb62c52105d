"""Telling the user, once in a process, about a setting that nnopt cannot honour."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

_given: set[str] = set()


def warn_once(message: str) -> None:
    """Python's own filter would repeat it for each place that makes a session."""
    if message not in _given:
        warn_caller(message)
        _given.add(message)


def warn_caller(message: str) -> None:
    """Attribute a warning to the nearest code outside nnopt."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("nnopt.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
