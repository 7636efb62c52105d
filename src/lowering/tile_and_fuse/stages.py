"""Kernels as stages of a chain: which part of its operands one tile of a result needs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from xdsl.ir import Block, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.analysis.regions import Region, Span, span_inside

_Bindings = tuple[tuple[str, Index], ...]


@dataclass(frozen=True)
class ChainStage:
    """A kernel with one nest of independent loops, which stores each element of its result once."""

    kernel: loop.KernelOp
    result_axes: tuple[str | None, ...]
    """The loop axis that runs along each axis of the result."""
    extents: Mapping[str, Index]
    reads: Sequence[Sequence[frozenset[loop.Position]]]
    """Each axis of each operand is loaded at these positions."""
    arithmetic: Mapping[tuple[str, ...], int]
    """This counts the arithmetic ops by the axes around them."""
    periods: tuple[int, ...]
    """Along each axis of the result, a tile holds whole groups of this size, which share work."""

    @staticmethod
    def of(kernel: loop.KernelOp) -> ChainStage | None:
        nests = [op for op in kernel.body.block.ops if op.regions]
        scheduled = kernel.schedule is not None or kernel.scheduled is not None
        marked = any(axis.kind != loop.AxisKind.PLAIN for axis in kernel.axes.values())
        if scheduled or marked or not kernel.args or [*map(type, nests)] != [loop.ForOp]:
            return None
        *operands, result = ([use.operation for use in arg.uses] for arg in kernel.args)
        if len(result) != 1 or not isinstance(store := result[0], loop.StoreOp):
            return None
        if any({*map(type, users)} != {loop.LoadOp} for users in operands):  # Each is read.
            return None
        extents, names = kernel.extents, [str(position.index) for position in store.at.data]
        visited = [extents.get(name, 1 if name == "0" else None) for name in names]
        axes = tuple(name if name in extents else None for name in names)
        complete = tuple(visited) == loop.buffer_type(store.buffer).shape
        if not complete or sorted(filter(None, axes)) != sorted(
            x.name for x in loop.axes_around(store)
        ):
            return None
        if index.variables(*extents.values()):
            return None
        loads = ([op.at.data for op in users if isinstance(op, loop.LoadOp)] for users in operands)
        reads = [[*map(frozenset, zip(*positions, strict=True))] for positions in loads]
        return ChainStage(kernel, axes, extents, reads, _arithmetic(kernel), _periods(kernel, axes))

    def buffer(self, argument: int) -> loop.BufferType:
        return self._buffers[argument]

    @cached_property
    def _buffers(self) -> list[loop.BufferType]:
        return [*map(loop.buffer_type, self.kernel.args)]

    def restricted(self, result: Region) -> StageTile:
        spans = {name: span for name, span in zip(self.result_axes, result, strict=True) if name}
        shifts = {name: x.start + index.variable(name) for name, x in spans.items() if x.start != 0}
        return StageTile(
            self, result, {**self.extents, **{n: x.size for n, x in spans.items()}}, shifts
        )


@dataclass(frozen=True)
class StageTile:
    """A stage that computes only one region of its result."""

    stage: ChainStage
    result: Region
    extents: Mapping[str, Index]
    shifts: Mapping[str, Index]
    """Expresses each loop variable of the whole stage in terms of the tile's."""

    def shifted(self, position: Index) -> Index:
        return _shifted(position, self.shifts, self.extents)

    @property
    def buffer(self) -> loop.BufferType:
        """The type of a buffer that holds just this region of the result."""
        return loop.BufferType.of(self.stage.buffer(-1).dtype, [x.size for x in self.result])

    def copy_loops(
        self,
        block: Block,
        buffers: dict[SSAValue, SSAValue],
        parts: Mapping[SSAValue, Region],
        names: Mapping[str, Index],
    ) -> None:
        """Adds the stage's ops to a block, with its loops running over the tile only.

        `buffers` replaces the kernel's arguments, `parts` says which of the new buffers hold only
        a region, and `names` renames axes.
        """
        for original in self.stage.kernel.body.block.ops:
            block.add_op(root := original.clone(buffers))
            for op in root.walk():
                if isinstance(op, loop.IndexedOp):
                    self._restrict(op, parts, names)

    def _restrict(
        self, op: loop.IndexedOp, parts: Mapping[SSAValue, Region], names: Mapping[str, Index]
    ) -> None:
        op.map_indices(self.shifted)
        if isinstance(op, loop.AccessOp) and op.buffer in parts:
            places = zip(op.at.data, parts[op.buffer], strict=True)
            op.at = loop.PositionsAttr(
                tuple(
                    p if p.index is None else replace(p, index=p.index - x.start) for p, x in places
                )
            )
        # An axis of one position goes. Merged with dynamic rows, it would leave divisions behind.
        singles = {name: 0 for name in self.shifts if self.extents[name] == 1}
        op.map_indices(lambda position: index.substitute(position, {**names, **singles}))
        if isinstance(op, loop.LoopOp):
            kept = [name for name in op.names if name not in singles] or op.names[:1]
            op.set_axes([loop.Axis(str(names.get(x, x)), self.extents[x]) for x in kept])

    @property
    def keeps_groups(self) -> bool:
        spans = zip(self.result, self.stage.periods, strict=True)
        return all(x.start == 0 or x.start % n == x.size % n == 0 for x, n in spans if n > 1)

    def operations(self) -> int:
        trips = {name: index.size_hint(extent) for name, extent in self.extents.items()}
        counts = self.stage.arithmetic.items()
        return sum([count * math.prod([trips[name] for name in axes]) for axes, count in counts])

    def needs(self, argument: int) -> Region:
        """Returns the region of an operand that the tile reads."""
        reads, shape = self.stage.reads[argument], self.stage.buffer(argument).shape
        return tuple([self._span(at, n) for at, n in zip(reads, shape, strict=True)])

    def _span(self, positions: frozenset[loop.Position], length: Index) -> Span:
        names = _variables(positions)
        if not (shifts := tuple([(x, self.shifts[x]) for x in names if x in self.shifts])):
            return Span(0, length)
        return _shifted_span(
            positions, length, shifts, tuple([(x, self.extents[x]) for x in names])
        )


