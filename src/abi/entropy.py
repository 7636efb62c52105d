"""The fresh randomness that each run gives to the random ops that have no seed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

FIXED_ENTROPY = 1
"""Runs whose results are compared get this. A C library would take 0 for "not set"."""

_is_fixed = ContextVar("entropy_is_fixed", default=False)


def draw_entropy() -> int:
    """Draw a positive 63-bit number from the system, so that a fork has no generator to copy."""
    return FIXED_ENTROPY if _is_fixed.get() else int.from_bytes(os.urandom(8)) >> 1 | 1


@contextmanager
def fixed_entropy() -> Iterator[None]:
    """Make this thread's runs draw the numbers that the reference evaluator assumes."""
    token = _is_fixed.set(True)
    try:
        yield
    finally:
        _is_fixed.reset(token)
