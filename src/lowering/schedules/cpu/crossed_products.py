"""The CPU schedule for a product of i16 that trades multiplications for additions.

It is the schedule of any contraction, but a crossed step holds two rows of weights, two
broadcasts and two sums of those. That leaves registers for a smaller tile.
"""

from __future__ import annotations

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import I32
from nnopt.lowering.analysis.contractions import crossed_product, sole_contraction
from nnopt.lowering.schedules.cpu.blocking import block_rows
from nnopt.lowering.schedules.cpu.contraction import has_long_epilogue, pack_panels
from nnopt.lowering.schedules.cpu.microkernel import (
    MAX_ROWS,
    MAX_VECTORS,
    Contraction,
    RegisterTile,
)
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.partial_results import spill

SPARE_REGISTERS = 4
"""These hold the two broadcasts and the two sums."""


def schedule_crossed_product(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    reduction = sole_contraction(nest) if isinstance(nest, loop.ForOp) else None
    if reduction is None or (crossed := crossed_product(reduction)) is None:
        return False
    weights = [crossed.loads[1], crossed.partners[0]]
    columns = [name for name in nest.names if name in index.variables(weights[0].offset)]
    is_ragged = index.variables(*map(plan.extent, nest.names))
    if len(columns) != 1 or is_ragged or not all(map(plan.can_pack, weights)):
        return False
    match = Contraction(reduction, *crossed.loads, *columns)
    if 0 in (plan.size(*nest.names), plan.size(*reduction.names)):
        return False

    lanes, rows = plan.machine.lanes(I32), [name for name in nest.names if name != match.column]
    vectors = -(-plan.size(match.column) // lanes)
    tile = _register_tile(plan.machine.vector_registers, plan.size(*rows), vectors)
    plan.reorder([*rows, match.column])
    panel, lane = plan.split(match.column, tile.vectors * lanes, "panel", "lane")
    blocks, tiles, tile_rows = block_rows(plan, match, rows, tile, [], panel, lane)
    plan.reorder([*blocks, panel, *tiles, *tile_rows, lane])
    plan.run_in_parallel(nest, [*blocks, panel])
    word = reduction.names[-1]
    positions = [x for x in map(plan.argument_of, weights) if x is not None]
    for load in weights:
        pack_panels(plan, load, [lane, word])
    plan.step("unroll", *sorted(index.variables(crossed.gate)), *tile_rows)
    plan.step_or_decline("dot", word)
    plan.step("vectorize", lane, lanes)
    if tile.rows > 1 and lanes > 1 and has_long_epilogue(plan, match, tile, lane):
        plan.step(spill.__name__, word, *tiles)
    if plan.size(panel) > 1 and plan.size(*tiles) > 2 and plan.preferences.prefetches:
        for position in positions:
            plan.step("prefetch", position, panel, *tiles)
    return True


def _register_tile(registers: int, rows: int, vectors: int) -> RegisterTile:
    tiles = [
        RegisterTile(r, v)
        for v in range(1, min(vectors, MAX_VECTORS) + 1)
        for r in range(1, min(rows, MAX_ROWS) + 1)
        if (r + 2) * v + SPARE_REGISTERS <= registers or r * v == 1
    ]
    return min(tiles, key=lambda tile: tile.cycles_to_cover(rows, vectors))
