"""Rules that share each reduction among threads: softmax, norms, sums and matrix-vector products.

A row goes to a team of at most a warp, which combines by shuffles and never waits for the rest
of its block. A long row, or one of few, goes to a whole block. A sum that even then would leave
the device idle is cut into slices, and a second launch combines them.
"""

from __future__ import annotations

from nnopt.dialects import index, loop
from nnopt.dialects.gpux import WARP
from nnopt.lowering.schedules.gpu.binding import needs_lead
from nnopt.lowering.schedules.gpu.limits import EXCHANGE_BYTES
from nnopt.lowering.schedules.gpu.plan import BLOCK_THREADS, GpuPlan, power_of_two, runs_along
from nnopt.lowering.schedules.gpu.streaming import schedule_elementwise
from nnopt.lowering.schedules.plan import accesses
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.recomputation import scratch_stored_by

SHORT_ROW = 8
"""Up to this length a row is one sector of memory, and one thread reads it as fast as a team."""

PER_THREAD = 16
"""The elements of a row that suit one thread: four vector loads in flight, in few registers."""

MAX_KEPT = 64
"""The most elements of a row that a thread keeps in registers."""

LONG_SUM = 256
"""The terms that one thread may add in the time that a second launch would take."""


def schedule_long_sum(plan: GpuPlan, nest: loop.LoopOp) -> bool:
    inner = editing.inner_loops(nest)
    if len(inner) != 1 or not isinstance(reduction := inner[0], loop.ReduceOp):
        return False
    extents = [axis.extent for axis in reduction.axes.data]
    if not plan.is_independent(nest) or index.variables(*extents):
        return False
    terms, results = plan.likely(*reduction.names), plan.likely(*nest.names)
    sharers = plan.threads(2 * BLOCK_THREADS) if _suits_teams(plan, nest) else 1
    # Eight warps on each multiprocessor keep enough loads in flight to fill the memory bus.
    wanted = plan.machine.processors * 8 * WARP // max(results * sharers, 1)
    slices = min(wanted, terms // (sharers * PER_THREAD), 1024)
    if slices < 2 or terms < LONG_SUM * min(sharers, 128):
        return False
    length = -(-terms // (slices * PER_THREAD)) * PER_THREAD
    if index.symbols(*extents):  # The sum may be far longer, and then has more slices.
        length = max(length, LONG_SUM)
    part, _ = plan.split(plan.merge_sum(reduction, "term"), length, "slice", "part")
    plan.step("partial", part)
    first = plan.state.loop_of(part)
    if not (sharers > 1 and schedule_rows(plan, first)) and not schedule_elementwise(plan, first):
        return False
    return schedule_rows(plan, nest) or schedule_elementwise(plan, nest)


def schedule_rows(plan: GpuPlan, nest: loop.LoopOp) -> bool:
    """A row that several loops read is kept in the registers of the threads that share it."""
    return _share_rows(plan, nest, keeps=True)


def schedule_rows_again(plan: GpuPlan, nest: loop.LoopOp) -> bool:
    """If registers cannot hold the row, each loop computes it again from the cache."""
    return _share_rows(plan, nest, keeps=False)


def _suits_teams(plan: GpuPlan, nest: loop.LoopOp) -> bool:
    """Whether the threads of a row would coalesce better than those of neighbouring rows."""
    passes = editing.inner_loops(nest)
    if not passes or max(plan.size(*op.names) for op in passes) <= SHORT_ROW:
        return False
    loads = [(plan.moved(load), op, load) for op in passes for load in editing.loads_in(op)]
    if not loads:
        return True
    _, op, load = max(loads, key=lambda entry: entry[0])
    if plan.can_pack(load) and len(op.names) == 1:
        return True
    along = plan.size(op.names[-1]) >= SHORT_ROW - 1 and runs_along(load, op.names[-1])
    few = plan.likely(*nest.names) < WARP
    return along or few or not any(runs_along(load, name) for name in nest.names)


def _share_rows(plan: GpuPlan, nest: loop.LoopOp, keeps: bool) -> bool:
    passes = editing.inner_loops(nest)
    flat = all(op.parent_op() is nest and op.names for op in passes)
    if not flat or not plan.is_independent(nest):
        return False
    if any(x.is_padded and isinstance(x.buffer.owner, loop.AllocOp) for x in accesses(nest)):
        return False  # A row that is read past its end stays in memory.
    fillers = [op for op in passes if _fills_row(op, nest)]
    several = len(passes) > 1 and max(plan.size(*op.names) for op in passes) > 4 * SHORT_ROW
    # One thread to a column would make several slow passes. Caches forgive a team's strides.
    if not (_suits_teams(plan, nest) or (several and plan.likely(*nest.names) < 4096)):
        return False
    if not keeps:
        for op in fillers:
            plan.step_or_decline("recompute", op.names[0])
        passes, fillers = editing.inner_loops(nest), []
    if any(isinstance(op, loop.AllocOp) for op in nest.walk()) and not fillers:
        return False
    for op in passes:
        if isinstance(op, loop.ReduceOp) and len(op.names) == 1:
            plan.pack_along(op, op.names[0])

    rows = plan.merge(nest.names, "rows")
    names = [plan.merge(op.names, "cell") for op in passes]
    lanes = min(plan.lanes(accesses(op), name) for op, name in zip(passes, names, strict=True))
    threads = _threads_for_row(plan, rows, names, lanes)
    if fillers and not all(index.at_most(plan.extent(n), MAX_KEPT * threads) for n in names):
        return False
    teams = min(plan.threads(BLOCK_THREADS) // threads, power_of_two(plan.likely(rows)))
    if threads <= WARP and teams > 1:
        group, rows = plan.whole_tiles(rows, teams, "group", "row")
        plan.step("block", group)
        plan.step("team", rows)
    else:
        plan.step("block", rows)
    for name in names:
        plan.step("spread", name, threads, lanes)
    if any(map(needs_lead, nest.body.block.ops)):
        plan.step("lead", rows)
    for op in fillers:
        plan.step("in_registers", op.names[0])
    return True


def _fills_row(op: loop.LoopOp, nest: loop.LoopOp) -> bool:
    return any(nest.is_ancestor(alloc) for alloc in scratch_stored_by(op))


def _threads_for_row(plan: GpuPlan, rows: str, names: list[str], lanes: int) -> int:
    longest = max(names, key=plan.size)
    few = plan.likely(rows) < plan.machine.processors
    if not index.at_most(plan.extent(longest), 1 << 62):
        wanted = 2 * BLOCK_THREADS if few else WARP
    else:
        length = plan.size(longest)
        # With few rows the wait for memory is all the time, so each thread loads only once.
        wanted = -(-length // (4 if few else PER_THREAD))
        wanted = max(wanted, min(-(-length // lanes), WARP // lanes))  # A cache line at least.
    room = 1 << max(plan.machine.shared_bytes // EXCHANGE_BYTES, 1).bit_length() - 1
    # At 512 threads, each may still have 128 registers.
    return plan.threads(min(wanted, 512, room))