@lru_cache(maxsize=1024)
def _variables(positions: frozenset[loop.Position]) -> tuple[str, ...]:
    return tuple(sorted(index.variables(*(position.index or 0 for position in positions))))


@lru_cache(maxsize=1024)
def _shifted_span(
    positions: frozenset[loop.Position], length: Index, shifts: _Bindings, extents: _Bindings
) -> Span:
    """The tilings that a search tries agree on most axes."""
    values, sizes = dict(shifts), dict(extents)
    moved = [
        loop.Position(_shifted(position.index or 0, values, sizes), position.padded)
        for position in positions
    ]
    return span_inside(moved, length, sizes)


def _shifted(position: Index, shifts: Mapping[str, Index], extents: index.Extents) -> Index:
    if index.variables(position).isdisjoint(shifts):
        return position
    return index.substitute(position, shifts, extents)


def _arithmetic(kernel: loop.KernelOp) -> Counter[tuple[str, ...]]:
    """A product's casts and most of an integer transform are shared by a whole register tile."""
    dataflow, counted = Dataflow(kernel), []
    for op in kernel.walk():
        if isinstance(op, loop.ComputeOp):
            is_float, moving = loop.dtype_of(op.result).kind == "f", dataflow.axes_of(op)
            counted.append(
                tuple(x.name for x in loop.axes_around(op) if is_float or x.name in moving)
            )
    return Counter(counted)


def _periods(kernel: loop.KernelOp, axes: Sequence[str | None]) -> tuple[int, ...]:
    periods = dict.fromkeys(axes, 1)
    for op in kernel.walk():
        if isinstance(op, loop.ChooseOp):
            periods |= dict.fromkeys(index.variables(*op.indices), len(op.options))
    return tuple(periods[name] for name in axes)
