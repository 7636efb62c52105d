"""The schedule for walks down decision trees, which are bound by the latency of their loads."""

from __future__ import annotations

from nnopt.dialects import loop
from nnopt.dialects.dtypes import I32
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.editing import stores_in

BLOCK_ROWS = 64
"""This many rows go through a group of trees while it is in cache. They are one thread's task."""

WALKS = 10
"""Each walk keeps its node in a register, and x86 has no more to spare."""

ROW_WALKS = 8
"""With one tree, the walks are those of neighbouring rows. Their number divides a block."""


def schedule_walks(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Run independent walks side by side, and take a block of rows through each group of trees."""
    walk = next((op for op in nest.walk() if isinstance(op, loop.IterateOp)), None)
    if walk is None:
        return False
    if plan.machine.lanes(I32) == 1:  # A small core runs in order, so nothing would overlap.
        return True
    walks, first = walk.parent_op(), nest.axes.data[0]
    inner = [op for op in nest.body.block.ops if isinstance(op, loop.ForOp)]
    if first.kind == loop.AxisKind.PLAIN:
        block, member = plan.split(first.name, BLOCK_ROWS, "block", "member")
        plan.step("innermost", member)
        if plan.machine.threads > 1 and plan.extent(block) != 1:
            plan.step("parallel", block)
        if walks is nest:
            plan.step("unroll", plan.split(member, ROW_WALKS, "tile", "walk")[1])
    for op in (op for op in inner if op.axes.data[-1].kind == loop.AxisKind.PLAIN):
        if op is walks:
            plan.step("unroll", plan.split(op.names[-1], WALKS, "tile", "walk")[1])
        elif walks is not nest and (stores := stores_in(op)):
            lanes = plan.machine.lanes(loop.dtype_of(stores[0].value))
            strip = plan.preferences.vectors * lanes
            plan.step("vectorize", plan.split(op.names[-1], strip, "strip", "lane")[1], lanes)
    return True
