"""A line on the terminal that shows what a long compilation is doing."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

QUIET_SECONDS = 0.7
"""A compilation that ends sooner shows nothing."""

Progress = Callable[[str], object]
"""A callback that gets the name of the step that the compiler is about to take."""

_steps: ContextVar[list[str]] = ContextVar("steps")
"""This holds the steps of the running display, which a nested one joins."""


@contextmanager
def progress_display(verb: str = "compiling") -> Iterator[Progress]:
    """Yields a function to call with the name of each step. The line is wiped at the end."""
    stream, outer = sys.stderr, _steps.get(None)
    if outer is not None or stream is None or not stream.isatty():
        yield (outer or []).append
        return
    steps = ["start"]
    token = _steps.set(steps)
    # A descriptor of its own, since an importer may shut out a framework's logs for a while.
    stream = open(os.dup(stream.fileno()), "w")  # noqa: SIM115
    started, finished = time.monotonic(), threading.Event()

    def show() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        for spinner in itertools.cycle("|/-\\"):
            elapsed = time.monotonic() - started
            stream.write(f"\r{spinner} {verb}: {steps[-1]} ({elapsed:.1f} s)\x1b[K")
            stream.flush()
            if finished.wait(0.1):
                break
        stream.write("\r\x1b[K")
        stream.flush()

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield steps.append
    finally:
        _steps.reset(token)
        finished.set()
        thread.join()
        stream.close()
