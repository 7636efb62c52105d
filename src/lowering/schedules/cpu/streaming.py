"""Schedules for loops that are bound by memory: elementwise ops, windows, reductions and norms.

Outer vectorization runs the lanes across the results. It suits neighbouring results that read
neighbouring elements, as in an elementwise op, a pool or a depthwise convolution. Inner
vectorization runs them along each result's own loops, as in a softmax or a sum over the last axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index, loop
from nnopt.dialects.dots import DOT_TYPES
from nnopt.dialects.dtypes import I32, widened
from nnopt.lowering.analysis.contractions import fills_word
from nnopt.lowering.schedules.dots import multiply_singly
from nnopt.lowering.schedules.plan import CpuPlan, accesses, is_contiguous

SMALL_WINDOW = 7
"""A window's last axis is unrolled up to this size, so that neighbouring results share loads."""

LARGEST_SQUARE = 16
"""A register holds more bytes than this, but a square of them would not fit in the registers."""

SMALL_BODY = 12
"""A body of more ops is not worth a copy for each row of a square; it hides the gathers anyway."""


def schedule_ordered(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """A loop with an ordered axis keeps its order, but an independent last axis can be vectors."""
    loops = [op for op in nest.walk() if isinstance(op, loop.LoopOp)]
    if all(axis.kind == loop.AxisKind.PLAIN for op in loops for axis in op.axes.data):
        return False
    last, lanes = nest.axes.data[-1], _lanes(plan, nest)
    contiguous = all(is_contiguous(access, last.name) for access in accesses(nest))
    if len(loops) == 1 and last.kind == loop.AxisKind.PLAIN and contiguous:
        plan.step(
            "vectorize",
            plan.split(last.name, plan.preferences.vectors * lanes, "strip", "lane")[1],
            lanes,
        )
    return True


def schedule_choices(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Unroll the axes that `loop.choose` goes by, so that a small transform is straight code."""
    choices = [op for op in nest.walk() if isinstance(op, loop.ChooseOp)]
    periods = {name: len(op.options) for op in choices for name in index.variables(*op.indices)}
    if not periods or nest.names[-1] in periods:
        return False
    column, lanes = nest.names[-1], _lanes(plan, nest)
    unrolled = [
        name if plan.extent(name) == period else plan.split(name, period, f"t{name}", f"p{name}")[1]
        for name, period in periods.items()
    ]
    _, lane = plan.split(column, lanes, "strip", "lane")
    outer = [name for name in nest.names if name not in (*unrolled, lane)]
    plan.reorder([*outer, *unrolled, lane])
    _share_out(plan, nest, outer)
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
    lanes = min(_lanes(plan, nest), LARGEST_SQUARE)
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
    _share_out(plan, nest, plan.transpose_in_squares(rows[0], column, lanes))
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
    if all(_runs_on(plan, access, others[-1], last) for access in accesses(nest)):
        return False
    strip, lane = plan.split(others[-1], lanes, "strip", "lane")
    plan.reorder([*others[:-1], strip, last, lane])
    _share_out(plan, nest, [*others[:-1], strip])
    plan.step("unroll", last)
    plan.step("vectorize", lane, lanes)
    return True


def vectorize_outer(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    inner = [op for op in nest.body.walk() if isinstance(op, loop.LoopOp | loop.AllocOp)]
    reductions = [op for op in inner if isinstance(op, loop.ReduceOp)]
    if not isinstance(nest, loop.ForOp) or len(reductions) < len(inner):
        return False
    column = nest.names[-1]
    reads = [a for op in reductions for a in accesses(op) if not _packable(plan, a)]
    if not all(is_contiguous(read, column) for read in reads):
        along_sum = (
            is_contiguous(read, op.names[-1]) for op in reductions for read in accesses(op)
        )
        if all(along_sum) and plan.size(reductions[0].names[-1]) >= _lanes(plan, nest):
            return False

    column = _merge_contiguous(plan, nest, nest.names)
    outer, lanes = nest.names[:-1], _lanes(plan, nest)
    slides = bool(outer) and any(len(op.names) > 1 for op in reductions)
    vectors = _window_vectors(plan, column, lanes) if slides else plan.preferences.vectors
    if not reductions and _narrows(plan, nest, lanes) and plan.size(column) >= 4 * lanes:
        vectors, lanes = 1, 4 * lanes  # LLVM then packs four registers at once.
    strip, lane = plan.split(column, vectors * lanes, "strip", "lane")
    if slides:
        tiles, row = plan.split(outer[-1], _window_rows(plan, outer[-1], vectors), "tile", "row")
        outer = [*outer[:-1], tiles]
        plan.reorder([*outer, strip, row, lane])
        plan.step("unroll", row)
    for reduction in reductions:
        multiply_singly(plan, reduction)
        last = [axis for axis in reduction.axes.data if not axis.is_dot][-1]
        if slides and isinstance(last.extent, int) and last.extent <= SMALL_WINDOW:
            plan.step("unroll", last.name)
    for load in accesses(nest):
        if isinstance(load, loop.LoadOp) and not is_contiguous(load, lane) and plan.can_pack(load):
            plan.pack(load, lane)
    _share_out(plan, nest, [*outer, strip])
    plan.step("vectorize", lane, lanes)
    return True


def vectorize_inner(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    for op in list(nest.walk()):
        if isinstance(op, loop.LoopOp) and not any(
            isinstance(x, loop.LoopOp) for x in op.body.walk()
        ):
            column, lanes = _merge_contiguous(plan, op, op.names), _lanes(plan, op)
            _, lane = plan.split(column, plan.preferences.vectors * lanes, "strip", "lane")
            plan.step("vectorize", lane, lanes)
    if isinstance(nest, loop.ForOp):
        _share_out(plan, nest, nest.names)
    return True


def _narrows(plan: CpuPlan, nest: loop.LoopOp, lanes: int) -> bool:
    """Whether a loop works in 32 bits and stores quantized values, with nothing to gather."""
    stored = (loop.dtype_of(x.value) for x in accesses(nest) if isinstance(x, loop.StoreOp))
    plain = all(is_contiguous(x, nest.names[-1]) and not x.lookups for x in accesses(nest))
    return plain and 1 < lanes == plan.machine.lanes(I32) and {*stored} <= {*DOT_TYPES}


def _packable(plan: CpuPlan, access: loop.AccessOp) -> bool:
    return isinstance(access, loop.LoadOp) and plan.can_pack(access)


def _lanes(plan: CpuPlan, op: loop.LoopOp) -> int:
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


def _merge_contiguous(plan: CpuPlan, op: loop.LoopOp, names: Sequence[str]) -> str:
    """Merge the last axes as far as every access runs straight on from one into the next."""
    count = 1
    while count < len(names):
        outer, inner = names[-count - 1], names[-count]
        if index.variables(plan.extent(outer), plan.extent(inner)):
            break  # As in the short last tile of an outer loop.
        if not all(_runs_on(plan, access, outer, inner) for access in accesses(op)):
            break
        count += 1
    return plan.merge(names[-count:], "flat")


def _runs_on(plan: CpuPlan, access: loop.AccessOp, outer: str, inner: str) -> bool:
    padded = index.variables(*(p.index or 0 for p in access.at.data if p.padded))
    steps = [index.stride_along(access.offset, name) for name in (outer, inner)]
    if steps[1] is None or {outer, inner} & padded:
        return False
    return steps[0] == steps[1] * plan.extent(inner)


def _window_vectors(plan: CpuPlan, column: str, lanes: int) -> int:
    return 2 if plan.machine.vector_registers >= 32 and plan.size(column) % (2 * lanes) == 0 else 1


def _window_rows(plan: CpuPlan, axis: str, vectors: int) -> int:
    """Chooses how many results to unroll, so that their sums and inputs fit in registers."""
    most = max(min((plan.machine.vector_registers - 2 * vectors) // (2 * vectors), 8), 1)
    return min(range(most, most // 2, -1), key=lambda rows: plan.size(axis) % rows != 0)


def _share_out(plan: CpuPlan, nest: loop.LoopOp, names: Sequence[str]) -> None:
    """Take only as many leading axes as give every thread plenty of tasks."""
    enough = 8 * plan.machine.threads
    count = next((n for n in range(1, len(names)) if plan.size(*names[:n]) >= enough), len(names))
    while count < len(names) and index.symbols(plan.extent(names[count - 1])):
        count += 1  # A symbolic extent may turn out to be 1.
    plan.run_in_parallel(nest, names[:count])
