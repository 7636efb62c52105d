"""The memory that one inference writes to. Concurrent calls each have a workspace of their own."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnopt.abi import FIRST_KERNEL_ROW, Context, Lap, Manifest
from nnopt.runtime.cpu.outputs import Allocator, OutputPool
from nnopt.runtime.inputs import Shapes
from nnopt.runtime.interruption import Callback, check_stop
from nnopt.runtime.memory import Bytes, aligned_bytes

REMEMBERED_SHAPES = 64
"""A workspace keeps the dimensions for at most this many sets of input shapes."""

# Looking up an enum's member takes longer than writing the word.
_SYMBOLS, _SCRATCH, _SCRATCH_STRIDE = map(
    int, (Context.SYMBOLS, Context.SCRATCH, Context.SCRATCH_STRIDE)
)


@dataclass(slots=True)
class Dimensions:
    """All that follows from the shapes of a call's inputs."""

    symbols: Sequence[int]
    arena_bytes: int
    scratch_bytes: int
    output_shapes: Sequence[tuple[int, ...]]
    allocators: Sequence[Allocator]
    """Each makes one output. A data-dependent output starts out empty."""


class _Growth(ctypes.Structure):
    """The two arguments of `Context.GROW`. Such a pair is passed in the same two registers."""

    _fields_ = (("slot", ctypes.c_int64), ("size", ctypes.c_int64))


class Workspace:
    def __init__(self, manifest: Manifest, weights: Sequence[int], threads: int) -> None:
        table = [0] * (1 + len(manifest.inputs) + len(manifest.outputs)) + list(weights)
        buffers = (ctypes.c_int64 * len(table))(*table)
        words = (ctypes.c_int64 * manifest.heap_word(manifest.heap_slots))()
        self.buffers_address, self.context_address = map(ctypes.addressof, (buffers, words))
        # Python reads and writes a memoryview's elements faster than those of a ctypes array.
        self.buffers, context = (memoryview(x).cast("B").cast("q") for x in (buffers, words))
        self.context = context
        self.known: dict[Shapes | None, Dimensions] = {}
        """Maps the input shapes of recent calls, which passed every check, to what follows."""
        self.current: Dimensions | None = None
        """The context and the arena are set up for these dimensions."""
        self.outputs = OutputPool(len(manifest.outputs))
        self._threads = threads
        self._use_arena(aligned_bytes(0))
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

    def remember(self, shapes: Shapes, dimensions: Dimensions) -> None:
        if len(self.known) >= REMEMBERED_SHAPES:
            del self.known[next(iter(self.known))]
        self.known[shapes] = dimensions

    def set_symbols(self, values: Sequence[int]) -> None:
        self.current = None
        for word, value in enumerate(values, _SYMBOLS):
            self.context[word] = value

    def switch_to(self, dimensions: Dimensions) -> None:
        self.set_symbols(dimensions.symbols)
        size = dimensions.arena_bytes + self._threads * dimensions.scratch_bytes
        if self._arena.size < size:
            # It leaves room to grow, or each step of a decoder would start on fresh pages.
            self._use_arena(aligned_bytes(max(size, self._arena.size * 5 // 4)))
        self.context[_SCRATCH] = self.buffers[0] + dimensions.arena_bytes
        self.context[_SCRATCH_STRIDE] = dimensions.scratch_bytes
        self.current = dimensions

    def _use_arena(self, arena: Bytes) -> None:
        # Nothing is called between the two stores, so Ctrl-C cannot part them.
        self._arena, self.buffers[0] = arena, arena.ctypes.data
