"""Reading, hashing and checksumming a large block in chunks, on several threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")

CHUNK_BYTES = 1 << 21
"""A chunk is one huge page, so that no two threads wait for the same page to be cleared."""

_MAX_THREADS = 8
"""More threads would only queue for memory."""


def map_chunks(work: Callable[[int, int], T], size: int, threads: int) -> list[T]:
    """Return `work(start, end)` for each chunk of `size` bytes, in order."""
    starts = range(0, size, CHUNK_BYTES)
    return map_in_threads(lambda at: work(at, min(at + CHUNK_BYTES, size)), starts, threads)


def map_in_threads(work: Callable[[Item], T], items: Sequence[Item], threads: int) -> list[T]:
    """Return `work(item)` for each item, in order. The work should release the GIL."""
    if (workers := min(threads, len(items), _MAX_THREADS)) > 1:
        # The pool refuses work at the limit on threads, and once the main thread has ended.
        with suppress(RuntimeError):
            with ThreadPoolExecutor(workers) as pool:
                results = pool.map(work, items)
            return list(results)  # Waiting for each in turn would wake this thread as often.
    return list(map(work, items))
