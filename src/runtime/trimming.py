"""Giving the system back the memory that loading a model used and running it does not."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import re
from functools import cache
from pathlib import Path

_LIBC = ctypes.CDLL(None)

_LLVM_MAPPING = re.compile(
    r"\n(\w+)-(\w+) r-.p .*/libllvmlite\.so\n(?:[A-Z].*\n)*?Anonymous: +(\d+)"
)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB for itself unless it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))


def unmap_llvm_pages() -> None:
    """Some 60 MiB of LLVM's code are resident by now, and a running model calls none of it.

    The pages stay in the system's file cache, and come back by themselves when LLVM next runs.
    """
    for start, end in _clean_llvm_ranges():
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@cache
def _clean_llvm_ranges() -> list[tuple[int, int]]:
    """Read-only and equal to the file. Relocated tables are read-only too, but would be lost."""
    with contextlib.suppress(OSError):
        mappings = _LLVM_MAPPING.findall(Path("/proc/self/smaps").read_text(errors="replace"))
        return [(int(start, 16), int(end, 16)) for start, end, own in mappings if own == "0"]
    return []
