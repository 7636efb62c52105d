"""Kernels that write each row in pieces, as a concatenation or a reflecting pad does."""

from __future__ import annotations

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.plan import CpuPlan, accesses, is_contiguous
from nnopt.lowering.schedules.primitives.joining import can_join, shared_axes

MANY_ROWS = 64
"""With fewer rows than this, the threads need the axes within a row too."""

SHORT_PIECE = 256
"""A pass of its own over pieces this short wastes much of each cache line and prefetch."""

WIDE_PIECE = 16
"""Unless one piece fills a vector, the lanes do better to run across the rows."""

TINY_PIECE = 4
"""So few elements are moved faster one by one than by a gather or a masked vector."""


def join_pieces(plan: CpuPlan, _: loop.LoopOp) -> bool:
    """Write all the pieces of a row before the next row, so the result takes one pass."""
    nests = [op for op in plan.kernel.body.block.ops if isinstance(op, loop.ForOp)]
    if not can_join(plan.kernel) or not (count := shared_axes(nests)):
        return False
    if any(op.regions for nest in nests for op in nest.body.block.ops):
        return False
    sizes = [plan.size(*nest.names[count:]) for nest in nests]
    if plan.size(*nests[0].names[:count]) < MANY_ROWS:
        return False
    if min(sizes) > SHORT_PIECE or max(sizes) < WIDE_PIECE:
        return False
    widest = nests[sizes.index(max(sizes))]
    if not all(is_contiguous(access, widest.names[-1]) for access in accesses(widest)):
        return False
    plan.step("join", nests[0].names[count - 1])
    for nest in nests:
        extents = [axis.extent for axis in nest.axes.data]
        if not index.symbols(*extents) and plan.size(*nest.names) <= TINY_PIECE:
            plan.step("unroll", *nest.names)
    return True
