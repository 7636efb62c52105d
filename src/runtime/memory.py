"""Memory for weights and arenas: aligned, and on huge pages where the system offers them."""

from __future__ import annotations

import ctypes
import itertools
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from nnopt.abi import ALIGNMENT
from nnopt.errors import InputError
from nnopt.support.chunks import map_in_threads
from nnopt.support.system import HAS_HUGE_PAGES, advise_huge_pages, trim_heap

Bytes = npt.NDArray[np.uint8]

HUGE_PAGE = 2 << 20
_RUN_BYTES = 16 << 20
"""A thread copies about this many bytes of weights, and then gives their old memory back."""


_DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))
"""In NumPy's C ABI, an array's pointer to its data directly follows the object's header.

So that pointer is the element `id(array) // 8` of this view of the process's memory. Reading it
there takes a twentieth of the time of `array.ctypes.data`.
"""


def store_addresses(table: memoryview, first: int, arrays: Iterable[npt.NDArray[Any]]) -> None:
    """Write the address of each array's data into a table of 64-bit words, from `first` on."""
    for array in arrays:
        table[first] = _DATA_POINTERS[id(array) >> 3]
        first += 1


def round_up(size: int) -> int:
    return size + -size % ALIGNMENT


def aligned_bytes(size: int, is_sparse: bool = False) -> Bytes:
    """Allocate zeroed, page-aligned memory. Huge pages spare a large model most TLB misses.

    They would be wasted on memory that `is_sparse`, that is, mostly never written.
    """
    huge = not is_sparse and size >= HUGE_PAGE // 2 and HAS_HUGE_PAGES
    try:
        memory = mmap.mmap(-1, size + (2 * HUGE_PAGE if huge else 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"the model needs {size:,} bytes of memory, which are not there"
        ) from error
    array = np.frombuffer(memory, np.uint8)
    start = -array.ctypes.data % HUGE_PAGE if huge else 0
    if huge or is_sparse:  # Many systems give huge pages unasked.
        advise_huge_pages(memory, wanted=huge)
    return array[start : start + size]


@dataclass(frozen=True)
class Weights:
    """A program's constants, end to end in one block."""

    block: Bytes
    offsets: tuple[int, ...]

    @staticmethod
    def place(arrays: list[npt.NDArray[Any]], threads: int = 1) -> Weights:
        """Empties the list as it copies, so that the weights are never in memory twice."""
        *offsets, size = itertools.accumulate((round_up(x.nbytes) for x in arrays), initial=0)
        block, waiting = aligned_bytes(size), dict(enumerate(arrays))
        arrays.clear()

        def copy_run(positions: list[int]) -> None:
            for position in positions:
                if position in waiting:  # Work is tried again if no thread could be started.
                    _copy(waiting.pop(position), block[offsets[position] :])
            if size > _RUN_BYTES:
                trim_heap()

        runs = itertools.groupby(reversed(range(len(offsets))), lambda n: offsets[n] // _RUN_BYTES)
        map_in_threads(copy_run, [list(positions) for _, positions in runs], threads)
        return Weights(block, tuple(offsets))

    @property
    def addresses(self) -> list[int]:
        start = self.block.ctypes.data
        return [start + offset for offset in self.offsets]


def _copy(array: npt.NDArray[Any], memory: Bytes) -> None:
    memory[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
