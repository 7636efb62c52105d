"""The GPU schedule for attention with an online softmax, in the loops that `chain` gives it.

Both products are staged through shared memory as any other is, and the queries only once. The
scores wait there for a team of threads to each query, and the weighted values stay in registers.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from nnopt.dialects import loop
from nnopt.lowering.schedules.gpu.contraction import share_tile, stage_operands
from nnopt.lowering.schedules.gpu.plan import BLOCK_THREADS, GpuPlan
from nnopt.lowering.schedules.gpu.tiles import finest_share
from nnopt.lowering.schedules.primitives import editing


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int

    @staticmethod
    def padded(width: int) -> int:
        """Rounds the values' channels up to a power of two, which threads share evenly."""
        return 1 << max(width - 1, 7).bit_length()

    def fits(self, depth: int, width: int, machine: loop.GpuMachine) -> bool:
        threads, width = min(machine.max_threads, BLOCK_THREADS), self.padded(width)
        operands = depth * (self.queries + self.keys + 8) + self.keys * (width + 4)
        words = operands + (self.keys + 5) * (self.queries + 4) + 2 * threads
        held = self.queries * max(width, self.keys) // threads
        few = 2 * held + 48 <= machine.registers and held <= 32
        return 4 * words <= machine.shared_bytes and few and self.queries <= threads


TILES = (
    # Each tile of keys and values is read once for this many queries, so more is better.
    AttentionTile(64, 32),
    AttentionTile(32, 64),
    AttentionTile(32, 32),
    AttentionTile(16, 64),
    AttentionTile(16, 32),
)


def schedule_attention(plan: GpuPlan, nest: loop.LoopOp) -> bool:
    if (loops := _online_softmax_loops(nest)) is None:
        return False
    start, clear, steps, scores, rows, mixing, finish = loops
    threads = plan.threads(BLOCK_THREADS)
    plan.step("block", *nest.names)
    plan.step("in_shared", start.names[0], 0)
    # A team reads down a column of the scores. Longer rows put those in different banks.
    plan.step("in_shared", scores.names[0], 4)
    plan.step("spread", start.names[0], threads, 1)
    for op in (clear, scores, mixing, finish):
        if len(op.names) != 2:  # Threads share a tile of rows and columns.
            return False
        row, column = op.names
        sums = [x for x in editing.inner_loops(op) if isinstance(x, loop.ReduceOp)]
        tile = finest_share(plan.size(row), plan.size(column), threads)
        if tile is None:
            return False
        for reduction in sums:
            stage_operands(plan, steps.names[0], row, column, reduction.names[0], tile)
        share_tile(plan, row, column, tile)
    plan.step("in_registers", clear.names[0])
    row = rows.names[0]
    plan.step("team", row)
    for over_keys in editing.inner_loops(rows):
        plan.step("spread", over_keys.names[0], threads // plan.size(row), 1)
    plan.step("lead", row)
    return True


def _online_softmax_loops(nest: loop.LoopOp) -> tuple[loop.ForOp, ...] | None:
    """Recognise an online softmax by its dataflow, and give its loops in order."""
    match _loops_in(nest):
        case [start, clear, steps, finish] if steps.axes.data[0].kind == loop.AxisKind.ORDERED:
            inner = _loops_in(steps)
        case _:
            return None
    if len(inner) != 3:
        return None
    scores, rows, mixing = inner
    statistics, weights, accumulator = _written(start), _written(scores), _written(clear)
    is_online = (
        _written(rows) == statistics | weights  # Each step updates the row maxima and the sums,
        and _written(mixing) == accumulator  # and rescales the accumulator as it adds to it.
        and weights | accumulator <= _read(mixing)
        and accumulator <= _read(finish)
    )
    return (start, clear, steps, *inner, finish) if is_online else None


def _loops_in(nest: loop.LoopOp) -> list[loop.ForOp]:
    return [op for op in nest.body.block.ops if isinstance(op, loop.ForOp) and op.names]


def _written(nest: loop.ForOp) -> set[SSAValue]:
    return {store.buffer for store in editing.stores_in(nest)}


def _read(nest: loop.ForOp) -> set[SSAValue]:
    return {load.buffer for load in editing.loads_in(nest)}
