"""The schedules for Helium, the vector extension of Cortex-M: 8 registers of 16 bytes.

Its one dot product, `vmladava`, sums across a vector into a scalar register. So in a contraction
the lanes run along the sum, and a register tile is a few scalars. Four of those then make a vector
for the epilogue. Other loops over small integers get their lanes along the results.

Loops that these rules leave stay scalar. That includes all floats, since Helium flushes subnormals.
"""

from __future__ import annotations

import os

from nnopt.dialects import dots, index, loop
from nnopt.lowering.analysis.contractions import integer_loads, sole_contraction
from nnopt.lowering.analysis.word_arithmetic import stays_in_words
from nnopt.lowering.schedules.cpu.contiguity import contiguous_run
from nnopt.lowering.schedules.cpu.microkernel import Contraction, itemsize
from nnopt.lowering.schedules.dots import dot_across
from nnopt.lowering.schedules.plan import CpuPlan, accesses, is_contiguous


def T(n, d):
    return int(os.environ.get(n, d))


VECTOR_BYTES = 16
LANES = 4
"""A vector holds this many sums."""

SHORTEST_SUM = 5

UNROLLED_STEPS = T("US", 4)
"""A sum of up to this many steps needs no loop, and no instructions to clear its totals."""

LARGEST_PATCH = 1024
"""The most bytes of scratch memory for the copy of a window."""


