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
    """Importing modules makes objects that all stay, so they skip the young generations."""
    imported = len(sys.modules)
    with collector_paused() as was_running:
        yield
        # The caller's young garbage would age too, and its frozen objects would thaw.
        if was_running and len(sys.modules) > imported and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()


def _resume_collector() -> None:
    """A thread that paused it does not exist in a forked child."""
    if _pausing_threads - {threading.get_ident()}:
        _pausing_threads.clear()
        gc.enable()


_pausing_threads: set[int] = set()
os.register_at_fork(after_in_child=_resume_collector)
