"""The cost model that ranks the tiles of a matrix product.

Its figures are in cycles of one multiprocessor. Those that NVIDIA does not state were fitted to
the times of 1,200 pairs of a product and a tile on an H100. They only rank the choices.
"""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.dialects import loop
from nnopt.dialects.gpux import WARP
from nnopt.lowering.schedules.gpu.tiles import BlockTile, Unit, tiles_for

SCHEDULERS = 4
"""Each starts one instruction of one warp in a cycle."""

REGISTER_FILE = 1 << 16
WIDE_INDEX_REGISTERS = 24
"""With dynamic sizes, indices have 64 bits and take this many registers more."""

SHARED_FILE = 227 << 10
SHARED_BYTES_PER_CYCLE = 128

L2_BYTES_PER_CYCLE = 64
"""One multiprocessor gets this bandwidth while all the others load too."""

MEMORY_BYTES_PER_CYCLE = 12
"""This is one multiprocessor's share of the device's memory bandwidth."""

LOAD_CYCLES = 1000
"""This is the time from issuing a load that misses L1 to passing the barrier after its store."""

BARRIER_CYCLES = 250
"""In each step, a block that is alone waits this long for its first operands."""

BLOCK_CYCLES = 550
"""A block takes this long to load its first tiles and to store its results."""

LAUNCH_CYCLES = 2400
"""A dependent launch in a graph takes this long to drain one kernel and start the next."""

COPY_INSTRUCTIONS = 18
"""A thread spends this many on each vector that it brings to shared memory."""

STEP_INSTRUCTIONS = 15
"""A thread spends this many in each step on its counters and its barrier."""

LOAD_SLOTS = 2
"""A 16-byte load from shared memory takes the place of this many FMAs."""

MMA_CYCLES = 2
"""An mma of 16 by 8 by 32 bytes takes this long, with the conversion of its operands."""

OVERLAP = 3
"""Units work side by side, but not perfectly. Their times combine as a norm of this order."""

STORE_BYTES_PER_CYCLE = 24
"""One multiprocessor computes the epilogue and stores its results at this rate."""

FEW_ROWS = 16
"""A tile with fewer rows hardly reuses its loads, and is for products of at most this many."""

MOST_PARTIAL_BYTES = 32 << 20
"""The results of a sliced sum must stay in L2 until they are added up."""


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    unit: Unit
    itemsize: int
    """An element of an operand takes this many bytes."""
    total_itemsize: int
    shortest_slice: float = 0
    """A slice of the sum must have this many terms, besides two steps."""
    is_dynamic: bool = False

    @property
    def result_bytes(self) -> int:
        return self.batch * self.rows * self.columns * self.total_itemsize


@dataclass(frozen=True)
class TileChoice:
    tile: BlockTile
    slices: int
    """The sum is cut into this many slices (rfactor), each of which has blocks of its own."""


def choices_for(problem: Problem, machine: loop.GpuMachine) -> list[TileChoice]:
    words = -(-problem.total_itemsize // 4)
    registers = machine.registers - WIDE_INDEX_REGISTERS * problem.is_dynamic
    return [
        TileChoice(tile, slices)
        for tile in tiles_for(problem.unit, problem.itemsize)
        if tile.threads <= machine.max_threads
        and tile.shared_bytes(problem.itemsize, problem.total_itemsize) <= machine.shared_bytes
        and tile.registers * words <= min(registers, REGISTER_FILE // tile.threads)
        and (tile.rows >= FEW_ROWS or problem.rows <= FEW_ROWS)
        and (tile.groups == 1 or 2 * problem.depth > tile.depth)
        for slices in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
        if slices == 1
        or (
            not tile.is_tight
            and slices * max(2 * tile.depth, problem.shortest_slice) <= problem.depth
            and slices * problem.result_bytes <= MOST_PARTIAL_BYTES
        )
    ]


def best_choice(problem: Problem, machine: loop.GpuMachine) -> TileChoice:
    choices = choices_for(problem, machine)
    return min(choices, key=lambda choice: cycles(problem, choice, machine))


def cycles(problem: Problem, choice: TileChoice, machine: loop.GpuMachine) -> float:
    tile, slices = choice.tile, choice.slices
    tiles = problem.batch * -(-problem.rows // tile.rows) * -(-problem.columns // tile.columns)
    steps = -(-problem.depth // (tile.depth * slices))
    step = _step_cycles(tile, problem.itemsize)
    results = tile.rows * tile.columns * problem.total_itemsize
    handing = 2 * tile.groups * results / SHARED_BYTES_PER_CYCLE if tile.groups > 1 else 0
    ending = handing + results / STORE_BYTES_PER_CYCLE

    def wave(blocks: int) -> float:
        """Prices blocks that share a multiprocessor. While one waits, the others work."""
        each_step = _together(blocks * step + BARRIER_CYCLES / max(blocks, 1), LOAD_CYCLES)
        return BLOCK_CYCLES + steps * each_step + blocks * ending if blocks else 0

    shared = tile.shared_bytes(problem.itemsize, problem.total_itemsize)
    resident = max(min(REGISTER_FILE // (tile.threads * tile.registers), SHARED_FILE // shared), 1)
    waves, left = divmod(-(-tiles * slices // machine.processors), resident)
    operands = problem.batch * (problem.rows + problem.columns) * problem.depth * problem.itemsize
    streaming = operands / (MEMORY_BYTES_PER_CYCLE * machine.processors)
    total = LAUNCH_CYCLES + _together(waves * wave(resident) + wave(left), streaming)
    adding = slices * problem.result_bytes / (L2_BYTES_PER_CYCLE * machine.processors)
    return total if slices == 1 else total + LAUNCH_CYCLES + adding


def _step_cycles(tile: BlockTile, itemsize: int) -> float:
    """Prices one step of one block, by its arithmetic, its shared memory and L2."""
    warps, terms = tile.threads / WARP, tile.depth / tile.groups
    operands, products = tile.own_rows + tile.own_columns, tile.own_rows * tile.own_columns
    copied = (tile.rows + tile.columns) * tile.depth * itemsize
    if tile.unit == Unit.MMA:
        computing = warps * products * terms * itemsize / (16 * 8 * 32) * MMA_CYCLES
        sharing = warps * operands * terms * itemsize / SHARED_BYTES_PER_CYCLE
    elif tile.unit == Unit.DOT:
        computing = warps * terms / 4 * products / 2  # It runs at half the rate of an FMA.
        sharing = warps * terms / 4 * operands
    else:
        loads = -(-tile.own_rows // 4) + -(-tile.own_columns // 4)
        computing = max(warps / SCHEDULERS, 1) * (
            terms * (products + LOAD_SLOTS * loads) + STEP_INSTRUCTIONS
        )
        sharing = warps * terms * loads * 2  # A 16-byte load takes two cycles.
    computing += copied / 16 * COPY_INSTRUCTIONS / (WARP * SCHEDULERS)
    sharing += 2 * copied / SHARED_BYTES_PER_CYCLE
    return _together(computing, sharing, copied / L2_BYTES_PER_CYCLE)


def _together(*times: float) -> float:
    return float(sum(time**OVERLAP for time in times) ** (1 / OVERLAP))
