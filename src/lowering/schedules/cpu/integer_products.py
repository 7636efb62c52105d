"""What the schedules for a board's products of small integers have in common."""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.dialects import index, loop
from nnopt.lowering.analysis.contractions import integer_loads, sole_contraction
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.core import can_repeat

LONE_FILTER_CHANNELS = 8
"""With fewer, a lone filter does better as a sliding window, or with lanes along its results."""


@dataclass(frozen=True)
class IntegerProduct:
    """The axes of the results are sorted by the operands that they index."""

    nest: loop.LoopOp
    reduction: loop.ReduceOp
    x: loop.LoadOp
    w: loop.LoadOp
    batch: list[str]
    rows: list[str]
    column: str
    """It goes through the filters. It is not the last axis if the result is stored transposed."""


def has_fixed_sizes(nest: loop.LoopOp) -> bool:
    extents = (x.extent for op in nest.walk() if isinstance(op, loop.LoopOp) for x in op.axes.data)
    return all(isinstance(extent, int) and extent > 0 for extent in extents)


def integer_product(plan: CpuPlan, nest: loop.LoopOp) -> IntegerProduct | None:
    """Matches a convolution or a matrix product. Its groups get an axis of their own."""
    reduction = sole_contraction(nest) if isinstance(nest, loop.ForOp) else None
    if reduction is None or not reduction.names or not has_fixed_sizes(nest):
        return None
    if (loads := integer_loads(reduction)) is None:
        return None
    plan.separate_groups(loads, nest.names)
    for x, w in sorted((loads, loads[::-1]), key=lambda pair: not plan.can_pack(pair[1])):
        in_x, in_w = index.variables(*x.indices), index.variables(*w.indices)
        columns = [name for name in nest.names if name in in_w - in_x]
        is_deep = plan.size(reduction.names[-1]) >= LONE_FILTER_CHANNELS
        # Beside a lone filter the pixels serve as columns, unless their windows are padded.
        if in_w.isdisjoint(nest.names) and x.is_padded and is_deep and plan.can_pack(w):
            columns = [plan.split(nest.names[-1], 1, "pixel", "filter")[1]]
        if columns and not w.is_padded and (plan.can_pack(w) or columns[-1] == nest.names[-1]):
            others = [name for name in nest.names if name != columns[-1]]
            batch, rows = [n for n in others if n in in_w], [n for n in others if n not in in_w]
            return IntegerProduct(nest, reduction, x, w, batch, rows, columns[-1])
    return None


def whole_tiles(plan: CpuPlan, axis: str, size: int, outer: str, inner: str) -> tuple[str, str]:
    """The last tile overlaps the one before if it can, as code of its own would cost flash."""
    names, extent = (plan.unused(outer), plan.unused(inner)), plan.size(axis)
    overlaps = extent > size and extent % size != 0 and can_repeat(plan.state.loop_of(axis))
    plan.step_or_decline("overlap" if overlaps else "split", axis, size, *names)
    return names
