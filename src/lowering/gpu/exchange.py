"""Combining one value from each thread of a group, so that all of them have the result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from nnopt.dialects import gpux, index, loop
from nnopt.dialects.dtypes import DType
from nnopt.dialects.gpux import WARP
from nnopt.dialects.index import Index
from nnopt.dialects.parameters import Word

FAN_IN = 16
"""Without warps, this many threads of a large group gather the others' values first."""


@dataclass(frozen=True)
class ThreadGroup:
    """Consecutive threads that work on one iteration together: a block, or a team within it."""

    size: int
    lane: Index
    """A thread's position in its group."""
    team: loop.Axis | None = None

    @property
    def number(self) -> Index:
        return 0 if self.team is None else index.variable(self.team.name)


@dataclass
class Exchange:
    """Writes the ops of an all-reduce. Barriers are placed later, as for any other ops."""

    threads: int
    has_warps: bool
    new_name: Callable[[str, Index], str]
    buffers: dict[tuple[DType, int], loop.AllocOp] = field(default_factory=dict)

    def combine(self, function: str, value: SSAValue, group: ThreadGroup) -> list[Operation]:
        """Returns ops whose last gives the group's total. A group of one thread needs none."""
        ops: list[Operation] = []
        lane, first, count = group.lane, group.number * group.size, group.size
        shuffles = self.has_warps and self.threads % WARP == 0
        if shuffles and (count % WARP == 0 or WARP % count == 0):
            distance = min(count, WARP)
            while distance := distance // 2:
                other = gpux.ShuffleOp.of(value, distance)
                both = loop.ComputeOp.of(function, [value, other.result], loop.dtype_of(value))
                ops, value = [*ops, other, both], both.result
            if count <= WARP:
                return ops
            first, count = group.number * (count // WARP), count // WARP
            shared = self._buffer(value, self.threads // WARP)
            store = loop.StoreOp.of(value, shared, [first + lane // WARP])
            ops.append(gpux.GuardOp.of(lane % WARP, 1, [store]))
        elif count > 1:
            shared = self._buffer(value, self.threads)
            store = loop.StoreOp.of(value, shared, [first + lane])
            ops.append(gpux.GuardOp.of(lane, count, [store]))
            if count > 2 * FAN_IN and count % FAN_IN == 0:
                part = self._gather(function, shared, first + lane, count // FAN_IN, FAN_IN)
                store = loop.StoreOp.of(part.result, shared, [first + lane])
                ops.append(gpux.GuardOp.of(lane, FAN_IN, [part, store]))
                count = FAN_IN
        else:
            return ops
        return [*ops, self._gather(function, shared, first, count, 1)]

    def _buffer(self, value: SSAValue, size: int) -> SSAValue:
        key = loop.dtype_of(value), size
        if key not in self.buffers:
            alloc = self.buffers[key] = loop.AllocOp.of(loop.BufferType.of(key[0], [size]))
            alloc.space, alloc.result.name_hint = Word("shared"), "partials"
        return self.buffers[key].result

    def _gather(
        self, function: str, shared: SSAValue, first: Index, count: int, stride: int
    ) -> loop.ReduceOp:
        axis = loop.Axis(self.new_name("peer", count), count, loop.AxisKind.UNROLL)
        load = loop.LoadOp.of(shared, [first + stride * index.variable(axis.name)])
        return loop.ReduceOp.of(function, [axis], Block([load]), load.result)
