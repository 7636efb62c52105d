"""The cycles that a loop nest would take, with its vectors along one axis or another.

It counts instructions and idle lanes, and knows nothing of caches. That serves to rank the ways to
vectorize one nest, which all move the same data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import Operation

from nnopt.dialects import index, loop
from nnopt.dialects.primitives import TRANSCENDENTALS
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.analysis.lanes import access_cycles, gather_cycles
from nnopt.lowering.schedules.plan import CpuPlan, accesses

ARITHMETIC = 0.5
FUNCTION = 10
"""A function such as `exp` expands to about twenty instructions."""

COMBINING = 4
"""Each halving of a vector's lanes waits for a shuffle and then for the operation."""

DYNAMIC_REDUCTION = 64
"""A reduction of dynamic length counts as at least this long, whatever its hint is.

To gather across a long one loses far more than to run the lanes along a short one.
"""


@dataclass(frozen=True)
class VectorAxis:
    """Neighbouring axes of one loop that would be merged, and run across the lanes."""

    names: tuple[str, ...]
    lanes: int


@dataclass
class CostModel:
    plan: CpuPlan
    nest: loop.LoopOp

    def outer_cycles(self, vector: VectorAxis) -> float:
        """The lanes hold different results, and each runs the inner loops for itself."""
        return self._cycles(self.nest, vector)

    def inner_cycles(self, vectors: dict[loop.LoopOp, VectorAxis]) -> float:
        """Each innermost loop has its own vector axis, and all else is scalar."""

        def cycles(op: Operation) -> float:
            if not isinstance(op, loop.LoopOp):
                return self._cycles(op, None)
            if (vector := vectors.get(op)) is None:
                return self.plan.size(*op.names) * sum(map(cycles, op.body.block.ops))
            halvings = math.log2(vector.lanes) * isinstance(op, loop.ReduceOp)
            return self._cycles(op, vector) + COMBINING * halvings

        return cycles(self.nest)

    @cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self.plan.kernel)

    def _cycles(self, op: Operation, vector: VectorAxis | None) -> float:
        if isinstance(op, loop.LoopOp):
            across = vector.names if vector and vector.names[-1] in op.names else ()
            trips = self._trips(op)
            if vector and across:
                others = max(self.plan.size(*(x for x in op.names if x not in across)), 1)
                trips = others * math.ceil(trips / others / vector.lanes)
            return trips * sum(self._cycles(inner, vector) for inner in op.body.block.ops)
        if isinstance(op, loop.AccessOp):
            return self._access_cycles(op, vector) if vector else 1
        if isinstance(op, loop.ComputeOp):
            return FUNCTION if op.function.data in TRANSCENDENTALS else ARITHMETIC
        return 0

    def _trips(self, op: loop.LoopOp) -> int:
        is_dynamic = index.symbols(*map(self.plan.extent, op.names))
        least = DYNAMIC_REDUCTION if is_dynamic and isinstance(op, loop.ReduceOp) else 0
        return max(self.plan.size(*op.names), least)

    def _access_cycles(self, op: loop.AccessOp, vector: VectorAxis) -> float:
        axis = vector.names[-1]
        if any(axis in self._dataflow.axes_of(x.owner) for x in op.lookups):
            return gather_cycles(op, vector.lanes)
        cycles = access_cycles(op, op.offset, axis, vector.lanes)
        return 1 if cycles > 1 and self._is_laid_out_at_will(op) else cycles

    def _is_laid_out_at_will(self, op: loop.AccessOp) -> bool:
        """Under outer vectorization, constants get packed and scratch gets a row for each lane."""
        owner = op.buffer.owner
        is_scratch = isinstance(owner, loop.AllocOp) and self.nest.is_ancestor(owner)
        return is_scratch or (isinstance(op, loop.LoadOp) and self.plan.can_pack(op))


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
