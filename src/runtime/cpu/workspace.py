"""The memory that one inference writes to. Concurrent calls each have a workspace of their own."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from nnopt.abi import FIRST_KERNEL_ROW, Context, Lap, Manifest
from nnopt.runtime.cpu.outputs import OutputPool
from nnopt.runtime.interruption import Callback, check_stop
from nnopt.runtime.memory import Bytes, aligned_bytes


class _Growth(ctypes.Structure):
    """The two arguments of `Context.GROW`. Such a pair is passed in the same two registers."""

    _fields_ = (("slot", ctypes.c_int64), ("size", ctypes.c_int64))


class Workspace:
    def __init__(self, manifest: Manifest, weights: Sequence[int], threads: int) -> None:
        table = [0] * (1 + len(manifest.inputs) + len(manifest.outputs)) + list(weights)
        self.buffers = (ctypes.c_int64 * len(table))(*table)
        self.context = context = (ctypes.c_int64 * manifest.heap_word(manifest.heap_slots))()
        self.sizes: dict[str, int] | None = None
        """The workspace was last set up for these values of the input symbols."""
        self.output_shapes: Sequence[tuple[int, ...]] = ()
        self.outputs = OutputPool(len(manifest.outputs))
        self._arena = aligned_bytes(0)
        heap: dict[int, Bytes] = {}

        def grow(wanted: _Growth) -> None:
            memory = aligned_bytes(max(wanted.size + wanted.size // 2, mmap.PAGESIZE - 1))
            if (old := heap.get(wanted.slot)) is not None:
                memory[: old.size] = old
            heap[wanted.slot] = memory
            word = manifest.heap_word(wanted.slot)
            context[word], context[word + 1] = memory.ctypes.data, memory.size

        self.errors: list[BaseException] = []
        """Callbacks put here the errors that they raise during the current run."""
        self.poll = Callback(lambda context: check_stop(), ctypes.c_void_p, self.errors)
        self._grow = Callback(grow, _Growth, self.errors)
        context[Context.GROW] = self._grow.address
        context[Context.THREADS] = threads
        self.times = np.zeros((FIRST_KERNEL_ROW + len(manifest.kernels), len(Lap)), np.int64)
        context[Context.TIMES] = self.times.ctypes.data

    def reserve(self, arena: int, scratch: int) -> None:
        size = arena + self.context[Context.THREADS] * scratch
        if self._arena.size < size:
            # It leaves room to grow, or each step of a decoder would start on fresh pages.
            self._arena = aligned_bytes(max(size, self._arena.size * 5 // 4))
        self.buffers[0] = start = self._arena.ctypes.data
        self.context[Context.SCRATCH], self.context[Context.SCRATCH_STRIDE] = start + arena, scratch
