"""The contract between generated code and the runtime that calls it.

A compiled model exports two functions. Both take a context, an array of 64-bit words.

`nnopt_sizes(context, sizes)` writes the arena's size, one thread's scratch size and then every
dimension of every output. `nnopt_run(context, buffers)` runs the model on a table of pointers:
the arena, the inputs, the outputs, the weights. Each returns 0, or the 1-based number of the
kernel that met a bad index, or minus that of a condition that failed, or `NO_MEMORY`.

A late symbol gets its value from data, during the run. Buffers whose size depends on one lie
outside the arena, in heap slots that the program asks the runtime to enlarge. For an output of
such a size the program itself puts a pointer in the table, and `nnopt_sizes` tells the shape
after the run.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of the narrow types.)
import numpy as np

SIZES_FUNCTION = "nnopt_sizes"
RUN_FUNCTION = "nnopt_run"

PARALLEL_FOR = "nnopt_parallel_for"
"""`(pool, task, frame, count)`, imported. It calls `task(frame, begin, end, thread)`."""

CLOCK = "nnopt_nanoseconds"
"""`()`, imported by timed code only."""

ALIGNMENT = 64
"""Of the arena, the scratch memory and each weight: one cache line."""

MAX_ELEMENTS = 1 << 40
"""In one tensor. It keeps every offset far from overflowing."""

NO_MEMORY = -(1 << 62)

RUN_NUMBER = "#run"
"""A symbol that counts a model's runs, so that random ops give new numbers each time."""


class Context(IntEnum):
    """The words of the context. The input symbols follow, the late ones, and the heap slots.

    A heap slot is two words: a pointer, and the number of bytes there.
    """

    POOL = 0
    SCRATCH = 1
    SCRATCH_STRIDE = 2
    FAULT = 3
    FAULT_INDEX = 4
    FAULT_EXTENT = 5
    THREADS = 6
    RUN_NUMBER = 7
    GROW = 8
    """A function `(slot, bytes)` that enlarges a heap slot, and returns 0 if it could."""
    TIMES = 9
    """A word for each call of a kernel, to which timed code adds the nanoseconds that it takes."""
    SYMBOLS = 16


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dimension that is not fixed is a string that names it."""

    name: str
    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]

    def plain(self) -> dict[str, Any]:
        return {"name": self.name, "shape": list(self.shape), "dtype": self.dtype.name}

    @staticmethod
    def from_plain(data: dict[str, Any]) -> TensorSpec:
        return TensorSpec(data["name"], tuple(data["shape"]), np.dtype(data["dtype"]))


@dataclass(frozen=True)
class KernelCall:
    """One step of a compiled model."""

    name: str
    ops: tuple[dict[str, Any], ...]
    """For each `nn` op in the kernel: `"op"`, `"sources"` and the op's own parameters."""

    @property
    def sources(self) -> tuple[str, ...]:
        """The source model's nodes that the kernel computes."""
        return tuple(dict.fromkeys(name for op in self.ops for name in op["sources"]))


@dataclass(frozen=True)
class Manifest:
    """All that the runtime must know beside the code and the weights."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    symbols: tuple[str, ...]
    conditions: tuple[str, ...]
    kernels: tuple[KernelCall, ...]
    late_symbols: tuple[str, ...]
    late_outputs: tuple[int, ...]
    heap_slots: int

    def heap_word(self, slot: int) -> int:
        """Where a heap slot stands in the context."""
        return Context.SYMBOLS + len(self.symbols) + len(self.late_symbols) + 2 * slot

    def plain(self) -> dict[str, Any]:
        return {
            "inputs": [spec.plain() for spec in self.inputs],
            "outputs": [spec.plain() for spec in self.outputs],
            "symbols": list(self.symbols),
            "conditions": list(self.conditions),
            "kernels": [{"name": call.name, "ops": list(call.ops)} for call in self.kernels],
            "late_symbols": list(self.late_symbols),
            "late_outputs": list(self.late_outputs),
            "heap_slots": self.heap_slots,
        }

    @staticmethod
    def from_plain(data: dict[str, Any]) -> Manifest:
        return Manifest(
            tuple(map(TensorSpec.from_plain, data["inputs"])),
            tuple(map(TensorSpec.from_plain, data["outputs"])),
            tuple(data["symbols"]),
            tuple(data["conditions"]),
            tuple(KernelCall(call["name"], tuple(call["ops"])) for call in data["kernels"]),
            tuple(data["late_symbols"]),
            tuple(data["late_outputs"]),
            data["heap_slots"],
        )
