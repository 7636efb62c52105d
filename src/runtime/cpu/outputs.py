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
from nnopt.runtime.memory import HUGE_PAGE

Allocator = Callable[[], npt.NDArray[Any]]

SMALLEST = 32 << 10
"""The C library keeps smaller blocks by itself."""

IDLE_RUNS = 4
"""A free block that this many runs had no use for is given back."""

SPARE_RUNS = 2
"""Free blocks are kept for the outputs of this many runs, however many the caller drops at once."""


_BYTE = np.dtype(np.uint8)

_Loans = dict[int, tuple[object, memoryview, deque[memoryview]]]
_lent: _Loans = {}
"""Holds each output's weak reference, its block, and the queue to which the block goes back.

`weakref.finalize` does the same, but takes longer.
"""


class OutputPool:
    """Serves one run at a time, but any thread may drop an output at any time."""

    def __init__(self, outputs: int) -> None:
        self._dropped = deque[memoryview](maxlen=SPARE_RUNS * outputs)
        self._free: dict[int, deque[memoryview]] = {}
        self._last_wanted: dict[int, int] = {}
        """Maps each size of block to the last run that asked for it."""
        self._run = 0

    def begin_run(self) -> None:
        if not self._last_wanted and not self._dropped:
            return
        self._run += 1
        while self._dropped:
            block = self._dropped.popleft()
            if (free := self._free.get(block.nbytes)) is not None:
                free.append(block)
        for size, run in list(self._last_wanted.items()):
            if self._run - run > IDLE_RUNS:
                self._free.pop(size, None)
                del self._last_wanted[size]

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Allocator:
        """Return a function that makes an output of this shape each time that it is called."""
        needed = math.prod(shape) * dtype.itemsize
        if needed < SMALLEST:  # Only a shape with no elements can be too large for NumPy.
            return partial(np.empty if needed else empty_output, shape, dtype)
        # With eight sizes to each doubling, an output that grows a little keeps its block.
        size = needed + -needed % (1 << needed.bit_length() - 4)
        return partial(self._lend, shape, dtype, size)

    def _lend(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> npt.NDArray[Any]:
        self._last_wanted[size] = self._run
        if (free := self._free.get(size)) is None:
            free = self._free[size] = deque(maxlen=self._dropped.maxlen)
        block = free.pop() if free else _aligned_block(size)
        # Every view of an array that is not another array's view keeps that array alive.
        lease = np.frombuffer(block, _BYTE)
        watch = weakref.ref(lease, _take_back)
        _lent[id(watch)] = watch, block, self._dropped
        return np.ndarray(shape, dtype, lease)


def _take_back(watch: object, lent: _Loans = _lent) -> None:
    """This may run as the interpreter exits, so it reads no global."""
    _, block, dropped = lent.pop(id(watch))
    dropped.append(block)


def _aligned_block(size: int) -> memoryview:
    """NumPy asks for huge pages from 4 MiB on, so a block that can fill one starts at one."""
    alignment = HUGE_PAGE if size >= HUGE_PAGE else ALIGNMENT
    memory = empty_output([size + alignment], _BYTE)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size].data
