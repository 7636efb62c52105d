"""Which axes of a loop run straight on into one another in memory, so that they can be merged."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.plan import CpuPlan, accesses


def contiguous_run(plan: CpuPlan, op: loop.LoopOp, names: Sequence[str]) -> tuple[str, ...]:
    """Gives the last axes, as far as every access runs straight on from one into the next."""
    count = 1
    while count < len(names):
        outer, inner = names[-count - 1], names[-count]
        if index.variables(plan.extent(outer), plan.extent(inner)):
            break  # As in the short last tile of an outer loop.
        if not all(runs_on(plan, access, outer, inner) for access in accesses(op)):
            break
        count += 1
    return tuple(names[-count:])


def runs_on(plan: CpuPlan, access: loop.AccessOp, outer: str, inner: str) -> bool:
    padded = index.variables(*(p.index or 0 for p in access.at.data if p.padded))
    steps = [index.stride_along(access.offset, name) for name in (outer, inner)]
    if steps[1] is None or {outer, inner} & padded:
        return False
    return steps[0] == steps[1] * plan.extent(inner)
