"""Rules that give each thread its own results: elementwise ops, transposes and windows.

They are bound by memory, so all that counts is that a warp touches neighbouring elements, in
vectors of 16 bytes where it can.
"""

from __future__ import annotations

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.gpu.plan import BLOCK_THREADS, GpuPlan, runs_along
from nnopt.lowering.schedules.plan import accesses
from nnopt.lowering.schedules.primitives import editing

SQUARE = 32
"""The side of a transposed tile: a warp then loads, and stores, one whole cache line."""

SMALL_WINDOW = 25
"""Up to this many terms are written out, so that all their loads are under way at once."""

UNROLLED_TERMS = 8
"""A longer sum is unrolled by this. So many loads in flight hide most of the wait for one."""


def schedule_elementwise(plan: GpuPlan, nest: loop.LoopOp) -> bool:
    """A thread for each vector of results, with any reduction as a loop of its own.

    A window that slides along the axis before the last, as in a depthwise convolution, gives each
    thread a few results side by side, which share their loads.
    """
    inner = editing.inner_loops(nest)
    reductions = [op for op in inner if isinstance(op, loop.ReduceOp)]
    if len(reductions) < len(inner) or not plan.is_independent(nest):
        return False
    if any(isinstance(op, loop.AllocOp) for op in nest.walk()):
        return False
    stores = editing.stores_in(nest)
    fastest = (name for name in nest.names if all(runs_along(op, name) for op in stores))
    column = next(fastest, nest.names[-1])
    plan.reorder([*(name for name in nest.names if name != column), column])
    for reduction in reductions:
        plan.pack_along(reduction, column)

    # Fewer threads than this would leave multiprocessors idle, so each should do little.
    spare = plan.likely(*nest.names) // (plan.machine.processors * BLOCK_THREADS)
    own = [row] if (row := _slide(plan, nest, reductions, spare // 4)) else []
    if not own and plan.extent(column) % 4 != 0:
        column = plan.merge(nest.names, "flat")
    tested = index.variables(*(axis.extent for op in inner for axis in op.axes.data))
    wide = column not in tested and (spare >= 2 or not reductions)
    lanes = _lanes(plan, nest, column) if wide else 1
    if lanes > 1:
        own.append(plan.split(column, lanes, "strip", "lane")[1])
    outer = [name for name in nest.names if name not in own]
    plan.reorder([*outer, *own])
    plan.launch(plan.merge(outer, "flat"))
    if row:
        plan.step("unroll", row)
    if lanes > 1:
        plan.step("vectorize", own[-1], lanes)
    for reduction in reductions:
        unroll_sum(plan, reduction)
    return True


def _lanes(plan: GpuPlan, nest: loop.LoopOp, column: str) -> int:
    """Vectors pay if the stores and the largest operand can use them."""
    loads = sorted(editing.loads_in(nest), key=plan.moved)
    lanes = plan.lanes([*editing.stores_in(nest), *loads[-1:]], column)
    return lanes if plan.extent(column) % lanes == 0 else 1


def _slide(
    plan: GpuPlan, nest: loop.LoopOp, reductions: list[loop.ReduceOp], most: int
) -> str | None:
    """Split off the results that one thread computes from overlapping windows."""
    if len(nest.names) < 2 or len(reductions) != 1:
        return None
    (window,), name = reductions, nest.names[-2]
    positions = [x for op in accesses(window) for x in op.indices]
    slides = any({name, window.names[-1]} <= index.variables(x) for x in positions)
    fixed = all(isinstance(axis.extent, int) for axis in window.axes.data)
    # Four results of a 3 by 3 window load 18 vectors and not 36, and fit in 128 registers.
    rows = next((n for n in (4, 2) if n <= most and plan.extent(name) % n == 0), None)
    return plan.split(name, rows, "tile", "row")[1] if slides and fixed and rows else None


def unroll_sum(plan: GpuPlan, reduction: loop.ReduceOp) -> None:
    last = reduction.axes.data[-1]
    if editing.inner_loops(reduction) or not isinstance(last.extent, int) or last.extent < 2:
        return
    terms = index.product(axis.extent for axis in reduction.axes.data)
    if isinstance(terms, int) and terms <= SMALL_WINDOW // 2:
        plan.step("unroll", *reduction.names)
    elif last.extent <= SMALL_WINDOW:
        plan.step("unroll", last.name)
    elif factor := next((n for n in range(UNROLLED_TERMS, 1, -1) if last.extent % n == 0), None):
        plan.step("unroll", plan.split(last.name, factor, "steps", "step")[1])


def schedule_transpose(plan: GpuPlan, nest: loop.LoopOp) -> bool:
    """Transposes in shared memory a load that runs along another axis than the store."""
    stores = editing.stores_in(nest)
    if editing.inner_loops(nest) or len(stores) != 1 or not plan.is_independent(nest):
        return False
    long = [name for name in nest.names if plan.size(name) >= SQUARE // 4]
    turns = [
        (load, row, column)
        for column in long
        if runs_along(stores[0], column)
        for load in editing.loads_in(nest)
        if column in index.variables(load.offset) and not runs_along(load, column)
        for row in long
        if runs_along(load, row) and not load.lookups
    ]
    if not turns:
        return False
    load, row, column = turns[0]
    position = plan.argument_of(load)
    size = SQUARE * (SQUARE + 1) * loop.buffer_type(load.buffer).dtype.itemsize
    if position is None or size > plan.machine.shared_bytes:
        return False
    _, row = plan.whole_tiles(row, SQUARE, "band", "row")
    _, column = plan.whole_tiles(column, SQUARE, "strip", "column")
    outer = [name for name in nest.names if name not in (row, column)]
    plan.reorder([*outer, row, column])
    plan.step("block", *outer)
    plan.step("cache", position, outer[-1], column, row)
    copy = [f"{name}_copy{position}" for name in (column, row)]
    plan.step("in_shared", copy[0], 1)  # Each element of a column then lies in its own bank.
    for names in (copy, [row, column]):
        plan.step("spread", plan.merge(names, "cell"), plan.threads(2 * BLOCK_THREADS), 1)
    return True
