"""The tiles that a block can take of a matrix product."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from nnopt.dialects.gpux import WARP


class Unit(Enum):
    """Names the hardware that does the multiplications."""

    FMA = "one product for each instruction"
    DOT = "four products of bytes for each instruction, as in dp4a"
    MMA = "tensor cores"


@dataclass(frozen=True)
class BlockTile:
    rows: int
    columns: int
    depth: int
    """The terms of the sum in one step."""
    own_rows: int
    own_columns: int
    """One thread or, on tensor cores, one warp has this many rows and columns."""
    unit: Unit = Unit.FMA
    groups: int = 1
    """This many groups of threads each have the whole tile, and a part of each step's terms."""

    @property
    def threads(self) -> int:
        parts = (self.rows // self.own_rows) * (self.columns // self.own_columns)
        return self.groups * parts * (WARP if self.unit == Unit.MMA else 1)

    @property
    def registers(self) -> int:
        """Counts words for the totals, the operands of two terms, the next tiles and addresses."""
        totals = self.groups * self.rows * self.columns // self.threads
        words = self.depth // 4 if self.unit == Unit.DOT else min(self.depth, 32)
        ahead = (self.rows + self.columns) * words // self.threads
        return totals + 3 * int(totals**0.5) + ahead + 24 + 2 * self.own_rows * self.keeps_rows

    @property
    def is_tight(self) -> bool:
        """Whether it only just fits 128 registers, so that the indices of a slice would spill."""
        return self.unit == Unit.FMA and self.own_rows * self.own_columns == 64

    @property
    def keeps_rows(self) -> bool:
        """Whether threads read four terms of each row at once, which spares turning the operand.

        Those take four times the registers, which the largest tiles lack.
        """
        return self.unit == Unit.FMA and self.own_rows * self.own_columns <= 32

    @property
    def handed_padding(self) -> int:
        """Rows that are this much longer put those that a warp stores in different banks."""
        return 8 if self.unit == Unit.MMA else 4

    def shared_bytes(self, itemsize: int, total_itemsize: int) -> int:
        handed = self.groups * self.rows * (self.columns + self.handed_padding) * total_itemsize
        return self._operand_bytes(itemsize) + handed * (self.groups > 1)

    def _operand_bytes(self, itemsize: int) -> int:
        """Two buffers of both operands, with the most padding that their rows get."""
        if self.unit == Unit.MMA:
            padded = (
                max(n * (self.depth + 16 // itemsize), (n + 8) * self.depth)
                for n in (self.rows, self.columns)
            )
            return 2 * sum(padded) * itemsize
        if self.unit == Unit.DOT:
            return 2 * (self.rows + self.columns) * (self.depth + 4)
        return 2 * ((self.rows + self.columns + 8) * self.depth + 4 * self.rows) * itemsize


SHARES = ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8))
"""The rows and columns that one thread may have of a tile."""


def finest_share(rows: int, columns: int, threads: int) -> BlockTile | None:
    """Chooses the smallest share for each thread for which the block has enough threads."""
    tiles = (
        BlockTile(rows, columns, 0, *own)
        for own in SHARES
        if rows % own[0] == columns % own[1] == 0
    )
    return next((tile for tile in tiles if tile.threads <= threads), None)


def _tiles(unit: Unit, *shapes: tuple[int, int, int, int, int, int]) -> list[BlockTile]:
    return [BlockTile(*shape[:5], unit, shape[5]) for shape in shapes]


# Each has a block's rows, columns and depth, a thread's or a warp's rows and columns, and groups.
FMA_TILES = _tiles(
    Unit.FMA,
    (128, 256, 16, 16, 8, 1),  # It has 128 FMAs for 6 loads, and a multiprocessor to itself.
    (128, 128, 8, 8, 8, 1),  # In 128 registers, one block computes while another waits.
    (64, 64, 16, 8, 4, 1),
    # Smaller tiles give more blocks. Groups keep their register tiles large, and their steps deep
    # enough to outlast a load.
    (64, 64, 32, 8, 4, 2),
    (64, 32, 32, 8, 4, 2),
    (32, 32, 64, 8, 4, 4),
    (16, 32, 64, 4, 4, 4),
    (16, 32, 128, 4, 4, 8),
    # With a few rows, the time is that of reading the other operand.
    (4, 32, 128, 4, 4, 16),
    (4, 16, 256, 4, 4, 32),
    # These are for narrow results, short sums and small devices.
    (128, 32, 16, 8, 4, 1),
    (128, 16, 8, 4, 4, 1),
    (64, 64, 16, 4, 4, 1),
    (32, 32, 32, 2, 4, 1),
    (16, 16, 16, 2, 2, 1),
)

DOT_TILES = _tiles(
    Unit.DOT,
    (128, 128, 32, 8, 8, 1),
    (128, 64, 64, 8, 4, 1),
    (64, 64, 64, 4, 4, 1),
    (64, 32, 64, 4, 4, 1),
    (32, 32, 64, 2, 4, 1),
    (16, 32, 128, 4, 4, 4),
    (4, 32, 256, 4, 4, 16),
    (128, 16, 32, 4, 4, 1),
    (16, 16, 64, 2, 2, 1),
)

MMA_TILES = _tiles(
    Unit.MMA,
    (128, 128, 128, 64, 64, 1),
    (128, 128, 64, 64, 32, 1),
    (64, 64, 128, 32, 32, 1),
    (32, 64, 128, 16, 32, 1),
    (32, 32, 128, 16, 16, 1),
    (64, 32, 256, 32, 32, 4),
    (32, 32, 256, 32, 16, 4),
    (16, 16, 512, 16, 16, 8),
)
"""Their depth is in bytes."""


def tiles_for(unit: Unit, itemsize: int) -> list[BlockTile]:
    if unit == Unit.MMA:
        return [replace(tile, depth=tile.depth // itemsize) for tile in MMA_TILES]
    return DOT_TILES if unit == Unit.DOT else FMA_TILES
