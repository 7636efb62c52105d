"""Where the lanes of a vector lie in memory, and what it then costs to load or store it."""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.costs import prices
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


@dataclass(frozen=True)
class Movement:
    """The load or the store of one vector."""

    lanes: int
    itemsize: int
    is_store: bool
    is_padded: bool

    def along(self, offset: Index, axis: str) -> float:
        """Gives the cycles if the lanes run along `axis`, apart from any lookups."""
        if index.stride_along(offset, axis) in (0, 1):
            return prices.ACCESS
        start, lane = self.lanes * index.variable("#strip"), index.variable("#lane")
        offset = index.substitute(offset, {axis: start + lane}, {"#lane": self.lanes})
        terms = index.addends(index.rejoin(offset))
        across = index.total(x for x in terms if "#lane" in index.variables(x))
        if across in (0, lane):
            return prices.ACCESS
        pattern = LanePattern.of(across, "#lane", self.lanes)
        if pattern and self._can_shuffle(pattern):
            return prices.SHUFFLED * len(pattern.runs)
        return self.one_by_one

    @property
    def one_by_one(self) -> float:
        """Gives the cycles of a gather or a scatter."""
        return prices.ACCESS + self.lanes * (prices.SCATTER if self.is_store else prices.GATHER)

    def _can_shuffle(self, pattern: LanePattern) -> bool:
        if self.is_store:
            return pattern.can_store(self.itemsize)
        return pattern.can_load(self.itemsize, self.is_padded)
