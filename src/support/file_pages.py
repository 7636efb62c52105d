"""Telling that memory which maps a file still shows that file, without reading it.

The first write to a page of a private mapping replaces the page with a copy, and Linux lists which
pages are copies. Elsewhere no memory is known to map a file.
"""

from __future__ import annotations

import mmap
import os
import re
import resource
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20
"""These are bits of the highest byte of a page's word in /proc/self/pagemap."""

_WORD = 8

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class FilePages:
    first: int
    count: int
    path: bytes
    stamp: Stamp
    """A write to the file itself would show through the pages too, and alter this."""


class Mappings:
    """The process's private mappings of files, as they are when first needed."""

    def unwritten_pages(self, address: int, size: int) -> FilePages | None:
        """Give the pages of some memory, if they map a file and none has been written."""
        for start, end, inode, path in self._listed:
            if start <= address < address + size <= end:
                first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
                pages = FilePages(first, last + 1 - first, path, _stamp(path))
                is_same_file = pages.stamp[0] == inode
                return pages if is_same_file and PageWatch([pages]).are_unwritten() else None
        return None

    @cached_property
    def _listed(self) -> list[tuple[int, int, int, bytes]]:
        with suppress(OSError):
            own = np.ones(1)  # A kernel that does not call this page a copy cannot be relied on.
            if _has_copies([(own.ctypes.data // mmap.PAGESIZE, 1)]):
                text = Path("/proc/self/maps").read_bytes()
                rows = re.findall(rb"(?m)^(\w+)-(\w+) ...p \S+ \S+ (\d+) +(/.*)", text)
                return [(int(a, 16), int(b, 16), int(inode), path) for a, b, inode, path in rows]
        return []


class PageWatch:
    def __init__(self, ranges: Sequence[FilePages]) -> None:
        self._ranges = [(x.first, x.count) for x in ranges]
        self._stamps = {(x.path, x.stamp) for x in ranges}
        self._faults: object = None

    def are_unwritten(self) -> bool:
        """Copying a page takes a page fault, so with no fault since the last look, none is new."""
        if not self._ranges:
            return True
        usage = resource.getrusage(resource.RUSAGE_SELF)
        faults = os.getpid(), usage.ru_minflt, usage.ru_majflt
        try:
            if faults != self._faults and _has_copies(self._ranges):
                return False
        except OSError:
            return False
        self._faults = faults
        return all(_stamp(path) == stamp for path, stamp in self._stamps)


def _has_copies(ranges: Sequence[tuple[int, int]]) -> bool:
    file = os.open("/proc/self/pagemap", os.O_RDONLY)  # One kept open would be wrong after a fork.
    try:
        words = b"".join([os.pread(file, _WORD * count, _WORD * first) for first, count in ranges])
    finally:
        os.close(file)
    flags = np.frombuffer(words, np.uint64) >> 56
    return bool(np.any((flags & (_PRESENT | _SWAPPED) != 0) & (flags & _OF_FILE == 0)))


def _stamp(path: bytes) -> Stamp:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return -1, 0, 0
