"""The tiles that a block can take of a matrix product, and the cost model that ranks them.

The figures are those of NVIDIA's multiprocessors since Ampere. They only rank the choices.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from nnopt.dialects import loop
from nnopt.dialects.gpux import WARP

SCHEDULERS = 4
"""Each starts one instruction of one warp in a cycle."""

L2_BYTES_PER_CYCLE = 32
"""One multiprocessor gets this bandwidth while all the others load too."""

LOAD_CYCLES = 700
"""This is the time from issuing a load that misses L1 to passing the barrier after its store."""

LAUNCH_CYCLES = 4000
"""A dependent launch in a graph takes this long to drain one kernel and start the next."""

REGISTER_FILE = 1 << 16

MOST_PARTIAL_BYTES = 32 << 20
"""The results of a sliced sum must stay in L2 until they are added up."""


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

    @property
    def threads(self) -> int:
        parts = (self.rows // self.own_rows) * (self.columns // self.own_columns)
        return parts * (WARP if self.unit == Unit.MMA else 1)

    @property
    def registers(self) -> int:
        """Counts words for the totals, the operands of two terms, the next tiles and addresses."""
        totals = self.rows * self.columns // self.threads
        words = self.depth // 4 if self.unit == Unit.DOT else min(self.depth, 32)
        ahead = (self.rows + self.columns) * words // self.threads
        return totals + 4 * int(totals**0.5) + ahead + 24

    def shared_bytes(self, itemsize: int) -> int:
        """Two buffers of both operands, with the most padding that their rows get."""
        if self.unit == Unit.MMA:
            padded = (
                max(n * (self.depth + 16 // itemsize), (n + 8) * self.depth)
                for n in (self.rows, self.columns)
            )
            return 2 * sum(padded) * itemsize
        if self.unit == Unit.DOT:
            return 2 * (self.rows + self.columns) * (self.depth + 4)
        return 2 * (self.rows + self.columns + 8) * self.depth * itemsize

    def step_cycles(self, itemsize: int) -> float:
        """Prices one step of one block, as the longest of arithmetic, shared memory and L2."""
        warps, operands = self.threads / WARP, self.own_rows + self.own_columns
        if self.unit == Unit.MMA:
            # An mma is 32 bytes deep and takes 2 cycles. Shared memory gives 128 bytes in one.
            computing = self.rows * self.columns * self.depth * itemsize / (16 * 8 * 32) * 2
            sharing = warps * operands * self.depth * itemsize / 128
        elif self.unit == Unit.DOT:
            computing = warps * self.depth / 4 * self.own_rows * self.own_columns / 2  # Half rate.
            sharing = warps * self.depth / 4 * operands
        else:
            loads = -(-self.own_rows // 4) + -(-self.own_columns // 4)
            instructions = self.depth * (self.own_rows * self.own_columns + loads) + 60
            computing = max(warps / SCHEDULERS, 1) * instructions
            sharing = warps * self.depth * operands / 2  # A 16-byte load takes two cycles.
        fetching = (self.rows + self.columns) * self.depth * itemsize / L2_BYTES_PER_CYCLE
        return max(computing, sharing, fetching)


FMA_TILES = (
    # 64 FMAs for 4 loads, in 128 registers, so that two blocks share a multiprocessor and one
    # computes while the other waits at its barrier. A depth of 8 is one vector for each thread.
    BlockTile(128, 128, 8, 8, 8),
    BlockTile(128, 64, 16, 8, 4),
    BlockTile(64, 128, 16, 4, 8),
    # Smaller tiles give more blocks. They go deeper, so that a step still outlasts a load.
    BlockTile(64, 64, 16, 4, 4),
    BlockTile(64, 32, 32, 4, 4),
    BlockTile(32, 64, 32, 4, 4),
    BlockTile(32, 32, 32, 2, 4),
    # For narrow results and short sums.
    BlockTile(128, 32, 8, 4, 4),
    BlockTile(128, 16, 8, 4, 4),
    BlockTile(16, 64, 32, 2, 4),
    BlockTile(16, 16, 16, 2, 2),
)

MMA_SHAPES = (
    (128, 128, 64, 32),
    (128, 64, 32, 32),
    (64, 64, 32, 32),
    (32, 64, 16, 32),
    (32, 32, 16, 16),
)
"""A block's rows and columns, then a warp's. The first has 64 totals in each thread."""


def tiles_for(unit: Unit, itemsize: int) -> Iterator[BlockTile]:
    if unit == Unit.MMA:
        for rows, columns, own_rows, own_columns in MMA_SHAPES:
            # Two steps of 64 bytes are what fits in 48 KB. Small tiles have room for more.
            depth = (64 if rows + columns > 128 else 128) // itemsize
            yield BlockTile(rows, columns, depth, own_rows, own_columns, unit)
    elif unit == Unit.DOT:
        yield from (replace(tile, depth=min(4 * tile.depth, 64), unit=unit) for tile in FMA_TILES)
    else:
        yield from FMA_TILES


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    """An element of an operand takes this many bytes."""
    total_itemsize: int
    shortest_slice: float
    """A slice of the sum must have this many terms, besides two steps."""


@dataclass(frozen=True)
class TileChoice:
    tile: BlockTile
    slices: int
    """The sum is cut into this many slices (rfactor), each of which has blocks of its own."""


def best_choice(problem: Problem, unit: Unit, machine: loop.GpuMachine) -> TileChoice | None:
    words = -(-problem.total_itemsize // 4)
    result = problem.batch * problem.rows * problem.columns * problem.total_itemsize
    choices = [
        TileChoice(tile, slices)
        for tile in tiles_for(unit, problem.itemsize)
        if tile.threads <= machine.max_threads
        and tile.shared_bytes(problem.itemsize) <= machine.shared_bytes
        and tile.registers * words <= min(machine.registers, 160)
        for slices in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
        if slices == 1
        or (
            slices * max(2 * tile.depth, problem.shortest_slice) <= problem.depth
            and slices * result <= MOST_PARTIAL_BYTES
        )
    ]
    return min(choices, key=lambda choice: _cycles(problem, choice, machine), default=None)


def _cycles(problem: Problem, choice: TileChoice, machine: loop.GpuMachine) -> float:
    tile, slices = choice.tile, choice.slices
    tiles = problem.batch * -(-problem.rows // tile.rows) * -(-problem.columns // tile.columns)
    each = -(-tiles * slices // machine.processors)
    resident = max(min(each, REGISTER_FILE // (tile.threads * tile.registers), 6), 1)
    steps = -(-problem.depth // (tile.depth * slices))
    busy = tile.step_cycles(problem.itemsize)
    # With under three warps for each scheduler, nothing covers the waits for shared memory.
    stalls = 1 + 0.15 * max(3 - resident * tile.threads / WARP / SCHEDULERS, 0)
    storing = tile.rows * tile.columns * problem.total_itemsize / L2_BYTES_PER_CYCLE
    working = each * (steps * busy * stalls + storing)
    waves = -(-each // resident)
    cycles = max(working, waves * steps * LOAD_CYCLES) + waves * LOAD_CYCLES
    adding = LAUNCH_CYCLES + (1 + slices // 8) * LOAD_CYCLES + each * storing
    return cycles if slices == 1 else cycles + adding