def schedule_helium_product(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Schedule a convolution or a matrix product of small integers with `vmladava`."""
    if not dots.across_dots_of(plan.machine.dot) or (match := _match(plan, nest)) is None:
        return False
    reduction, a, b = match.reduction, match.a, match.b
    dtypes = [loop.dtype_of(x.result) for x in (a, b)]
    depth = next(x.depth for x in dots.across_dots_of(plan.machine.dot) if x.takes(*dtypes))
    batch = [n for n in nest.names if n in index.variables(b.offset) and n != match.column]
    rows = [n for n in nest.names if n not in (*batch, match.column)]
    plan.reorder([*batch, *rows, match.column])
    has_vectors = stays_in_words(nest) and all(
        is_contiguous(x, match.column) for x in accesses(nest) if x.parent_op() is nest
    )
    panel, lane = plan.split(match.column, LANES, "panel", "lane")
    run = _run_of(plan, match)
    copies = len(run) < len(reduction.names) and bool(rows) and _pays_to_copy(plan, match, run)
    if not copies and plan.size(*run) < SHORTEST_SUM:
        return False

    tile_rows = []
    if rows:
        whole = contiguous_run(plan, nest, rows)
        line = plan.merge(whole, "rows")
        if T("R", 1) > 1 and plan.size(line) > 1:
            line, row = plan.tile(line, T("R", 1), "tiles", "row")
            plan.reorder([line, panel, row, lane])
            tile_rows = [row]
        if copies:
            _copy_patch(plan, a, line, tile_rows, reduction.names, run)
            run = tuple(reduction.names)
    steps, word = plan.split(plan.merge(run, "flat"), depth, "steps", "word")
    _unroll_steps(plan, steps, depth)
    if plan.can_pack(b):
        used = index.variables(b.offset) - {lane, word}
        position = plan.argument_of(b)
        assert position is not None
        plan.step("pack", position, *(n for n in plan.kernel.axes if n in used), lane, word)
    plan.step(dot_across.__name__, word)
    if tile_rows:
        plan.step("unroll", *tile_rows)
    plan.step("vectorize", lane, LANES if has_vectors else 1)
    return True


def _match(plan: CpuPlan, nest: loop.LoopOp) -> Contraction | None:
    """Finds a contraction of static size, whose last axis of results indexes only one operand."""
    reduction = sole_contraction(nest) if isinstance(nest, loop.ForOp) else None
    if reduction is None or not reduction.names or (loads := integer_loads(reduction)) is None:
        return None
    if not _is_static(plan, nest):
        return None
    column = nest.names[-1]
    for a, b in (loads, loads[::-1]):
        is_own = column in index.variables(b.offset) - index.variables(a.offset)
        if is_own and not b.is_padded:
            return Contraction(reduction, a, b, column)
    return None


def _is_static(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    extents = (x.extent for op in nest.walk() if isinstance(op, loop.LoopOp) for x in op.axes.data)
    return all(isinstance(extent, int) and extent > 0 for extent in extents)


def _run_of(plan: CpuPlan, match: Contraction) -> tuple[str, ...]:
    """Gives the last axes of the sum, as far as they go through neighbours in both operands."""
    names = [n for n in match.reduction.names if plan.extent(n) > 1]
    plan.reorder([*(n for n in match.reduction.names if n not in names), *names])
    run: list[str] = []
    fixed = [match.a] if plan.can_pack(match.b) else [match.a, match.b]
    for name in reversed(match.reduction.names):
        if plan.extent(name) > 1 and not all(steps_by(x, name, plan.size(*run)) for x in fixed):
            break
        run.insert(0, name)
    return tuple(run)


def steps_by(load: loop.LoadOp, name: str, stride: int) -> bool:
    padded = index.variables(*(p.index or 0 for p in load.at.data if p.padded))
    return name not in padded and index.stride_along(load.offset, name) == stride


def _pays_to_copy(plan: CpuPlan, match: Contraction, run: tuple[str, ...]) -> bool:
    """A copy of the window is tested for padding once for all the filters, and fills vectors."""
    size = plan.size(*match.reduction.names) * itemsize(match.a)
    can_copy = plan.can_pack(match.b) and plan.argument_of(match.a) is not None
    if not can_copy or plan.kernel.is_tiled or size > LARGEST_PATCH:
        return False
    if not {*match.reduction.names} <= index.variables(match.a.offset):
        return False
    is_ragged = plan.size(*run) * itemsize(match.a) % VECTOR_BYTES != 0
    return size >= SHORTEST_SUM and (is_ragged or match.a.is_padded)


def _copy_patch(
    plan: CpuPlan,
    a: loop.LoadOp,
    within: str,
    tile_rows: list[str],
    window: list[str],
    run: tuple[str, ...],
) -> None:
    position = plan.argument_of(a)
    assert position is not None
    lanes = VECTOR_BYTES // itemsize(a)
    plan.step("cache", position, within, *tile_rows, *window)
    outer = [f"{n}_copy{position}" for n in (*tile_rows, *window) if n not in run]
    inner = []
    if run:
        inner = [plan.merge([f"{n}_copy{position}" for n in run], "run")]
        plan.step("vectorize", *inner, lanes)
    vectors = -(-plan.size(*inner) // lanes)
    for name in reversed(outer):
        vectors *= plan.size(name)
        if vectors <= T("UC", 10):
            plan.step("unroll", name)


def _unroll_steps(plan: CpuPlan, steps: str, depth: int) -> None:
    count = plan.size(steps)
    if count <= UNROLLED_STEPS:
        plan.step("unroll", steps)
    elif factor := next((n for n in range(UNROLLED_STEPS, 1, -1) if count % n == 0), None):
        plan.step("unroll", plan.split(steps, factor, "rounds", "step")[1])


def schedule_helium_lanes(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Run the lanes along the last axis of a depthwise layer, a pool or an elementwise loop."""
    if not dots.across_dots_of(plan.machine.dot) or not isinstance(nest, loop.ForOp):
        return False
    inner = [op for op in nest.body.walk() if op.regions or isinstance(op, loop.AllocOp)]
    reductions = [op for op in inner if isinstance(op, loop.ReduceOp)]
    if inner != reductions or not _is_static(plan, nest) or not stays_in_words(nest):
        return False
    run = contiguous_run(plan, nest, nest.names)
    loads = [x for x in accesses(nest) if isinstance(x, loop.LoadOp)]
    strided = [x for x in accesses(nest) if not is_contiguous(x, run[-1])]
    if plan.size(*run) < 2 or not all(x in loads and plan.can_pack(x) for x in strided):
        return False
    values = [x for op in nest.body.walk() for x in op.results]
    lanes = VECTOR_BYTES // max((loop.dtype_of(x).itemsize for x in values), default=4)
    lanes = max(lanes, LANES)
    column = plan.merge(run, "flat")
    outer = nest.names[:-1]
    strip, lane = plan.split(column, lanes * (T("V", 1) if reductions else 1), "strip", "lane")
    if reductions and outer:
        size = plan.size(outer[-1])
        rows = next(r for r in (T("W", 4), 5, 3, 2, 1) if size % r == 0)
        tiles, row = plan.split(outer[-1], rows, "tiles", "row")
        plan.reorder([strip, tiles, row, lane] if T("O", 0) else [tiles, strip, row, lane])
        plan.step("unroll", row)
        for op in reductions:
            names = [n for n in op.names if plan.size(n) > 1]
            for n in names[-T("UW", 1) :]:
                if plan.size(n) <= 5:
                    plan.step("unroll", n)
    for load in strided:
        plan.pack(load, lane)
    plan.step("vectorize", lane, lanes)
    return True
