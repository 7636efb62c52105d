"""The fallback schedule: any loop nest gets vectors along its cheapest axis, and the threads.

Outer vectorization runs the lanes across the results. It suits neighbouring results that read
neighbouring elements, as in an elementwise op, a pool or a depthwise convolution. Inner
vectorization runs them along each result's own loops, as in a softmax or a sum over the last axis.
The cost model chooses between them, and among the axes of the results.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnopt.costs.loops import NestCost, VectorAxis
from nnopt.dialects import index, loop
from nnopt.dialects.dots import DOT_TYPES
from nnopt.dialects.dtypes import I32, widened
from nnopt.dialects.primitives import TRANSCENDENTALS
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.schedules.cpu.contiguity import contiguous_run
from nnopt.lowering.schedules.cpu.windows import WindowTile, skip_padded_lines
from nnopt.lowering.schedules.dots import multiply_singly
from nnopt.lowering.schedules.plan import CpuPlan, accesses, is_contiguous
from nnopt.lowering.schedules.primitives import rfactor
from nnopt.lowering.schedules.primitives.editing import inner_loops
from nnopt.lowering.schedules.primitives.peeling import peel
from nnopt.lowering.schedules.primitives.privatization import jam, privatize
from nnopt.lowering.schedules.primitives.row_prefetch import prefetch_rows

OUT_OF_ORDER = 1.3
"""Vectors along any axis but the last go over each cache line several times, which costs this."""

SLICE = 1 << 15
"""A long reduction with few results is cut into slices of this many terms, for the threads."""

FEW_RESULTS = 4

JAMMED_ROWS, JAMMED_LENGTH = 4, 1024
"""So many rows of up to this length are scaled side by side, and still fit in L1."""

LONG_COPY = 4096
"""In a row this long the last strip does not show, and each strip is a task that must be found."""

LONG_ROW = 512
"""On a shorter row, the processor's own prefetching is far enough ahead."""


