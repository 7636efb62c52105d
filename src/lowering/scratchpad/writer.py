"""Rewriting a nest as loops over tiles, with the copies that keep L1 one tile ahead.

Each stream has a channel and, if it moves, two slots. Its copies stand in the innermost loop over
tiles that moves it:

    fetch tile 0
    for each tile n:
        wait for the fetch of n; start that of n + 1 into the other slot
        compute n
        wait for the put of n - 1; start that of n
    wait for the last put
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import Number
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.parameters import Dim, Word
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.lowering.analysis.byte_runs import SHORTEST_RUN
from nnopt.lowering.analysis.contractions import integer_loads
from nnopt.lowering.analysis.regions import BufferBox, Span
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import renamed
from nnopt.lowering.schedules.primitives.packing import Packing
from nnopt.lowering.scratchpad.nest import AxisCut, TileStream, Tiling, aligned


def write_tiles(tiling: Tiling, sums_last: bool) -> dict[int, Packing]:
    """Rewrites a nest in tiles, and returns how the callers must pack its constants."""
    writer = _Writer(tiling, sums_last)
    writer.write()
    return writer.packings


@dataclass(frozen=True)
class _Channel:
    """A stream with its memory."""

    number: int
    stream: TileStream
    tile: SSAValue
    cuts: Sequence[AxisCut]
    """The loops around its copies."""
    extents: index.Extents

    @property
    def turn(self) -> Index:
        counters = (index.variable(cut.counter) for cut in self.cuts)
        return index.linearize(counters, tuple(cut.count for cut in self.cuts))

    def slot(self, turn: Index) -> list[Index]:
        return [turn % 2] if self.stream.slots == 2 else []

    def copy(self, kind: type[loop.TransferOp], turn: Index) -> loop.TransferOp:
        """Makes the transfer of the part of a tile that lies inside the buffer."""
        box, extents = self.stream.box, self.extents
        counters = index.delinearize(turn, tuple(cut.count for cut in self.cuts))
        values = {cut.counter: x for cut, x in zip(self.cuts, counters, strict=True)}

        def then(position: Index) -> Index:
            return position if turn == self.turn else index.substitute(position, values, extents)

        at, within, sizes = [], [], []
        for span, length in zip(box.region, loop.buffer_type(box.buffer).shape, strict=True):
            low = index.maximum(span.start, 0, extents)
            high = index.minimum(span.start + span.size, length, extents)
            at.append(then(low))
            within.append(then(low - span.start))
            sizes.append(then(index.maximum(high - low, 0, extents)))
        place = [box.lookups.get(axis, start) for axis, start in enumerate(at)]
        when = None if turn in (0, self.turn) else self.stream.count - turn
        tile = self.tile, [*self.slot(turn), *within]
        return kind.of((box.buffer, place), tile, sizes, self.number, when)

    def wait(self) -> loop.WaitOp:
        return loop.WaitOp.of(self.number)


class _Writer:
    def __init__(self, tiling: Tiling, sums_last: bool) -> None:
        self.tiling, self.nest, self._sums_last = tiling, tiling.nest, sums_last
        self.packings: dict[int, Packing] = {}
        self._allocs: list[Operation] = []
        self._offset = 0
        self._names = set(tiling.extents)

    def write(self) -> None:
        tiling, op = self.tiling, self.nest.op
        streams = [self._packed(stream) for stream in tiling.streams]
        channels = [self._channel(number, stream) for number, stream in enumerate(streams)]
        for alloc in self.nest.allocs:
            self._place(alloc)
        self._restrict(op)
        for channel in channels:
            for access in channel.stream.box.accesses:
                _redirect(access, channel)

        block, following = op.parent, op.next_op
        assert block is not None
        ops = self._loops(channels, editing.detached(op))
        fetched = (x for x in channels if x.stream.fetches and not x.stream.puts)
        first = [channel.copy(loop.FetchOp, 0) for channel in fetched]
        last = [x.wait() for x in channels if x.stream.puts and not x.stream.fetches]
        place = InsertPoint.before(following) if following else InsertPoint.at_end(block)
        Rewriter.insert_op([*self._allocs, *first, *ops, *last], place)

    # Memory

    def _channel(self, number: int, stream: TileStream) -> _Channel:
        box = stream.box
        shape = [2] * (stream.slots - 1) + list(box.shape)
        tile = self._allocate(loop.BufferType.of(loop.buffer_type(box.buffer).dtype, shape))
        tile.name_hint = f"{box.buffer.name_hint or 'buffer'}_tile"
        return _Channel(number, stream, tile, self.tiling.cuts[: stream.depth], self.tiling.extents)

    def _allocate(self, buffer: loop.BufferType) -> SSAValue:
        self._allocs.append(alloc := loop.AllocOp.of(buffer))
        self._place(alloc)
        return alloc.result

    def _place(self, alloc: loop.AllocOp) -> None:
        alloc.space, alloc.offset = Word(loop.L1), Dim(self._offset)
        self._offset += aligned(index.static_size(loop.buffer_type(alloc.result).bytes))

    def _packed(self, stream: TileStream) -> TileStream:
        """A constant is stored tile by tile, so one copy brings each, with the columns last."""
        box, extents = stream.box, self.tiling.extents
        (load, at), *_ = box.accesses.items()
        if load not in self.nest.packable:
            return stream
        buffer = loop.buffer_type(box.buffer)
        offset = index.linearize((position or 0 for position in at), buffer.shape)
        used = index.variables(offset)
        counters = [cut.counter for cut in self.tiling.cuts if cut.counter in used]
        inner = [name for name in self.nest.inner if name in used]
        if not (self._sums_last and self._sums_runs(used)):
            inner.sort(key=self.nest.axes.__contains__)
        names = (*counters, *inner)
        shape = tuple(extents[name] for name in names)
        variables = [index.variable(name) for name in names]
        if offset == index.linearize(variables, shape) and index.product(shape) == buffer.size:
            return stream
        assert isinstance(box.buffer, BlockArgument)
        self.packings[box.buffer.index] = Packing(offset, names, shape)
        packed = Rewriter.replace_value_with_new_type(box.buffer, buffer.of(buffer.dtype, shape))
        region = [Span(index.variable(name), 1) for name in counters]
        region += (Span(0, extents[name]) for name in inner)
        return replace(stream, box=BufferBox(packed, tuple(region), {}, {load: variables}))

    def _sums_runs(self, used: frozenset[str]) -> bool:
        """Whether weights with these axes are filters that share long runs of integer inputs."""
        total = self.nest.sum
        if total is None or not total.names or (loads := integer_loads(total)) is None:
            return False
        shared = index.variables(loads[0].offset) & index.variables(loads[1].offset)
        is_long = index.static_size(self.tiling.extents[total.names[-1]]) >= SHORTEST_RUN
        return is_long and not (used - shared).isdisjoint(self.nest.axes)

    # Loops

    def _restrict(self, op: Operation) -> None:
        cuts = {cut.axis: cut for cut in self.tiling.cuts}
        editing.substitute(op, {name: x.position for name, x in cuts.items()}, self.tiling.extents)
        for inner in op.walk():
            if isinstance(inner, loop.LoopOp):
                axes = inner.axes.data
                inner.set_axes(
                    [replace(x, extent=cuts[x.name].extent) if x.name in cuts else x for x in axes]
                )

    def _loops(self, channels: Sequence[_Channel], op: Operation) -> list[Operation]:
        """Builds the loops over tiles, from the innermost outwards."""
        cuts = self.tiling.cuts
        before, ops, after = self._cut_sum(op) if self.tiling.sum_cuts else ([], [op], [])
        for depth in range(len(cuts), -1, -1):
            if depth == len(cuts) - len(self.tiling.sum_cuts):
                ops = [*before, *ops, *after]
            here = [channel for channel in channels if channel.stream.depth == depth]
            arriving = [x for channel in here for x in self._arrival(channel)]
            ops = [*arriving, *ops, *(x for channel in here for x in _departure(channel))]
            if depth:
                axis = Axis(cuts[depth - 1].counter, cuts[depth - 1].count, AxisKind.ORDERED)
                ops = [loop.ForOp.of([axis], Block(ops))]
        return ops

    def _arrival(self, channel: _Channel) -> Iterator[Operation]:
        stream = channel.stream
        if not stream.fetches:
            return
        if stream.puts:
            yield channel.copy(loop.FetchOp, channel.turn)
        yield channel.wait()
        if stream.slots == 2:
            yield channel.copy(loop.FetchOp, channel.turn + 1)
        for fill in stream.box.fills.values():
            yield from self._borders(channel, fill)

    def _borders(self, channel: _Channel, fill: Number) -> Iterator[Operation]:
        """Writes the padding into the tile, so that the loads need no test for it."""
        box, extents = channel.stream.box, self.tiling.extents
        buffer = loop.buffer_type(box.buffer)
        for axis in sorted(box.padded_axes):
            span = box.region[axis]
            beyond = -span.start, span.start + span.size - buffer.shape[axis]
            for is_end, cells in enumerate(beyond):
                count = index.minimum(index.maximum(cells, 0, extents), span.size, extents)
                if count == 0:
                    continue
                sizes = [*box.shape[:axis], count, *box.shape[axis + 1 :]]
                axes = [self._axis("pad", size) if size != 1 else None for size in sizes]
                at = [index.variable(x.name) if x else 0 for x in axes]
                at[axis] += (span.size - count) * is_end
                number = editing.literal(fill, buffer.dtype)
                place = [*channel.slot(channel.turn), *at]
                store = loop.StoreOp.of(number[-1].results[0], channel.tile, place)
                yield from _within([x for x in axes if x], [*number, store])

    def _cut_sum(self, op: Operation) -> tuple[list[Operation], list[Operation], list[Operation]]:
        """Returns the ops that clear the partial results, add one chunk of the sum, and finish."""
        reduction, buffer = self.nest.sum, self.tiling.partial_sums
        assert reduction is not None and buffer is not None
        partial, function = self._allocate(buffer), reduction.function.data
        partial.name_hint = "partial"
        axes = op.axes.data if isinstance(op, loop.ForOp) else ()
        at = editing.variables_of(axes)

        total = loop.LoadOp.of(partial, at)
        reduction.result.replace_all_uses_with(total.result)
        if isinstance(op, loop.ForOp):
            Rewriter.insert_op(total, InsertPoint.before(reduction))
            editing.detached(reduction)
        finish = renamed(op, "finish") if isinstance(op, loop.ForOp) else total

        others = [self._axis(f"{axis.name}_clear", axis.extent) for axis in axes]
        zero = loop.LiteralOp.of(REDUCTIONS[function](buffer.dtype), buffer.dtype)
        clear = [zero, loop.StoreOp.of(zero.result, partial, editing.variables_of(others))]
        before = loop.LoadOp.of(partial, at)
        after = loop.ComputeOp.of(function, [before.result, reduction.result], buffer.dtype)
        add = [reduction, before, after, loop.StoreOp.of(after.result, partial, at)]
        return _within(others, clear), _within(axes, add), [finish]

    def _axis(self, stem: str, extent: Index) -> Axis:
        self._names.add(name := loop.unused_name(stem, self._names))
        return Axis(name, extent)


def _departure(channel: _Channel) -> Iterator[Operation]:
    if channel.stream.slots == 2 and channel.stream.puts:
        yield channel.wait()
    if channel.stream.puts:
        yield channel.copy(loop.PutOp, channel.turn)
    if channel.stream.puts and channel.stream.fetches:
        yield channel.wait()


def _redirect(access: loop.AccessOp, channel: _Channel) -> None:
    box, lookups = channel.stream.box, iter(access.lookups)
    data = {axis: next(lookups) for axis, p in enumerate(access.at.data) if p.index is None}
    at = [*channel.slot(channel.turn), *box.inside(access)]
    stored = [access.value] if isinstance(access, loop.StoreOp) else []
    kept = [value for axis, value in data.items() if axis not in box.lookups]
    access.operands = [*stored, channel.tile, *kept]
    access.at = loop.PositionsAttr(tuple(map(loop.Position, at)))
    access.properties.pop("fill", None)


def _within(axes: Sequence[Axis], ops: Sequence[Operation]) -> list[Operation]:
    return [loop.ForOp.of(axes, Block(ops))] if axes else list(ops)
