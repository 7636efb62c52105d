"""Working through a large file or block in pieces, on several threads.

Reading, hashing and checksums all release the GIL, so the threads do run at once.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

PIECE_BYTES = 1 << 21
"""One huge page, so that no two threads wait for the same one to be cleared."""

_MOST_THREADS = 8
"""More would only queue for memory."""


def map_pieces(work: Callable[[int, int], T], size: int, threads: int) -> list[T]:
    """`work(start, end)` for each piece of `size` bytes, in order."""
    starts = range(0, size, PIECE_BYTES)
    pending = iter(starts)
    results: dict[int, T] = {}
    failures: list[Exception] = []

    def take_turns() -> None:
        try:
            for start in pending:
                results[start] = work(start, min(start + PIECE_BYTES, size))
        except Exception as failure:
            failures.append(failure)

    started = []
    with contextlib.suppress(RuntimeError):  # With no more threads to be had, fewer will do.
        for _ in range(min(threads, len(starts), _MOST_THREADS) - 1):
            thread = threading.Thread(target=take_turns, daemon=True)
            thread.start()
            started.append(thread)
    take_turns()
    for thread in started:
        thread.join()
    if failures:
        raise failures[0]
    return [results[start] for start in starts]
