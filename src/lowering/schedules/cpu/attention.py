"""The CPU schedule for attention, in the loops that `tile_and_fuse/tiled_attention.py` writes.

Its scratch memory is laid out for one register tile, so those loops are already cut to that tile,
and their axes are named for their parts in it. The other loops take the usual rules.
"""

from __future__ import annotations

from dataclasses import replace

from nnopt.dialects import loop
from nnopt.dialects.dtypes import F32
from nnopt.lowering.schedules.cpu.streaming import schedule_transpose
from nnopt.lowering.schedules.cpu.vectorization import vectorize_cheapest
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.editing import inner_loops

SHARE = "query_share"
"""This is the last axis of the outermost loop, which shares out the queries of one head."""

ROW, LANE, STEP = "tile_row", "tile_lane", "tile_step"
"""These are the rows and the columns of a register tile, and the unrolled steps of its sum."""


def is_attention(nest: loop.LoopOp) -> bool:
    return nest.names[-1].startswith(SHARE)


def schedule_attention(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    if not is_attention(nest):
        return False
    plan.run_in_parallel(nest, nest.names)
    _schedule_within(replace(plan, machine=replace(plan.machine, threads=1)), nest)
    return True


def _schedule_within(plan: CpuPlan, around: loop.LoopOp) -> None:
    for nest in [op for op in around.body.ops if isinstance(op, loop.LoopOp)]:
        if _has_lanes(nest):
            for op in (nest, *inner_loops(nest)):
                _mark(plan, op)
        elif any(map(_has_lanes, inner_loops(nest))):
            _mark(plan, nest)
            _schedule_within(plan, nest)
        elif not schedule_transpose(plan, nest):
            vectorize_cheapest(plan, nest)


def _has_lanes(nest: loop.LoopOp) -> bool:
    return nest.names[-1].startswith(LANE)


def _mark(plan: CpuPlan, nest: loop.LoopOp) -> None:
    for name in nest.names:
        if name.startswith((ROW, STEP)):
            plan.step("unroll", name)
        elif name.startswith(LANE):
            plan.step("vectorize", name, plan.machine.lanes(F32))
