"""The contract between generated code and the runtime that calls it.

A compiled model exports two functions. Both take a context, an array of 64-bit words.

`nnopt_sizes(context, sizes)` writes the arena's size, one thread's scratch size and then every
dimension of every output. It returns 0, or the 1-based number of a condition that fails.

`nnopt_run(context, buffers)` runs the model on a table of pointers: the arena, the inputs, the
outputs, the weights. It returns 0, or the 1-based number of the kernel that met a bad index.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

SIZES_FUNCTION = "nnopt_sizes"
RUN_FUNCTION = "nnopt_run"

PARALLEL_FOR = "nnopt_parallel_for"
"""`(pool, task, frame, count)`, imported. It calls `task(frame, begin, end, thread)`."""

ALIGNMENT = 64
"""Of the arena, the scratch memory and each weight: one cache line."""


class Context(IntEnum):
    """The words of the context. The symbols' values follow, in the manifest's order."""

    POOL = 0
    SCRATCH = 1
    SCRATCH_STRIDE = 2
    FAULT = 3
    FAULT_INDEX = 4
    FAULT_EXTENT = 5
    SYMBOLS = 6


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

    def plain(self) -> dict[str, Any]:
        return {
            "inputs": [spec.plain() for spec in self.inputs],
            "outputs": [spec.plain() for spec in self.outputs],
            "symbols": list(self.symbols),
            "conditions": list(self.conditions),
            "kernels": [{"name": call.name, "ops": list(call.ops)} for call in self.kernels],
        }

    @staticmethod
    def from_plain(data: dict[str, Any]) -> Manifest:
        return Manifest(
            tuple(map(TensorSpec.from_plain, data["inputs"])),
            tuple(map(TensorSpec.from_plain, data["outputs"])),
            tuple(data["symbols"]),
            tuple(data["conditions"]),
            tuple(KernelCall(call["name"], tuple(call["ops"])) for call in data["kernels"]),
        )
