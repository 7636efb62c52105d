"""The microkernel of a contraction: its operands, and the tile of sums that stays in registers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from nnopt.dialects import loop

MAX_ROWS = 8
"""Each row may need an address register, and rows a power of two apart share an L1 set."""


MAX_VECTORS = 4

FMA_LATENCY = 4
UNITS = 2
"""Current cores start two FMAs and two loads in each cycle."""

SECOND_VERSION = 1.03
"""A narrower last panel doubles a kernel's code, so a tile must gain this much to be worth one."""


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int

    @property
    def registers(self) -> int:
        """The accumulators, one row of `b` and a broadcast."""
        return self.rows * self.vectors + self.vectors + 1

    @property
    def cycles(self) -> float:
        """Prices one step of the sum. Loads are never quite free, as some of them miss L1."""
        if not self.rows * self.vectors:
            return 0
        loads = self.rows + self.vectors
        return max(self.rows * self.vectors / UNITS, loads / UNITS, FMA_LATENCY) + loads / 8

    def cycles_to_cover(self, rows: int, vectors: int) -> float:
        row_parts = ((rows // self.rows, self.rows), (1, rows % self.rows))
        vector_parts = ((vectors // self.vectors, self.vectors), (1, vectors % self.vectors))
        cycles = (m * n * RegisterTile(r, v).cycles for m, r in row_parts for n, v in vector_parts)
        return sum(cycles) * (SECOND_VERSION if vectors % self.vectors else 1)


@cache
def register_tile(registers: int, rows: int, vectors: int, rank: int = 0) -> RegisterTile:
    """The tile that covers a result of this size, remainders included, in the fewest cycles."""
    widest = MAX_VECTORS * (2 if rows == 1 else 1)  # One row needs more vectors to hide latency.
    tiles = [
        RegisterTile(r, v)
        for r in range(1, min(rows, MAX_ROWS) + 1)
        for v in range(1, min(vectors, widest) + 1)
    ]
    fitting = [tile for tile in tiles if tile.registers <= registers]
    ranked = sorted(fitting or tiles[:1], key=lambda tile: tile.cycles_to_cover(rows, vectors))
    return ranked[min(rank, len(ranked) - 1)]


@dataclass(frozen=True)
class Contraction:
    reduction: loop.ReduceOp
    a: loop.LoadOp
    b: loop.LoadOp
    column: str

    @property
    def summed(self) -> list[str]:
        """Lists the axes of the sum, and of any sum within it."""
        sums = (op for op in self.reduction.walk() if isinstance(op, loop.ReduceOp))
        return [name for op in sums for name in op.names]

    @property
    def scales(self) -> list[loop.LoadOp]:
        """Lists the loads that decode `b`, such as scales and zero points."""
        loads = (op for op in self.reduction.body.block.ops if isinstance(op, loop.LoadOp))
        return [load for load in loads if load not in (self.a, self.b)]


def itemsize(load: loop.LoadOp) -> int:
    return loop.buffer_type(load.buffer).dtype.itemsize
