"""Memory for a run's outputs, which is used again once the caller has dropped them.

The C library returns large blocks to the system when they are freed. Each run would then take a
page fault for every 4 KB of its outputs, which can cost more than computing them, as with the KV
cache of a language model. Nor does it align them, so every vector store would span two cache lines.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from nnopt.abi import ALIGNMENT
from nnopt.runtime.faults import empty_output
from nnopt.runtime.memory import Bytes

Allocator = Callable[[], npt.NDArray[Any]]

SMALLEST = 32 << 10
"""The C library keeps smaller blocks by itself."""

IDLE_RUNS = 4
"""A free block that this many runs had no use for is given back."""

SPARE_RUNS = 2
"""Free blocks are kept for the outputs of this many runs, however many the caller drops at once."""


class OutputPool:
    """Serves one run at a time, but any thread may drop an output at any time."""

    def __init__(self, outputs: int) -> None:
        self._dropped = deque[Bytes](maxlen=SPARE_RUNS * outputs)
        self._free: dict[int, deque[Bytes]] = {}
        self._last_wanted: dict[int, int] = {}
        """Maps each size of block to the last run that asked for it."""
        self._run = 0

    def begin_run(self) -> None:
        if not self._last_wanted and not self._dropped:
            return
        self._run += 1
        while self._dropped:
            block = self._dropped.popleft()
            if (free := self._free.get(block.size)) is not None:
                free.append(block)
        for size, run in list(self._last_wanted.items()):
            if self._run - run > IDLE_RUNS:
                self._free.pop(size, None)
                del self._last_wanted[size]

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Allocator:
        """Return a function that makes an output of this shape each time that it is called."""
        is_small = 0 < math.prod(shape) * dtype.itemsize < SMALLEST
        return partial(np.empty if is_small else self.empty, shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        needed = math.prod(shape) * dtype.itemsize
        if needed < SMALLEST:
            return empty_output(shape, dtype)
        # With eight sizes to each doubling, an output that grows a little keeps its block.
        size = needed + -needed % (1 << needed.bit_length() - 4)
        self._last_wanted[size] = self._run
        if (free := self._free.get(size)) is None:
            free = self._free[size] = deque(maxlen=self._dropped.maxlen)
        block = free.pop() if free else _aligned_block(size)
        # Every view of an array that is not another array's view keeps that array alive.
        lease = np.frombuffer(block.data, np.uint8, needed)
        weakref.finalize(lease, self._dropped.append, block).atexit = False
        return np.ndarray(shape, dtype, lease)


def _aligned_block(size: int) -> Bytes:
    memory = empty_output([size + ALIGNMENT], np.dtype(np.uint8))
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]