def vectorize_cheapest(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    nest = _sliced(plan, nest)
    scales_rows = _peel_padding(plan, nest)
    model = NestCost(nest, Dataflow(plan.kernel).axes_of, plan.can_pack)
    innermost = _innermost_axes(plan, nest)
    cycles: dict[VectorAxis | None, float] = {}
    for vector in _axes_of_results(plan, nest):
        penalty = 1 if vector.names[-1] == nest.names[-1] else OUT_OF_ORDER
        cycles[vector] = penalty * model.outer_cycles(vector)
    if nest not in innermost or not cycles:
        cycles[None] = model.inner_cycles(innermost)
    if best := min(cycles, key=cycles.__getitem__):
        _vectorize_outer(plan, nest, best)
    else:
        jams = scales_rows and _waits_for_reductions(plan, nest, innermost)
        _vectorize_inner(plan, nest, innermost, jams)
    return True


def _sliced(plan: CpuPlan, nest: loop.LoopOp) -> loop.LoopOp:
    """Cuts up a long reduction that has too few results for the threads. Gives the slices' loop.

    One thread gets the same slices, so that it rounds the same way.
    """
    reductions = [op for op in nest.walk() if isinstance(op, loop.ReduceOp)]
    if len(reductions) != 1 or plan.machine.lanes(I32) == 1 or plan.kernel.is_tiled:
        return nest
    (reduction,) = reductions
    extents = [axis.extent for axis in (*nest.axes.data, *reduction.axes.data)]
    results = 1 if reduction is nest else plan.size(*nest.names)
    is_long = plan.size(*reduction.names) >= 2 * SLICE
    if results >= FEW_RESULTS or not is_long or index.variables(*extents):
        return nest
    if not rfactor.can_factor(plan.state, reduction):
        return nest
    plan.merge(contiguous_run(plan, reduction, reduction.names), "flat")
    first, *rest = reduction.names
    slices, _ = plan.split(first, math.ceil(SLICE / max(plan.size(*rest), 1)), "slice", "part")
    plan.step("partial", slices)
    return plan.state.loop_of(slices)


def _peel_padding(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Where a loop runs past the end of a kept row, only its last few iterations need masks."""
    before = len(plan.steps)
    for load in accesses(nest):
        owner = load.parent_op()
        if not load.is_padded or not isinstance(load.buffer.owner, loop.AllocOp):
            continue
        if isinstance(owner, loop.ForOp) and [str(x.index) for x in load.at.data] == owner.names:
            length, *others = loop.buffer_type(load.buffer).shape
            if isinstance(length, int) and not others:
                plan.step(peel.__name__, *owner.names, length, plan.unused("tail"))
    return len(plan.steps) > before


def _waits_for_reductions(
    plan: CpuPlan, nest: loop.LoopOp, innermost: dict[loop.LoopOp, VectorAxis]
) -> bool:
    """On a short row with little arithmetic, each pass mostly waits for the one before."""
    if not isinstance(nest, loop.ForOp) or plan.kernel.is_tiled or plan.machine.lanes(I32) == 1:
        return False
    functions = {op.function.data for op in nest.walk() if isinstance(op, loop.ComputeOp)}
    is_short = all(plan.size(*op.names) <= JAMMED_LENGTH for op in innermost)
    is_flat = all(op.parent_op() is nest for op in innermost)
    has_rows = plan.size(nest.names[-1]) >= 2 * JAMMED_ROWS
    is_ragged = index.variables(*map(plan.extent, nest.names))
    return is_short and is_flat and has_rows and not is_ragged and not functions & TRANSCENDENTALS


def _axes_of_results(plan: CpuPlan, nest: loop.LoopOp) -> list[VectorAxis]:
    """Lists the candidates for outer vectorization, the last axis first."""
    if not isinstance(nest, loop.ForOp):
        return []
    lanes, names, found = lanes_for(plan, nest), nest.names, []
    inner = [op for op in nest.body.walk() if isinstance(op, loop.ForOp | loop.AllocOp)]
    is_free = lanes > 1 and not plan.kernel.is_tiled
    if inner and (not is_free or index.variables(*map(plan.extent, names))):
        return []
    bounding = index.variables(
        *(axis.extent for op in (nest, *inner_loops(nest)) for axis in op.axes.data)
    )
    while names:
        run = contiguous_run(plan, nest, names)
        if bounding.isdisjoint(run):
            found.append(VectorAxis(run, lanes))
        names = names[: -len(run)] if is_free else []
    return found


def _innermost_axes(plan: CpuPlan, nest: loop.LoopOp) -> dict[loop.LoopOp, VectorAxis]:
    leaves = (op for op in (nest, *inner_loops(nest)) if op.names and not inner_loops(op))
    return {
        op: VectorAxis(contiguous_run(plan, op, op.names), lanes_for(plan, op)) for op in leaves
    }


def _vectorize_outer(plan: CpuPlan, nest: loop.LoopOp, vector: VectorAxis) -> None:
    reductions = [op for op in nest.body.walk() if isinstance(op, loop.ReduceOp)]
    has_scratch = any(isinstance(op, loop.AllocOp) for op in nest.walk())
    column, lanes = plan.merge(vector.names, "flat"), vector.lanes
    place = nest.names.index(column)
    outer, later = nest.names[:place], nest.names[place + 1 :]
    slides = bool(outer) and not later and not has_scratch
    window = WindowTile.of(plan, reductions, outer[-1], column, lanes) if slides else None
    vectors = window.vectors if window else plan.preferences.vectors
    if not (reductions or later) and _narrows(plan, nest, lanes) and plan.size(column) >= 4 * lanes:
        vectors, lanes = 1, 4 * lanes  # LLVM then packs four registers at once.
    only_moves = not any(isinstance(op, loop.ComputeOp | loop.ReduceOp) for op in nest.walk())
    is_short = plan.size(column) < LONG_COPY
    if only_moves and outer and is_short and index.symbols(plan.extent(column)):
        vectors = min(vectors, 2)  # Every row ends in a short strip, and a copy has no latency.
    length = _whole_repeats(nest, column, lanes) or _strip(plan, column, vectors, lanes)
    strip, lane = plan.split(column, length, "strip", "lane")
    if window:
        tiles, row = window.split_rows(plan)
        outer = [*outer[:-1], tiles]
        plan.reorder([*outer, strip, row, lane])
        plan.step("unroll", row)
    elif later:
        plan.step("innermost", lane)
    for reduction in reductions:
        multiply_singly(plan, reduction)
        if window:
            window.unroll_side(plan, reduction)
    for load in accesses(nest):
        if isinstance(load, loop.LoadOp) and not is_contiguous(load, lane) and plan.can_pack(load):
            plan.pack(load, lane)
    if has_scratch:
        plan.step_or_decline(privatize.__name__, lane)
    share_out(plan, nest, [*outer, strip])
    plan.step("vectorize", lane, lanes)
    for reduction in reductions if window and lanes > 1 else []:
        skip_padded_lines(plan, reduction)


def _vectorize_inner(
    plan: CpuPlan, nest: loop.LoopOp, innermost: dict[loop.LoopOp, VectorAxis], jams: bool
) -> None:
    for op, vector in innermost.items():
        waits = len(innermost) > 1 and _computes_long_row(plan, op, vector)
        column, lanes = plan.merge(vector.names, "flat"), vector.lanes
        length = _strip(plan, column, 1 if jams else plan.preferences.vectors, lanes)
        _, lane = plan.split(column, length, "strip", "lane")
        plan.step("vectorize", lane, lanes)
        if waits:
            plan.step(prefetch_rows.__name__, lane)
    if jams:
        plan.step(jam.__name__, plan.tile(nest.names[-1], JAMMED_ROWS, "tiles", "row")[1])
    if isinstance(nest, loop.ForOp):
        share_out(plan, nest, [x.name for x in nest.axes.data if not x.in_registers])


def _computes_long_row(plan: CpuPlan, op: loop.LoopOp, vector: VectorAxis) -> bool:
    around = op.parent_op()
    if not isinstance(around, loop.ForOp) or not around.names or len(op.names) > len(vector.names):
        return False
    in_memory = any(not isinstance(x.buffer.owner, loop.AllocOp) for x in accesses(around))
    functions = {x.function.data for x in op.body.ops if isinstance(x, loop.ComputeOp)}
    is_long = vector.lanes > 1 and plan.size(*vector.names) >= LONG_ROW
    return in_memory and is_long and not functions.isdisjoint(TRANSCENDENTALS)


def _whole_repeats(nest: loop.LoopOp, column: str, lanes: int) -> int | None:
    """Where a copy reads `column floordiv 3`, strips of three vectors all shuffle alike."""
    atoms = (atom for access in accesses(nest) for atom in index.atoms(access.offset))
    divisors = [x.args[1] for x in atoms if x.kind == "floordiv" and str(x.args[0]) == column]
    length = math.lcm(lanes, *(x for x in divisors if isinstance(x, int)))
    is_copy = all(isinstance(op, loop.AccessOp) for op in nest.body.block.ops)
    return length if is_copy and 2 * lanes < length < 8 * lanes else None


def _strip(plan: CpuPlan, column: str, vectors: int, lanes: int) -> int:
    """A short strip of dynamic length still runs all its registers, so a short axis gets few."""
    if isinstance(plan.extent(column), int):
        return vectors * lanes
    return min(vectors, max(math.ceil(plan.size(column) / lanes), 1)) * lanes


def _narrows(plan: CpuPlan, nest: loop.LoopOp, lanes: int) -> bool:
    """Whether a loop works in 32 bits and stores quantized values, with nothing to gather."""
    stored = (loop.dtype_of(x.value) for x in accesses(nest) if isinstance(x, loop.StoreOp))
    plain = all(is_contiguous(x, nest.names[-1]) and not x.lookups for x in accesses(nest))
    return plain and 1 < lanes == plan.machine.lanes(I32) and {*stored} <= {*DOT_TYPES}


def lanes_for(plan: CpuPlan, op: loop.LoopOp) -> int:
    dtypes = [loop.buffer_type(access.buffer).dtype for access in accesses(op)]
    floats = [dtype for dtype in dtypes if widened(dtype).kind == "f"]
    values = [
        x for inner in op.body.walk() for x in inner.results if not isinstance(inner, loop.AllocOp)
    ]
    widest = max((widened(loop.dtype_of(x)).itemsize for x in values), default=4)
    if widest < 4 and plan.machine.lanes(I32) > 1:
        # Nothing is widened, as in a copy or a maximum of bytes, so they can fill a register.
        return plan.machine.vector_bytes // widest
    return min(map(plan.machine.lanes, floats or dtypes), default=1)


def share_out(plan: CpuPlan, nest: loop.LoopOp, names: Sequence[str]) -> None:
    """Take only as many leading axes as give every thread plenty of tasks."""
    enough = 8 * plan.machine.threads
    count = next((n for n in range(1, len(names)) if plan.size(*names[:n]) >= enough), len(names))
    while count < len(names) and index.symbols(plan.extent(names[count - 1])):
        count += 1  # A symbolic extent may turn out to be 1.
    plan.run_in_parallel(nest, names[:count])
