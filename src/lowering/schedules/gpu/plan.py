"""A GPU rule works on a plan: a draft of the kernel, the machine, and moves that rules share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation

from nnopt.abi.gpu import VECTOR_BYTES
from nnopt.dialects import index, loop
from nnopt.lowering.schedules.plan import Draft
from nnopt.lowering.schedules.primitives import editing

BLOCK_THREADS = 128
"""Four warps, one for each scheduler of a multiprocessor. Larger blocks spread less evenly."""

SYMBOLIC_SIZE = 512
"""The most that is assumed of sizes with symbols. It leans to the short inputs of a server."""


@dataclass
class GpuPlan(Draft):
    machine: loop.GpuMachine

    def unused(self, stem: str) -> str:
        """A name is also taken while the axes that a primitive named after it exist."""
        names = self.kernel.axes
        return loop.unused_name(stem, {*names, *(name.removesuffix("_t") for name in names)})

    def threads(self, wanted: int) -> int:
        """Rounds a thread count up to a power of two, within the machine's limit."""
        return min(power_of_two(wanted), 1 << self.machine.max_threads.bit_length() - 1)

    def likely(self, *names: str) -> int:
        """The likely number of iterations of the axes together."""
        symbolic = [name for name in names if index.symbols(self.extent(name))]
        others = [name for name in names if name not in symbolic]
        return self.size(*others) * min(self.size(*symbolic), SYMBOLIC_SIZE)

    def moved(self, load: loop.LoadOp) -> int:
        """The likely number of different elements that a load reads."""
        size = index.size_hint(loop.buffer_type(load.buffer).size)
        return min(self.size(*editing.axes_used(load.result, self.kernel)), size)

    def launch(self, name: str) -> None:
        """Give one thread to each iteration of a loop's first axis."""
        group, own = self.split(name, self.threads(BLOCK_THREADS), "group", "t")
        self.step("block", group)
        self.step("thread", own)

    def merge_sum(self, reduction: loop.ReduceOp, merged: str) -> str:
        """Give a reduction one axis, and make it independent of the ops around it."""
        around = reduction.parent_op()
        if around is not None and editing.sources(reduction.result, around) != [reduction]:
            self.step("sink", reduction.names[0])
        return self.merge(reduction.names, merged)

    def whole_tiles(self, name: str, size: int, outer: str, inner: str) -> tuple[str, str]:
        """Split an axis of results into tiles that are all full."""
        if self.extent(name) % size != 0:
            self.step_or_decline("pad", name, size)
        return self.split(name, size, outer, inner)

    def lanes(self, ops: Sequence[loop.AccessOp], name: str, most: int = 4) -> int:
        """The widest vector in which these accesses can all move along an axis."""
        widest = max((loop.buffer_type(op.buffer).dtype.itemsize for op in ops), default=4)
        options = (n for n in (8, 4, 2) if n <= min(most, VECTOR_BYTES // widest))
        fitting = (n for n in options if editing.divides(n, self.extent(name)))
        return next((n for n in fitting if all(self.is_vector(op, name, n) for op in ops)), 1)

    def is_vector(self, access: loop.AccessOp, name: str, lanes: int) -> bool:
        """Whether aligned runs of an axis touch one aligned vector, or all one element."""
        lane, extents = index.variable("#lane"), {"#lane": lanes}
        run = {name: lanes * index.variable(name) + lane}
        offset = index.rejoin(index.substitute(access.offset, run, extents))
        tests = [p.index or 0 for p in access.at.data if p.padded]
        tested = index.variables(*(index.substitute(x, run, extents) for x in tests))
        if "#lane" in tested or (access.lookups and name in self._lookup_axes(access)):
            return False
        if "#lane" not in index.variables(offset):
            return True
        return index.stride_along(offset, "#lane") == 1 and (offset - lane) % lanes == 0

    def _lookup_axes(self, access: loop.AccessOp) -> frozenset[str]:
        return frozenset().union(*(editing.axes_used(x, self.kernel) for x in access.lookups))

    def pack_along(self, op: Operation, name: str) -> None:
        """Rearrange the constants that `op` reads so that an axis runs along their rows."""
        for load in editing.loads_in(op):
            across = name in index.variables(load.offset) and not runs_along(load, name)
            if across and self.can_pack(load):
                self.pack(load, name)

    def is_independent(self, nest: loop.LoopOp) -> bool:
        """Whether all the axes of a nest, at any depth, are plain and have fixed extents."""
        axes = [axis for op in (nest, *editing.inner_loops(nest)) for axis in op.axes.data]
        plain = all(axis.kind == loop.AxisKind.PLAIN for axis in axes)
        return plain and not index.variables(*(axis.extent for axis in nest.axes.data))


def runs_along(access: loop.AccessOp, name: str) -> bool:
    """Whether neighbouring values of an axis mostly touch neighbouring elements."""
    start = dict.fromkeys(index.variables(access.offset), 0)
    here, there = (index.substitute(access.offset, start | {name: n}) for n in (0, 1))
    return index.size_hint(there) - index.size_hint(here) == 1


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
