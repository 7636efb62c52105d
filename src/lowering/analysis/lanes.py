"""Where the lanes of a vector lie in memory, and whether shuffles can replace a gather."""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index

MAX_REGISTERS = 4
"""Lanes that are spread over more registers than this are gathered one by one."""


GATHER = 1.25
SCATTER = 2
"""These two are the cycles for each lane."""

SHUFFLED = 1.5
"""These are the cycles for each whole vector that is loaded or stored, with its shuffle."""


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
    def sharing(self) -> int:
        """The most lanes that lie at one offset."""
        return max(map(self.offsets.count, self.offsets))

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
        return self._has_masks(itemsize, 64) and self.sharing == 1

    def _has_masks(self, itemsize: int, vector_bytes: int) -> bool:
        return itemsize >= 4 and itemsize * len(self.offsets) >= vector_bytes


def access_cycles(op: loop.AccessOp, offset: Index, axis: str, lanes: int) -> float:
    """Prices one vector of an access whose lanes run along `axis`, apart from its lookups."""
    if index.stride_along(offset, axis) in (0, 1):
        return 1
    start, lane = lanes * index.variable("#strip"), index.variable("#lane")
    offset = index.rejoin(index.substitute(offset, {axis: start + lane}, {"#lane": lanes}))
    across = index.total(x for x in index.addends(offset) if "#lane" in index.variables(x))
    if across in (0, lane):
        return 1
    if pattern := LanePattern.of(across, "#lane", lanes):
        size, is_load = loop.buffer_type(op.buffer).dtype.itemsize, isinstance(op, loop.LoadOp)
        if pattern.can_load(size, op.is_padded) if is_load else pattern.can_store(size):
            return SHUFFLED * len(pattern.runs)
    return gather_cycles(op, lanes)


def gather_cycles(op: loop.AccessOp, lanes: int) -> float:
    return 1 + lanes * (GATHER if isinstance(op, loop.LoadOp) else SCATTER)
