"""Reading weights into memory, for their way through the compiler.

Faulting in small pages costs three times as much as reading a file into them. So arrays are cut
from slabs of huge pages, and each gives its own pages back when it is freed.
"""

from __future__ import annotations

import errno
import io
import itertools
import mmap
import os
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

from nnopt.support.chunks import CHUNK_BYTES, working_on_chunks
from nnopt.support.system import HAS_HUGE_PAGES, advise_huge_pages

Bytes = npt.NDArray[np.uint8]

_SLAB_BYTES = 64 << 20
_SMALL_BYTES = 64 << 10
"""An array below this size comes from the ordinary heap."""


class Slabs:
    """Serves one caller at a time."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._slab: mmap.mmap | None = None
        self._used = 0

    def read(self, file: BinaryIO, spans: Sequence[tuple[int, int]]) -> list[Bytes]:
        """Read each span, given by its offset and size, into a read-only array."""
        with self.reading(file, spans) as arrays:
            return arrays

    @contextmanager
    def reading(self, file: BinaryIO, spans: Sequence[tuple[int, int]]) -> Iterator[list[Bytes]]:
        """Read on other threads while the block runs. The arrays are full only once it ends."""
        arrays = [self._allocate(size) for _, size in spans]
        *starts, total = itertools.accumulate(map(len, arrays), initial=0)

        def read_chunk(start: int, end: int) -> None:
            for n in range(bisect_right(starts, start) - 1, bisect_left(starts, end)):
                skipped = max(start - starts[n], 0)
                _fill(arrays[n][skipped : end - starts[n]].data, file, spans[n][0] + skipped)

        # Two threads on a short read would both fault in the same huge page.
        with working_on_chunks(read_chunk, total, min(self._threads, total // (2 * CHUNK_BYTES))):
            yield arrays
        for array in arrays:
            array.flags.writeable = False

    def _allocate(self, size: int) -> Bytes:
        if size < _SMALL_BYTES or not HAS_HUGE_PAGES:
            return np.empty(size, np.uint8)
        length = size + -size % mmap.PAGESIZE
        if self._slab is None or self._used + length > len(self._slab):
            self._slab, self._used = _new_slab(max(length, _SLAB_BYTES)), 0
        array = np.frombuffer(self._slab, np.uint8, size, self._used)
        # Every view of the array has it as its base, so the pages outlast them all.
        release = weakref.finalize(array, _release, self._slab, self._used, length)
        release.atexit = False
        self._used += length
        return array


def _fill(part: memoryview, file: BinaryIO, offset: int) -> None:
    if isinstance(file, io.BytesIO):
        part[:] = memoryview(file.getvalue())[offset : offset + len(part)]
    elif os.preadv(file.fileno(), [part], offset) < len(part):
        raise OSError(errno.EIO, "it became shorter while it was being read")


def _new_slab(size: int) -> mmap.mmap:
    try:
        slab = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    advise_huge_pages(slab)
    return slab


def _release(slab: mmap.mmap, start: int, length: int) -> None:
    with suppress(OSError):  # A process may have locked its memory.
        slab.madvise(mmap.MADV_DONTNEED, start, length)
