"""How a CPU cuts the queries of attention into tiles, and shares those among its threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import F32
from nnopt.dialects.index import Index, ceil_div, minimum
from nnopt.dialects.loop import Axis
from nnopt.lowering.schedules.cpu.microkernel import RegisterTile
from nnopt.lowering.tile_and_fuse.attention import Attention

MIN_ROWS = 12
"""Fewer rows do not pay for a trip of the packed keys through L2."""

HEIGHT = 48
"""So many queries make up for reading the keys and values from L2, and their scores take little."""

SHARE_ROWS = 128
"""Each share packs the keys again, which takes as long as four of its rows."""

TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class QueryTiles:
    """A row is one query of one head. The heads of a group, which share their keys, interleave."""

    heads: tuple[Axis, ...]
    """Along these axes, the keys differ."""
    row_axes: tuple[Axis, ...]
    lanes: int
    registers: RegisterTile
    threads: int

    @staticmethod
    def of(attention: Attention, machine: loop.Machine) -> QueryTiles:
        group = tuple(axis for axis in attention.sharing if isinstance(axis.extent, int))
        heads = tuple(axis for axis in attention.batch if axis not in group)
        rows = (attention.query, *group)
        registers = _register_tile(index.product(axis.extent for axis in rows), machine)
        return QueryTiles(heads, rows, machine.lanes(F32), registers, machine.threads)

    @property
    def height(self) -> int:
        return self.registers.rows * round(HEIGHT / self.registers.rows)

    @property
    def panel(self) -> int:
        """A register tile is this many keys wide."""
        return self.registers.vectors * self.lanes

    @property
    def rows(self) -> Index:
        return index.product(axis.extent for axis in self.row_axes)

    @property
    def group(self) -> int:
        return index.static_size(index.product(axis.extent for axis in self.row_axes[1:]))

    @property
    def fewest_many(self) -> int:
        """So many rows pay for packing the keys: those of two queries, if they fill a tile."""
        if isinstance(self.rows, int):
            return MIN_ROWS
        return max(self.registers.rows, 2 * self.group)

    @property
    def has_many(self) -> Index:
        """This is 1 or 0."""
        return minimum(1, self.rows // self.fewest_many)

    @property
    def shares(self) -> Index:
        """The tiles of a head are dealt out to this many tasks."""
        heads = math.prod(axis.extent for axis in self.heads if isinstance(axis.extent, int))
        wanted = -(-TASKS_PER_THREAD * self.threads // max(heads, 1)) if self.threads > 1 else 1
        # With few tasks, every thread must get the same number.
        least = self.threads // math.gcd(self.threads, heads) if wanted > 2 else 1
        multiples = minimum(-(-wanted // least), self.rows // (SHARE_ROWS * least))
        shares = least * index.maximum(multiples, 1) if wanted > least else least
        return 1 if shares == 1 else minimum(shares, ceil_div(self.rows, self.height))

    def turns(self, share: Index) -> Index:
        """Counts the tiles of one share."""
        count, shares = ceil_div(self.rows, self.height), index.maximum(self.shares, 1)
        return count if shares == 1 else ceil_div(count - share, shares)

    def position(self, row: Index, is_inside: bool = False) -> dict[str, Index]:
        """Gives the query and the head of a row. Those past the end repeat the last."""
        extents = tuple(axis.extent for axis in self.row_axes)
        if not is_inside and self.rows % self.registers.rows != 0:
            row = minimum(row, self.rows - 1)
        positions = index.delinearize(row, extents)
        return {axis.name: at for axis, at in zip(self.row_axes, positions, strict=True)}


def _register_tile(rows: Index, machine: loop.Machine) -> RegisterTile:
    """Six rows are best, unless padding to a multiple of six would add more than a twentieth."""
    height = 6
    if isinstance(rows, int) and 20 * (-rows % height) > rows:
        height = min((6, 5, 4), key=lambda each: -rows % each)
    return RegisterTile(height, 4 if machine.vector_registers >= 32 else 2)
