"""Memory for weights and arenas: aligned, and on huge pages where the system offers them."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from nnopt.abi import ALIGNMENT
from nnopt.errors import InputError

Bytes = npt.NDArray[np.uint8]

_HUGE_PAGE = 2 << 20


def aligned_bytes(size: int) -> Bytes:
    """Zeroed memory that starts on a page. Huge pages spare a large model most TLB misses."""
    huge = size >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        memory = mmap.mmap(-1, size + (2 * _HUGE_PAGE if huge else 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"the model needs {size:,} bytes of memory, which are not there"
        ) from error
    array = np.frombuffer(memory, np.uint8)
    start = -array.ctypes.data % _HUGE_PAGE if huge else 0
    if huge:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return array[start : start + size]


def place_weights(weights: Sequence[npt.NDArray[Any]]) -> tuple[Bytes, list[int]]:
    """Copy the arrays end to end into one block, and give the address of each."""
    offsets = [0]
    for array in weights:
        offsets.append(offsets[-1] + -(-array.nbytes // ALIGNMENT) * ALIGNMENT)
    block = aligned_bytes(offsets.pop())
    for array, offset in zip(weights, offsets, strict=True):
        block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return block, [block.ctypes.data + offset for offset in offsets]
