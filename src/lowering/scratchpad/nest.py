"""A loop nest as the tiler sees it, and what one choice of tile sizes makes of it."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.regions import BufferBox, Span, merged, span_of
from nnopt.lowering.memory_plan import TIGHT_ALIGNMENT
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.packing import Packing


def aligned(size: int) -> int:
    return size + -size % TIGHT_ALIGNMENT


@dataclass(frozen=True)
class AxisCut:
    """One axis, cut into tiles."""

    axis: str
    length: int
    size: int
    counter: str
    """The name of the loop over its tiles."""
    overlaps: bool
    """Whether the last tile moves back to be full. Otherwise it is short."""

    @property
    def count(self) -> int:
        return -(-self.length // self.size)

    @cached_property
    def position(self) -> Index:
        """The axis's old variable, in terms of the new one and the counter."""
        start = self.size * index.variable(self.counter)
        if self.overlaps and self.length % self.size:
            start = index.minimum(start, self.length - self.size)
        return start + index.variable(self.axis) if self.size > 1 else start

    @property
    def extent(self) -> Index:
        if self.overlaps or self.length % self.size == 0:
            return self.size
        return index.minimum(self.size, self.length - self.size * index.variable(self.counter))


class Nest:
    """A loop, a reduction or a lone access, whose outside buffers all lie in L2 or beyond."""

    def __init__(self, op: Operation, kernel: loop.KernelOp, constants: Container[int]) -> None:
        self.op, exact = op, kernel.extents
        self.extents = {name: int(index.bounds(x, exact).high) for name, x in exact.items()}
        """The most that each axis of the kernel can have."""
        self.fixed = {name for name, extent in exact.items() if isinstance(extent, int)}
        inside = list(op.walk())
        self.inner = [name for x in inside if isinstance(x, loop.LoopOp) for name in x.names]
        self.allocs = [x for x in inside if isinstance(x, loop.AllocOp)]
        accesses = [x for x in inside if isinstance(x, loop.AccessOp)]
        self.accesses = [x for x in accesses if not editing.is_inside(x.buffer, op)]
        self.axes = op.names if isinstance(op, loop.ForOp) else []
        self.sum = _separable_sum(op)
        """A reduction that may be cut too, with its partial results kept in L1."""
        self.sum_axes = self.sum.names if self.sum else []
        self.is_ordered = isinstance(op, loop.ForOp) and any(
            axis.kind == loop.AxisKind.ORDERED for axis in op.axes.data
        )
        stored = {x.buffer for x in self.accesses if isinstance(x, loop.StoreOp)}
        rereads = any(isinstance(x, loop.LoadOp) and x.buffer in stored for x in self.accesses)
        self.may_repeat = not rereads and not self.is_ordered
        self.packable = {x for x in self.accesses if self._is_packable(x, kernel.args, constants)}
        taken, self._counters = set(exact), {}
        for name in (*self.axes, *self.sum_axes):
            self._counters[name] = loop.unused_name(f"{name}_tile", taken)
            taken.add(self._counters[name])
        self._spans: dict[tuple[Index, tuple[AxisCut, ...]], tuple[Index, Span]] = {}

    def _is_packable(
        self, load: loop.AccessOp, args: Sequence[SSAValue], constants: Container[int]
    ) -> bool:
        """Whether a constant has just this load, which reads it along axes of the nest."""
        if load.buffer not in args or args.index(load.buffer) not in constants:
            return False
        names = [str(position) for position in load.at.data if position != loop.Position(0)]
        own = self.fixed.intersection(self.inner, names)
        return load.buffer.has_one_use() and len(own) == len(names) > 1

    def cut(self, name: str, size: int) -> AxisCut:
        overlaps = self.may_repeat and name in self.axes
        return AxisCut(name, self.extents[name], size, self._counters[name], overlaps)

    def box(
        self, access: loop.AccessOp, cuts: Sequence[AxisCut], extents: index.Extents
    ) -> BufferBox:
        data, lookups = iter(access.lookups), {}
        positions: list[Index | None] = []
        region = []
        lengths = loop.buffer_type(access.buffer).shape
        for axis, (position, length) in enumerate(zip(access.at.data, lengths, strict=True)):
            at, span = None, Span(0, length)
            if position.index is not None:
                at, reached = self._span(position.index, cuts, extents)
                span = (
                    span if not position.padded and index.at_most(length, reached.size) else reached
                )
            elif not editing.is_inside(value := next(data), self.op):
                lookups[axis], span = value, Span(0, 1)
            positions.append(at)
            region.append(span)
        padded = frozenset(axis for axis, x in enumerate(access.at.data) if x.padded)
        fill = access.fill if isinstance(access, loop.LoadOp) else None
        fills = {} if fill is None else {fill.text: fill.data}
        return BufferBox(access.buffer, tuple(region), lookups, {access: positions}, padded, fills)

    def _span(
        self, position: Index, cuts: Sequence[AxisCut], extents: index.Extents
    ) -> tuple[Index, Span]:
        moving = tuple(cut for cut in cuts if cut.axis in index.variables(position))
        if (position, moving) not in self._spans:
            shifted = index.substitute(position, {x.axis: x.position for x in moving}, extents)
            span = span_of(shifted, frozenset(self.inner), extents)
            self._spans[position, moving] = shifted, span
        return self._spans[position, moving]


