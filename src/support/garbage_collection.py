"""Pausing Python's garbage collector while the compiler runs."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[bool]:
    """Lowering makes objects by the hundred thousand, and each collection would scan them all.

    They stay in the young generations, which can be collected without a look at the caller's.
    """
    if was_running := gc.isenabled():
        _pausing_threads.add(threading.get_ident())
    gc.disable()
    try:
        yield was_running
    finally:
        if was_running:
            gc.enable()
            _pausing_threads.discard(threading.get_ident())


@contextmanager
def making_long_lived() -> Iterator[None]:
    """Surround imports. What they make all stays, so the collector need not look at it."""
    imported = len(sys.modules)
    with collector_paused():
        yield
        if len(sys.modules) > imported:  # The caller's young garbage ages too.
            skip_young_generations()


def skip_young_generations() -> None:
    """Move all objects to the oldest generation, without a look at any of them."""
    if not gc.get_freeze_count():  # The caller's frozen objects would thaw.
        gc.freeze()
        gc.unfreeze()


def collect_unless_first() -> None:
    """Deal with the cycles that a compilation has left, where they hold no weights.

    Freeing them takes a fifteenth of a compilation, and returns no memory to the system. Most
    processes compile once, so the first one's are left to Python's next full collection.
    """
    global _has_left_garbage
    if _has_left_garbage:
        gc.collect(1)
    else:
        _has_left_garbage = True
        skip_young_generations()


def _resume_collector() -> None:
    """A thread that paused it does not exist in a forked child."""
    if _pausing_threads - {threading.get_ident()}:
        _pausing_threads.clear()
        gc.enable()


_has_left_garbage = False
_pausing_threads: set[int] = set()
os.register_at_fork(after_in_child=_resume_collector)
