"""The CPU schedule for a contraction with too few columns to fill a vector.

A decoder's last layer is one: it makes one or three channels out of many. The lanes run along the
sum, a register tile holds a few rows by all the columns, and each accumulator's lanes are added up
at the end.
"""

from __future__ import annotations

import math

from nnopt.dialects import index, loop
from nnopt.lowering.analysis.contractions import operand_loads, sole_contraction
from nnopt.lowering.schedules.cpu.microkernel import MAX_ROWS
from nnopt.lowering.schedules.plan import CpuPlan

STEPS_PER_HALVING = 3
"""Each halving of a vector, in adding up its lanes, takes as long as this many steps of the sum."""

MIN_GAIN = 1.25
"""Lanes along the columns need fewer loads and have a vector epilogue, so they win a close call."""


def schedule_narrow_product(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    reduction = sole_contraction(nest) if isinstance(nest, loop.ForOp) else None
    if reduction is None or not reduction.names or (loads := operand_loads(reduction)) is None:
        return False
    (a, b), along, dtype = loads, reduction.names[-1], loop.dtype_of(reduction.result)
    in_b = index.variables(b.offset)
    columns = [name for name in nest.names if name in in_b]
    rows = [name for name in nest.names if name not in in_b]
    lanes, count = plan.machine.lanes(dtype), plan.size(*columns)
    if dtype.kind != "f" or not rows or not plan.can_pack(b) or not _reads_runs(a, along, columns):
        return False
    if index.stride_along(a.offset, rows[-1]) == 1:
        return False  # The rows themselves can be the lanes, as in a channels-first image.
    height = min((plan.machine.vector_registers - count - 1) // max(count, 1), MAX_ROWS)
    if height < 1 or along not in in_b or not _pays(plan, reduction, count, lanes):
        return False

    plan.reorder([*rows, *columns])
    tiles, row = plan.tile(rows[-1], height, "tiles", "row")
    plan.run_in_parallel(nest, [*rows[:-1], tiles])
    _, lane = plan.split(along, lanes, "strip", "lane")
    plan.pack(b, lane)
    plan.step("unroll", row, *columns)
    plan.step("vectorize", lane, lanes)
    return True


def _reads_runs(a: loop.LoadOp, along: str, columns: list[str]) -> bool:
    """Whether all the columns read the same runs of neighbours, which no padding interrupts."""
    padded = index.variables(*(place.index or 0 for place in a.at.data if place.padded))
    is_shared = index.variables(a.offset).isdisjoint(columns)
    return is_shared and index.stride_along(a.offset, along) == 1 and along not in padded


def _pays(plan: CpuPlan, reduction: loop.ReduceOp, columns: int, lanes: int) -> bool:
    """Compares the steps for one row with those that lanes along the columns would take."""
    *outer, along = reduction.names
    steps = plan.size(*outer) * math.ceil(plan.size(along) / lanes)
    own = columns * (steps + STEPS_PER_HALVING * math.log2(lanes))
    return 0 < columns < lanes and MIN_GAIN * own < plan.size(*reduction.names)
