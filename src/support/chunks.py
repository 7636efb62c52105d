"""Reading, hashing and checksumming a large block in chunks, on several threads."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")

CHUNK_BYTES = 1 << 21
"""A chunk is one huge page, so that no two threads wait for the same page to be cleared."""

_MAX_THREADS = 8
"""More threads would only queue for memory."""

_SWITCH_SECONDS = 2e-4
"""A thread waits this long for the GIL between two chunks. Python's 5 ms would be most of it."""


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


@contextmanager
def working_on_chunks(work: Callable[[int, int], None], size: int, threads: int) -> Iterator[None]:
    """Other threads do the chunks during the block. At its end, this one helps with the rest."""
    starts = deque(range(0, size, CHUNK_BYTES))
    errors: list[Exception] = []

    def drain() -> None:
        while starts:
            try:
                start = starts.popleft()
            except IndexError:  # Another thread took the last one.
                return
            try:
                work(start, min(start + CHUNK_BYTES, size))
            except Exception as error:
                errors.append(error)

    others = min(threads, len(starts), _MAX_THREADS) - 1
    with ThreadPoolExecutor(max(others, 1)) as pool, sharing_the_gil():
        try:
            with suppress(RuntimeError):
                for _ in range(others):
                    pool.submit(drain)
            yield
            drain()
        finally:
            starts.clear()
    if errors:
        raise errors[0]


@contextmanager
def sharing_the_gil() -> Iterator[None]:
    """Let threads that hash or copy keep pace while this one runs Python."""
    if (usual := sys.getswitchinterval()) < 2 * _SWITCH_SECONDS:
        yield
        return
    try:
        _usual_intervals.append(usual)
        sys.setswitchinterval(_SWITCH_SECONDS)
        yield
    finally:
        _restore_interval()


def _restore_interval() -> None:
    with suppress(IndexError):
        sys.setswitchinterval(_usual_intervals.pop())


_usual_intervals: list[float] = []
os.register_at_fork(after_in_child=_restore_interval)  # The thread that would have may be gone.
