"""The CPU schedule for a product whose operands are both quantized in blocks along the sum.

It is the schedule of any contraction, with two sums in place of one. The inner sum adds a block's
products in integers, by dot instructions, and takes the weights' fields apart in registers. The
outer sum scales each block and adds it in floats.
"""

from __future__ import annotations

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import I32
from nnopt.lowering.analysis.contractions import dot_loads, field_loads, product_in
from nnopt.lowering.schedules.cpu.blocking import block_rows
from nnopt.lowering.schedules.cpu.contraction import pack_panels
from nnopt.lowering.schedules.cpu.microkernel import Contraction, RegisterTile
from nnopt.lowering.schedules.plan import CpuPlan

VECTORS = 2
"""Each vector of weights takes two registers, one as it is stored and one for its field."""

SPARE_REGISTERS = 4
"""These hold the mask, the ones that sum pairs, a broadcast and a product."""


def schedule_block_product(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    match = _match(plan, nest)
    if match is None or 0 in (plan.size(*nest.names), plan.size(*match.summed)):
        return False
    lanes, rows = plan.machine.lanes(I32), [name for name in nest.names if name != match.column]
    # Only the integer sums need registers. The float ones change once in a block.
    most = (plan.machine.vector_registers - SPARE_REGISTERS) // VECTORS - 2
    tile = RegisterTile(max(min(most, 8, plan.size(*rows)), 1), VECTORS)
    plan.reorder([*rows, match.column])
    panel, lane = plan.split(match.column, tile.vectors * lanes, "panel", "lane")
    blocks, tiles, tile_rows = block_rows(plan, match, rows, tile, [], panel, lane)
    plan.reorder([*blocks, panel, *tiles, *tile_rows, lane])
    plan.run_in_parallel(nest, [*blocks, panel])
    for scales in match.scales:
        if plan.can_pack(scales) and lane in index.variables(scales.offset):
            plan.pack(scales, lane)
    *_, field, word = match.summed
    pack_panels(plan, match.b, [lane, word])
    plan.step("dot", word)
    plan.step("unroll", field, *tile_rows)
    plan.step("vectorize", lane, lanes)
    return True


def _match(plan: CpuPlan, nest: loop.LoopOp) -> Contraction | None:
    match [op for op in nest.body.walk() if isinstance(op, loop.LoopOp | loop.AllocOp)]:
        case [loop.ReduceOp() as outer, loop.ReduceOp() as inner] if product_in(outer):
            if inner.parent_op() is not outer or len(inner.names) < 2 or not field_loads(inner):
                return None
            if (loads := dot_loads(inner)) is None or not plan.can_pack(loads[1]):
                return None
            columns = [name for name in nest.names if name in index.variables(loads[1].offset)]
            is_ragged = index.variables(*map(plan.extent, nest.names))
            if len(columns) == 1 and isinstance(nest, loop.ForOp) and not is_ragged:
                return Contraction(outer, *loads, *columns)
    return None
