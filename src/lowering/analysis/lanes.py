"""Where the lanes of a vector lie in memory, and whether shuffles can replace a gather."""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.dialects import index
from nnopt.dialects.index import Index

MAX_REGISTERS = 4
"""Lanes that are spread over more registers than this are gathered one by one."""


@dataclass(frozen=True)
class LanePattern:
    """Lanes at constant offsets that lie close together, as with a stride of 2 or of -1."""

    offsets: tuple[int, ...]

    @staticmethod
    def of(across: Index, lane: str, width: int) -> LanePattern | None:
        """`across` is the part of an offset that depends on the variable `lane`."""
        if index.variables(across) != {lane} or index.symbols(across):
            return None
        offsets = (index.substitute(across, {lane: number}) for number in range(width))
        pattern = LanePattern(tuple(map(index.static_size, offsets)))
        return pattern if pattern.span <= min(MAX_REGISTERS, width // 2) * width else None

    @property
    def span(self) -> int:
        return max(self.offsets) - min(self.offsets) + 1

    @property
    def runs(self) -> list[range]:
        """Covers the offsets with contiguous vectors. The last moves back, so none overruns."""
        length, end = min(self.span, len(self.offsets)), max(self.offsets) + 1
        starts = (min(start, end - length) for start in range(min(self.offsets), end, length))
        return [range(start, start + length) for start in starts]

    def can_load(self, itemsize: int, masked: bool) -> bool:
        """Masked loads are single instructions from AVX on, for elements of 32 bits or more."""
        return not masked or self._has_masks(itemsize, 32)

    def can_store(self, itemsize: int) -> bool:
        """A store must mask the gaps, and that is cheap only with AVX-512."""
        return self._has_masks(itemsize, 64)

    def _has_masks(self, itemsize: int, vector_bytes: int) -> bool:
        width = len(self.offsets)
        return itemsize >= 4 and itemsize * width >= vector_bytes and len({*self.offsets}) == width