def _separable_sum(op: Operation) -> loop.ReduceOp | None:
    """Returns a loop's only reduction, if that uses no value which the loop computes."""
    if not isinstance(op, loop.ForOp):
        return op if isinstance(op, loop.ReduceOp) else None
    match [x for x in op.body.block.ops if x.regions or isinstance(x, loop.AllocOp)]:
        case [loop.ReduceOp() as reduction]:
            stored = {x.buffer for x in editing.stores_in(op)}
            used = {x for inner in reduction.walk() for x in inner.operands}
            apart = used.isdisjoint(stored) and all(x.owner.parent_op() is not op for x in used)
            fixed = all(isinstance(axis.extent, int) for axis in op.axes.data)
            return reduction if apart and fixed else None
    return None


@dataclass(frozen=True)
class TileStream:
    """The tiles of one box, as they pass through L1."""

    box: BufferBox
    depth: int
    """How many of the loops over tiles lie outside its copies. It stays put in the others."""
    count: int
    fetches: bool
    puts: bool

    @property
    def slots(self) -> int:
        """A tile that is read and written may overlap the next, so its copies cannot run ahead."""
        return 2 if self.count > 1 and self.fetches != self.puts else 1


@dataclass(frozen=True, eq=False)
class Tiling:
    nest: Nest
    cuts: tuple[AxisCut, ...]
    """The cuts are in the order of their loops, and those of the sum come last."""

    @cached_property
    def extents(self) -> Mapping[str, int]:
        cut = {name: n for x in self.cuts for name, n in ((x.axis, x.size), (x.counter, x.count))}
        return self.nest.extents | cut

    @property
    def sum_cuts(self) -> list[AxisCut]:
        return [cut for cut in self.cuts if cut.axis in self.nest.sum_axes]

    @property
    def partial_sums(self) -> loop.BufferType | None:
        if self.nest.sum is None or not self.sum_cuts:
            return None
        shape = [self.extents[name] for name in self.nest.axes]
        return loop.BufferType.of(loop.dtype_of(self.nest.sum.result), shape)

    @cached_property
    def streams(self) -> list[TileStream]:
        boxes = [self.nest.box(x, self.cuts, self.extents) for x in self.nest.accesses]
        return [self.stream(box) for box in merged(boxes, self.extents)]

    def stream(self, box: BufferBox) -> TileStream:
        moving = index.variables(*(span.start for span in box.region))
        depth = max((n + 1 for n, x in enumerate(self.cuts) if x.counter in moving), default=0)
        count = math.prod(cut.count for cut in self.cuts[:depth])
        puts = any(isinstance(access, loop.StoreOp) for access in box.accesses)
        return TileStream(box, depth, count, not (puts and self._overwrites(box)), puts)

    def _overwrites(self, box: BufferBox) -> bool:
        """Whether one store writes all of a box, so that what it held need not be fetched."""
        store, *others = box.accesses
        at = [position for position in box.inside(store) if position is not None]
        names = [x.name for x in loop.axes_around(store) if x.name in self.nest.inner]
        is_short = any(not isinstance(cut.extent, int) for cut in self.cuts)
        if others or is_short or len(at) < len(box.region) or not self.nest.fixed >= {*names}:
            return False
        offset = index.linearize(at, box.shape)
        order = Packing(offset, tuple(names), tuple(self.extents[name] for name in names))
        return index.variables(offset) <= {*names} and order.covers(math.prod(box.shape))

    @property
    def is_possible(self) -> bool:
        """A tile has one border, so it cannot serve loads that pad it with different numbers."""
        return all(len(stream.box.fills) <= 1 for stream in self.streams)

    @cached_property
    def bytes(self) -> int:
        """Adds up the bytes that the tiling takes in L1."""
        own = [loop.buffer_type(alloc.result) for alloc in self.nest.allocs] + [self.partial_sums]
        sizes = [index.static_size(buffer.bytes) for buffer in own if buffer is not None]
        sizes += (stream.slots * stream.box.bytes for stream in self.streams)
        return sum(map(aligned, sizes))

    @cached_property
    def points(self) -> int:
        """How many times the innermost bodies run in one tile."""
        return self._points(self.nest.op)

    def _points(self, op: Operation) -> int:
        if not isinstance(op, loop.LoopOp):
            return 0
        inside = max(sum(map(self._points, op.body.block.ops)), 1)
        return inside * math.prod(self.extents[name] for name in op.names)
