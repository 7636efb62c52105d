"""Giving the system back the memory that loading a model used and running it does not."""

from __future__ import annotations

import ctypes

_LIBC = ctypes.CDLL(None)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB for itself unless it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))
