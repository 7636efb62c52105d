"""Why a scheduled CPU kernel is expected to run far from its bound, at the typical sizes.

The bound has every op in full vectors of contiguous lanes, on all the threads. Like the cost
model, this counts instructions and knows nothing of caches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from xdsl.ir import Block

from nnopt.costs.loops import looks_up, movement_of
from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import F32
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.analysis.dataflow import Dataflow

FAR = 2
"""A cause is named if it alone would make the kernel take this many times as long."""

NOTICEABLE = 100_000
"""It must also cost this many instructions, some tens of microseconds."""

SCALAR = "much of its work is scalar"
IDLE_LANES = "its vector axis is shorter than a register"
GATHERS = "it gathers or scatters its lanes one by one"
ONE_THREAD = "it runs on one thread"


def slowdowns(kernel: loop.KernelOp, machine: loop.Machine) -> list[str]:
    """Lists the causes, the costliest first."""
    count = _InstructionCount(kernel, machine)
    count.add(kernel.body.block, [], 1)
    least = max((FAR - 1) * count.bound, NOTICEABLE)
    ranked = sorted(count.lost.items(), key=lambda entry: -entry[1])
    return [cause for cause, lost in ranked if lost >= least]


class _InstructionCount:
    def __init__(self, kernel: loop.KernelOp, machine: loop.Machine) -> None:
        self.kernel, self.lanes, self.threads = kernel, machine.lanes(F32), machine.threads
        self.bound = 0.0
        self.lost: defaultdict[str, float] = defaultdict(float)

    def add(self, block: Block, axes: Sequence[Axis], trips: int) -> None:
        vector = next((axis for axis in axes if axis.kind == AxisKind.VECTOR), None)
        busy = max(min(vector.lanes, index.size_hint(vector.extent)), 1) if vector else 1
        ops = 0
        for op in block.ops:
            if isinstance(op, loop.LoopOp):
                own = index.size_hint(op.trips)
                self.add(op.body.block, [*axes, *op.axes.data], trips * own)
            elif isinstance(op, loop.AccessOp | loop.ComputeOp):
                ops += 1
                if vector and isinstance(op, loop.AccessOp) and self._gathers(op, vector, axes):
                    self.lost[GATHERS] += trips / busy * movement_of(op, vector.lanes).one_by_one
        least = ops * trips / max(self.lanes, 1)
        self.bound += least
        if vector is None or busy < vector.lanes or 2 * busy < self.lanes:
            self.lost[IDLE_LANES if vector else SCALAR] += ops * trips / busy - least
        if not any(x.kind == AxisKind.PARALLEL and index.size_hint(x.extent) > 1 for x in axes):
            self.lost[ONE_THREAD] += least * (self.threads - 1)

    def _gathers(self, op: loop.AccessOp, vector: Axis, axes: Sequence[Axis]) -> bool:
        if op.lookups and looks_up(op, vector.name, self._dataflow.axes_of):
            return True
        if index.stride_along(offset := op.offset, vector.name) in (0, 1):
            return False
        # Neighbours along another axis of the tile are moved as words, or as a transposed square.
        if any(x.in_registers and index.stride_along(offset, x.name) == 1 for x in axes):
            return False
        offset = index.rejoin_within(offset, self._dataflow.extents)
        return movement_of(op, vector.lanes).along(offset, vector.name) > vector.lanes

    @cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self.kernel)
