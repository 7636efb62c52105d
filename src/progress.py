"""A line on the terminal that shows what a long compilation is doing."""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 0.7
"""A compilation that ends sooner shows nothing."""


@contextmanager
def progress_display() -> Iterator[Callable[[str], object]]:
    """Yields a function to call with the name of each step. The line is wiped at the end."""
    steps: list[str] = ["start"]
    stream = sys.stderr
    if stream is None or not stream.isatty():
        yield steps.append
        return
    started, finished = time.monotonic(), threading.Event()

    def show() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        for spinner in itertools.cycle("|/-\\"):
            elapsed = time.monotonic() - started
            stream.write(f"\r{spinner} compiling: {steps[-1]} ({elapsed:.1f} s)\x1b[K")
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
        finished.set()
        thread.join()
