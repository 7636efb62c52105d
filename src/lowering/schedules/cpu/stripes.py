"""Reading a wide matrix in stripes, where a single row multiplies it.

Going down one panel takes a few cache lines from each row of the matrix. If the rows lie a power
of two apart, those lines all share a few cache sets, and come at under half the usual speed. So a
task takes a stripe of panels, and goes across all of them for a few steps of the sum at a time.
"""

from __future__ import annotations

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.cpu.blocking import TASKS_PER_THREAD
from nnopt.lowering.schedules.cpu.microkernel import Contraction
from nnopt.lowering.schedules.plan import CpuPlan, is_contiguous
from nnopt.lowering.schedules.primitives.partial_results import chunk
from nnopt.lowering.schedules.primitives.versions import few_rows

WIDEST = 16
"""So many panels make runs of a page or so, and wider stripes gain no more."""

STEPS = 4
"""Each step of a chunk is a stream for the prefetcher, but each chunk reloads the partial sums."""


def suits_stripes(
    plan: CpuPlan, match: Contraction, panel: str, rows: list[str], lane: str
) -> bool:
    """Whether a plain matrix has several panels, and a tile has one row or may have."""
    panels = plan.extent(panel)
    is_matrix = len(match.summed) == 1 and is_contiguous(match.b, lane) and not match.b.is_padded
    if not is_matrix or panels == 1 or index.variables(panels) or plan.argument_of(match.b) is None:
        return False
    heights = [*map(plan.extent, rows)]
    return all(x == 1 or (index.symbols(x) and not index.variables(x)) for x in heights)


def split_stripes(plan: CpuPlan, panel: str, is_one_row: bool) -> tuple[str, str]:
    """Gives the axes of the stripes, and of the panels within one."""
    threads = plan.machine.threads
    parts = threads if is_one_row or threads == 1 else TASKS_PER_THREAD * threads
    names = plan.unused("stripe"), plan.unused("across")
    plan.step("divide", panel, parts, WIDEST, *names)
    return names


def split_steps(plan: CpuPlan, summed: str) -> str:
    """Cuts a sum into the chunks for which a stripe is crossed once, and gives their axis."""
    return plan.split(summed, STEPS, "chunk", "part")[0]


def spare_single_row(plan: CpuPlan, match: Contraction, stripe: str, inner: list[str]) -> None:
    """Adds a version that copies nothing, for runs in which the rows do not fill a tile."""
    (panel, tile, row, lane), (summed,) = inner, match.summed
    lanes = plan.machine.lanes(loop.dtype_of(match.reduction.result))
    plan.step(few_rows.__name__, stripe, row)
    plan.reorder([f"{tile}_few", f"{panel}_few"])
    chunks = split_steps(plan, f"{summed}_few")
    plan.step("unroll", plan.state.loop_of(chunks).names[-1])
    plan.step("vectorize", f"{lane}_few", lanes)
    plan.step(chunk.__name__, chunks, f"{tile}_few")
