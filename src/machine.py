"""A processor as the schedule rules see it. Choosing a target needs this and no dialect."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from nnopt.errors import UsageError

PRECISIONS = HIGHEST, HIGH = "highest", "high"
"""At `HIGH`, float32 products may be as coarse as TF32's."""

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20}


@dataclass(frozen=True)
class Machine:
    """Describes a processor to the schedule rules. Cache sizes are one core's share."""

    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    threads: int
    dot: str = ""
    """This names its integer dot-product instructions, if it has any: see `dialects/dots.py`."""
    precision: str = HIGHEST
    converts_f16: bool = False
    """Whether one instruction converts a vector between f16 and f32, as with F16C."""
    spare_adders: bool = False
    """Whether two vector additions can start in each cycle, beside two dot instructions."""

    def lanes(self, dtype: np.dtype[Any] | type[np.generic] | str) -> int:
        # Narrow types share loops with 32-bit ones, and a register tile is sized for those.
        return max(self.vector_bytes // max(np.dtype(dtype).itemsize, 4), 1)


@dataclass(frozen=True)
class Memory:
    """The bytes of a small processor's two levels of RAM that a model may use."""

    l1: int
    l2: int

    @staticmethod
    def checked(given: object) -> Memory:
        """Read a budget from `"l1=64K,l2=512K"`, or from a dict of the two sizes."""
        pairs: list[tuple[object, object]] = []
        if isinstance(given, str):
            parts = (part.partition("=") for part in given.split(","))
            pairs = [(name.strip().lower(), size) for name, _, size in parts]
        elif isinstance(given, Mapping):
            pairs = list(given.items())
        if sorted(str(name) for name, _ in pairs) != ["l1", "l2"]:
            raise UsageError(f"memory gives two sizes, as in 'l1=64K,l2=512K', and not {given!r}")
        return Memory(**{str(name): _bytes(name, size) for name, size in pairs})

    def __str__(self) -> str:
        def spelled(size: int) -> str:
            unit = next(name for name, n in reversed(_UNITS.items()) if size % n == 0)
            return f"{size // _UNITS[unit]}{unit}"

        return f"l1={spelled(self.l1)},l2={spelled(self.l2)}"


def _bytes(name: object, size: object) -> int:
    text = str(size).strip().upper() if isinstance(size, str | Integral) else ""
    match = re.fullmatch(r"([0-9]{1,12}) *(?:([KM])I?)?B?", text)
    if match is None or not 0 < (count := int(match[1]) * _UNITS[match[2] or ""]) < 1 << 31:
        raise UsageError(
            f"{name} is a whole number of bytes from 1 to under 2048M, such as 65536 or 64K, "
            f"and not {size!r}"
        )
    return count


@dataclass(frozen=True)
class GpuMachine:
    """Describes a GPU, or any other OpenCL device, to the schedule rules."""

    processors: int
    """Streaming multiprocessors or compute units. Each runs whole blocks."""
    max_threads: int
    """One block may have this many threads."""
    shared_bytes: int
    """The shared memory that one block may have."""
    registers: int = 128
    """The 32-bit registers that one thread may use."""
    warp_size: int = 0
    """The threads that can exchange values without memory, or 0 if none can."""
    tensor_cores: bool = False
    """Whether it has `mma.sync` of the shapes m16n8k16 for f16 and m16n8k8 for TF32."""
    dot: str = ""
    """This names its integer dot-product instructions, if it has any."""
    tf32: bool = False
    """Whether the user lets tensor cores round float32 operands to 10 bits of fraction."""

    @property
    def precision(self) -> str:
        return HIGH if self.tf32 else HIGHEST
