"""The CPU schedule for a product whose operands are both quantized in blocks along the sum.

It is the schedule of any contraction, with two sums in place of one. The inner sum adds a block's
products in integers, by dot instructions, and takes the weights' fields apart in registers. The
outer sum scales each block and adds it in floats.
"""

from __future__ import annotations

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import I32
from nnopt.lowering.analysis.contractions import (
    bit_fields,
    field_loads,
    integer_loads,
    operands_of,
    product_in,
)
from nnopt.lowering.schedules.cpu.blocking import block_rows
from nnopt.lowering.schedules.cpu.contraction import has_long_epilogue, pack_panels
from nnopt.lowering.schedules.cpu.microkernel import (
    Contraction,
    RegisterTile,
    itemsize,
    register_tile,
)
from nnopt.lowering.schedules.dots import best_dot
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.partial_results import spill

SPARE_REGISTERS = 4
"""These hold the mask, the ones that sum pairs, a broadcast and a product."""

LONG_BLOCK = 512
"""After so many bytes of a column, it costs nothing to keep the float sums in memory."""

UNROLLED_DOTS = 96
"""A block of so many instructions has no loop, so the next one starts while it is being scaled."""


def schedule_block_product(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    match = _match(plan, nest)
    if match is None or 0 in (plan.size(*nest.names), plan.size(*match.summed)):
        return False
    inner = match.b.parent_op()
    assert isinstance(inner, loop.ReduceOp)
    has_fields = field_loads(inner) is not None
    if not has_fields:
        dot = best_dot(plan, (match.a, match.b))
        if dot is None or plan.extent(inner.names[-1]) % dot.depth != 0:
            return False
        plan.split(inner.names[-1], dot.depth, "words", "word")
    lanes, rows = plan.machine.lanes(I32), [name for name in nest.names if name != match.column]
    vectors = index.ceil_div(plan.size(match.column), lanes)
    tile = _register_tile(plan.machine.vector_registers, plan.size(*rows), index.size_hint(vectors))
    if plan.size(*inner.names) * itemsize(match.b) >= LONG_BLOCK and not has_fields:
        registers = plan.machine.vector_registers - 1  # One may hold a product.
        tile = register_tile(registers, plan.size(*rows), index.size_hint(vectors))
    plan.reorder([*rows, match.column])
    panel, lane = plan.split(match.column, tile.vectors * lanes, "panel", "lane")
    blocks, tiles, tile_rows = block_rows(plan, match, rows, tile, [], panel, lane)
    plan.reorder([*blocks, panel, *tiles, *tile_rows, lane])
    plan.run_in_parallel(nest, [*blocks, panel])
    for scales in match.scales:
        if plan.can_pack(scales) and lane in index.variables(scales.offset):
            plan.pack(scales, lane)
    *steps, word = inner.names
    if plan.size(*steps) * tile.rows * tile.vectors > UNROLLED_DOTS:
        # Two steps of whole bytes halve the loop's own instructions, as two fields do.
        is_even = not has_fields and plan.size(*steps) % 2 == 0
        steps = (
            [plan.split(steps[0], 2, "steps", "step")[1]] if is_even else steps[-1:] * has_fields
        )
    for load in [x.load for x in bit_fields(operands_of(inner)[1])] or [match.b]:
        if plan.can_pack(load):
            pack_panels(plan, load, [lane, word])
    plan.step_or_decline("dot", word)
    plan.step("unroll", *steps, *tile_rows)
    plan.step("vectorize", lane, lanes)
    if tile.rows > 1 and lanes > 1 and has_long_epilogue(plan, match, tile, lane):
        plan.step(spill.__name__, match.reduction.names[-1], *tiles)
    if plan.size(panel) > 1 and plan.size(*tiles) > 2 and plan.preferences.prefetches and lanes > 1:
        position = plan.argument_of(match.b)
        assert position is not None
        plan.step("prefetch", position, panel, *tiles)
    return True


def _register_tile(registers: int, rows: int, vectors: int) -> RegisterTile:
    """Each result has an integer sum and a float one. With 32 registers, both stay in them."""
    if registers < 32:  # The float sums change only once in a block, so they can wait in memory.
        return RegisterTile(max(min((registers - SPARE_REGISTERS) // 2 - 2, rows), 1), 2)
    tiles = (RegisterTile(min(r, rows), min(v, vectors)) for r, v in ((4, 3), (3, 4), (6, 2)))
    return min(tiles, key=lambda tile: tile.cycles_to_cover(rows, vectors))


def _match(plan: CpuPlan, nest: loop.LoopOp) -> Contraction | None:
    match [op for op in nest.body.walk() if isinstance(op, loop.LoopOp | loop.AllocOp)]:
        case [loop.ReduceOp() as outer, loop.ReduceOp() as inner] if inner.parent_op() is outer:
            loads = product_in(outer) and (field_loads(inner) or integer_loads(inner))
        case [loop.ReduceOp() as outer]:  # A whole row is one block.
            loads = field_loads(outer)
        case _:
            return None
    if not loads or not plan.can_pack(loads[1]) or not isinstance(nest, loop.ForOp):
        return None
    columns = [name for name in nest.names if name in index.variables(loads[1].offset)]
    is_ragged = index.variables(*map(plan.extent, nest.names))
    return Contraction(outer, *loads, *columns) if len(columns) == 1 and not is_ragged else None
