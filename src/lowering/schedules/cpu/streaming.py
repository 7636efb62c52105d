"""Schedules for loops of a special form: ordered loops, small transforms and transposes."""

from __future__ import annotations

from itertools import takewhile

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import I32
from nnopt.lowering.analysis.contractions import fills_word
from nnopt.lowering.schedules.cpu.contiguity import runs_on
from nnopt.lowering.schedules.cpu.vectorization import lanes_for, share_out
from nnopt.lowering.schedules.plan import CpuPlan, accesses, is_contiguous

CHAINS = 4
"""So many scans take their steps side by side, as each step waits for the one before."""

LARGEST_SQUARE = 16
"""A register holds more bytes than this, but a square of them would not fit in the registers."""

SMALL_BODY = 12
"""A body of more ops is not worth a copy for each row of a square; it hides the gathers anyway."""


def schedule_ordered(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """A loop with an ordered axis keeps its order. Its other axes take the threads and vectors."""
    loops = [op for op in nest.walk() if isinstance(op, loop.LoopOp)]
    if all(axis.kind == loop.AxisKind.PLAIN for op in loops for axis in op.axes.data):
        return False
    last, lanes = nest.axes.data[-1], lanes_for(plan, nest)
    contiguous = all(is_contiguous(access, last.name) for access in accesses(nest))
    is_simple = len(loops) == 1 and not index.variables(*map(plan.extent, nest.names))
    leading, lane, row = _independent(nest), None, None
    if len(loops) == 1 and last.kind == loop.AxisKind.PLAIN and contiguous:
        _, lane = plan.split(last.name, plan.preferences.vectors * lanes, "strip", "lane")
    elif is_simple and leading and last.kind == loop.AxisKind.ORDERED and lanes > 1:
        _, row = plan.split(leading[-1], CHAINS, "tile", "row")
        plan.step("innermost", row)
    if isinstance(nest, loop.ForOp) and (leading := [x for x in _independent(nest) if x != lane]):
        share_out(plan, nest, leading)
    if lane:
        plan.step("vectorize", lane, lanes)
    if row:
        plan.step("unroll", row)
    return True


def _independent(nest: loop.LoopOp) -> list[str]:
    """Lists the axes before the first ordered one."""
    return [x.name for x in takewhile(lambda x: x.kind == loop.AxisKind.PLAIN, nest.axes.data)]


def schedule_choices(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Unroll the axes that `loop.choose` goes by, so that a small transform is straight code."""
    choices = [op for op in nest.walk() if isinstance(op, loop.ChooseOp)]
    periods = {name: len(op.options) for op in choices for name in index.variables(*op.indices)}
    if not periods or nest.names[-1] in periods:
        return False
    column, lanes = nest.names[-1], lanes_for(plan, nest)
    unrolled = [
        name if plan.extent(name) == period else plan.split(name, period, f"t{name}", f"p{name}")[1]
        for name, period in periods.items()
    ]
    _, lane = plan.split(column, lanes, "strip", "lane")
    outer = [name for name in nest.names if name not in (*unrolled, lane)]
    plan.reorder([*outer, *unrolled, lane])
    share_out(plan, nest, outer)
    plan.step("unroll", *unrolled)
    plan.step("vectorize", lane, lanes)
    return True


def schedule_transpose(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Transposes in registers a load that is contiguous along an axis other than the last."""
    if any(op.regions for op in nest.body.block.ops) or not isinstance(nest, loop.ForOp):
        return False
    *others, column = nest.names
    if _interleave(plan, nest):
        return True
    lanes = min(lanes_for(plan, nest), LARGEST_SQUARE)
    loads = [x for x in accesses(nest) if isinstance(x, loop.LoadOp)]
    strided = [x for x in loads if not is_contiguous(x, column) and not _packable(plan, x)]
    rows = [
        name
        for load in strided
        for name in others
        if index.stride_along(load.offset, name) == 1 and not load.is_padded and not load.lookups
    ]
    if not rows or 2 * plan.size(rows[0]) < lanes or len(nest.body.block.ops) > SMALL_BODY:
        return False
    share_out(plan, nest, plan.transpose_in_squares(rows[0], column, lanes))
    return True


def _interleave(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Interleaves in registers a last axis that fills one word, such as a pixel's channels."""
    *others, last = nest.names
    count, lanes = plan.extent(last), plan.machine.lanes(I32)
    stores = [x for x in accesses(nest) if isinstance(x, loop.StoreOp)]
    if not others or not isinstance(count, int) or lanes == 1:
        return False
    if not stores or not all(fills_word(store, last, count) for store in stores):
        return False
    if all(runs_on(plan, access, others[-1], last) for access in accesses(nest)):
        return False
    strip, lane = plan.split(others[-1], lanes, "strip", "lane")
    plan.reorder([*others[:-1], strip, last, lane])
    share_out(plan, nest, [*others[:-1], strip])
    plan.step("unroll", last)
    plan.step("vectorize", lane, lanes)
    return True


def _packable(plan: CpuPlan, access: loop.AccessOp) -> bool:
    return isinstance(access, loop.LoadOp) and plan.can_pack(access)
