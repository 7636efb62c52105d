"""Emitting sums over whole vectors of bytes, where a tile's own vectors hold only four sums.

The code is plain LLVM for any processor, in the shape of Helium's instructions. It has two forms:

- In a contraction, the lanes run along the sum's `dot` axis, and each total is a scalar.
- In a depthwise layer, a tile goes through its channels as `4 * lane + part`. The four parts then
  lie interleaved in one vector of bytes, whose even and odd lanes multiply and widen in place.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from nnopt.dialects import index, loop
from nnopt.dialects.dots import DotFunction
from nnopt.dialects.dtypes import NAMES
from nnopt.dialects.index import Index
from nnopt.dialects.loop import AxisKind
from nnopt.lowering.analysis.byte_runs import LANES, Run, run_loads, signed_byte_loads, step_of
from nnopt.lowering.analysis.contractions import OperandLoads
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.function import State
from nnopt.lowering.llvm.kernel import BodyEmitter
from nnopt.lowering.llvm.register_tiles import Point, TileAxis
from nnopt.lowering.llvm.types import Type, i16, i32

SCALAR_TOTALS = 6
"""`vmladava` adds only to the even registers, and one of those counts the loop."""

HELD_VECTORS = 6
"""So many of the 8 registers may keep a loaded vector for a whole loop."""


@dataclass
class _Holder:
    """The innermost loop around a sum across lanes. Vectors that it does not move stay loaded."""

    nest: loop.ForOp
    depth: int
    room: int = HELD_VECTORS


class ByteVectorEmitter(BodyEmitter):
    _holder: _Holder | None = None

    def _reduce(self, op: loop.ReduceOp) -> None:
        extents = [x.extent for x in self._tile.values()] + [x.extent for x in op.axes.data[-1:]]
        is_static = all(isinstance(extent, int) for extent in extents)
        kind = op.axes.data[-1].kind if op.names and is_static else None
        pairs = signed_byte_loads(op) if kind == AxisKind.DOT16 else None
        if kind == AxisKind.DOT and (loads := run_loads(op, self.dataflow.extents)):
            self._reduce_across(op, loads)
        elif pairs and (axes := self._interleaved(*pairs)):
            self._reduce_interleaved(op, pairs, *axes)
        else:
            super()._reduce(op)

    def _store(self, op: loop.StoreOp) -> None:
        if loop.dtype_of(op.value).itemsize == 1 and (axes := self._interleaved(op)):
            self._store_interleaved(op, *axes)
        else:
            super()._store(op)

    def _load(self, op: loop.LoadOp, point: Point) -> Value:
        function, holder = self.function, self._holder
        if holder and holder.room and holder.depth == function.depth and not op.lookups:
            access, scope = self._access(op, point), self.dataflow.settled_within(op)
            moves = any(
                isinstance(x, Value) or self.indices.depth(x) >= holder.depth for x in access.at
            )
            is_settled = scope and scope.is_ancestor(holder.nest) and holder.nest.is_ancestor(op)
            if access.lanes and is_settled and not moves and not function.known((scope, access)):
                holder.room -= 1
                function.once((scope, access), lambda: self.memory.load(access), holder.depth - 1)
        return super()._load(op, point)

    @contextmanager
    def _changed(self, members: Mapping[str, TileAxis]) -> Iterator[None]:
        """Changes axes of the tile. Inside, values from outside are good only if they have none."""
        outer = self._tile, self._moving
        self._tile, self._moving = {**self._tile, **members}, {}
        yield
        self._tile, self._moving = outer

    # Lanes along the sum

    def _reduce_across(self, op: loop.ReduceOp, loads: OperandLoads) -> None:
        tile, function = self._tile, self.function
        lane = next((name for name, member in tile.items() if member.lanes), "")
        count = index.static_size(tile[lane].extent) if lane else 0
        run = Run.of(index.static_size(op.axes.data[-1].extent), loads)
        self._holder = None if run.rounds else self._holder_of(op)
        with self._changed({lane: TileAxis(count, count, start=tile[lane].start)} if lane else {}):
            points = list(self._points(self.dataflow.axes_of(op)))
            if run.rounds and len(points) > SCALAR_TOTALS:
                groups = [points[::2], points[1::2]]  # Half the columns, by all the rows.
            else:
                groups = [points[n : n + LANES] for n in range(0, len(points), LANES)]
            sums = [zip(x, self._sum_runs(op, loads, run, x), strict=True) for x in groups]
        for point, total in itertools.chain(*sums):
            if width := tile[lane].lanes if lane in point else None:
                key = self._key(op.result, {**point, lane: point[lane] // width})
                vector = self._values.get(key) or function.vector([0] * width, i32)
                self._values[key] = function.insert(vector, total, point[lane] % width)
            else:
                self._values[self._key(op.result, point)] = total

    def _sum_runs(
        self, op: loop.ReduceOp, loads: OperandLoads, run: Run, points: Sequence[Point]
    ) -> State:
        function, (*outer, last) = self.function, op.axes.data
        # Repeated lanes are cleared in the operand of which the tile has fewer vectors.
        loads = min(loads, loads[::-1], key=lambda pair: self._copies_of(pair[0]))
        dot = DotFunction(tuple(NAMES[loop.dtype_of(x.result)] for x in loads), short_pairs=False)

        def add(total: Value, point: Point, repeated: int) -> Value:
            a, b = (self._load(load, {**point, last.name: 0}) for load in loads)
            operands = [total, self._cleared(a, repeated), b]
            name = self.indices.linkage.dot(dot, [operand.type for operand in operands])
            return function.call(name, operands, i32)

        def step(state: State, start: Index, lanes: int, repeated: int = 0) -> State:
            with self._changed({last.name: TileAxis(lanes, 1, lanes, start)}):
                return [add(*pair, repeated) for pair in zip(state, points, strict=True)]

        def one_round(counter: Value, state: State) -> State:
            with self.indices.bound("#round", counter, run.rounds):
                for start in range(0, run.stride, run.depth):
                    state = step(state, run.stride * index.variable("#round") + start, run.depth)
            return state

        def whole(state: State) -> State:
            if run.rounds:
                first, stop = function.integer(0), function.integer(run.rounds)
                state = function.loop(first, stop, state, one_round, runs_once=True)
            for start, lanes, repeated in run.last_steps():
                state = step(state, start, lanes, repeated)
            return state

        return self.loops(op, outer, [function.constant(0, i32)] * len(points), whole)

    def _holder_of(self, op: loop.ReduceOp) -> _Holder | None:
        """Nothing may be loaded ahead of a branch, or of a loop that might not run."""
        nest = op.parent_op()
        if len(op.names) > 1 or not isinstance(nest, loop.ForOp):
            return None
        axes = nest.axes.data
        if not all(isinstance(axis.extent, int) and axis.extent > 0 for axis in axes):
            return None
        has_loop = any(axis.kind == AxisKind.PLAIN and axis.extent != 1 for axis in axes)
        return _Holder(nest, self.function.depth) if has_loop else None

    def _copies_of(self, op: loop.LoadOp) -> int:
        return len(list(self._points(self.dataflow.axes_of(op))))

    def _cleared(self, vector: Value, count: int) -> Value:
        """Puts zeros in the first lanes."""
        if count == 0:
            return vector
        function, lanes = self.function, range(vector.type.lanes or 1)
        mask = function.vector([-int(n >= count) for n in lanes], vector.type.element)
        return function.once((vector, mask), lambda: function.binary("and", vector, mask))

    # Interleaved channels

    def _interleaved(self, *accesses: loop.AccessOp) -> tuple[str, str] | None:
        """Finds a full vector axis and an unrolled one that together go through a run of bytes."""
        for lane in (n for n, x in self._tile.items() if x.lanes == x.extent == LANES):
            for part, member in self._tile.items():
                wanted = {lane: member.count, part: 1}.items()
                is_word = not member.lanes and member.count == member.extent in (2, 4)
                extents = self.dataflow.extents
                if is_word and all(
                    step_of(x, n, extents) == s for x in accesses for n, s in wanted
                ):
                    return lane, part
        return None

    def _as_bytes(self, lane: str, part: str) -> AbstractContextManager[None]:
        """Lets the part run on through all the lanes, so that an access takes the whole run."""
        count = LANES * self._tile[part].count
        return self._changed({lane: TileAxis(1, 1), part: TileAxis(count, 1, count)})

    def _reduce_interleaved(
        self, op: loop.ReduceOp, loads: OperandLoads, lane: str, part: str
    ) -> None:
        function, (*outer, last), parts = self.function, op.axes.data, self._tile[part].count
        points = [{**x, lane: 0} for x in self._points(self.dataflow.axes_of(op) - {lane, part})]
        terms = range(index.static_size(last.extent))

        def products(point: Point, term: int) -> list[Value]:
            with self.fixed(last.name, term), self._as_bytes(lane, part):
                a, b = (self.memory.load(self._access(x, {**point, part: 0})) for x in loads)
            a, b = (function.splat(x, LANES * parts) for x in (a, b))
            halves = [self._widened(x, parts // 2, i16) for x in (a, b)]
            return [function.binary("mul", x, y) for x, y in zip(*halves, strict=True)]

        def add(xs: Sequence[Value], ys: Sequence[Value]) -> list[Value]:
            return [function.binary("add", x, y) for x, y in zip(xs, ys, strict=True)]

        def step(state: State) -> State:
            totals = [state[n * parts : (n + 1) * parts] for n in range(len(points))]
            for pair in (terms[n : n + 2] for n in terms[::2]):
                for number, point in enumerate(points):
                    sums = functools.reduce(add, (products(point, term) for term in pair))
                    words = zip(*(self._widened(x, 2, i32) for x in sums), strict=True)
                    totals[number] = add(totals[number], [x for row in words for x in row])
            return [x for row in totals for x in row]

        zeros = [function.vector([0] * LANES, i32)] * len(points) * parts
        for number, total in enumerate(self.loops(op, outer, zeros, step)):
            point = {**points[number // parts], part: number % parts}
            self._values[self._key(op.result, point)] = total

    def _store_interleaved(self, op: loop.StoreOp, lane: str, part: str) -> None:
        for point in self._points(self.dataflow.axes_of(op) - {lane, part}):
            places = ({**point, lane: 0, part: n} for n in range(self._tile[part].count))
            value = self._woven(
                [self.function.splat(self.value(op.value, x), LANES) for x in places]
            )
            with self._as_bytes(lane, part):
                self.memory.store(self._access(op, {**point, lane: 0, part: 0}), value)

    def _widened(self, vector: Value, ways: int, element: Type) -> list[Value]:
        """Deals the lanes out among `ways` vectors of a wider type."""
        function, count = self.function, vector.type.lanes or 1
        dealt = (function.shuffle(vector, range(n, count, ways)) for n in range(ways))
        return [function.convert("sext", x, element) for x in (dealt if ways > 1 else [vector])]

    def _woven(self, parts: Sequence[Value]) -> Value:
        """Takes a lane from each of the vectors in turn."""
        if len(parts) == 1:
            return parts[0]
        even, odd = self._woven(parts[::2]), self._woven(parts[1::2])
        count = even.type.lanes or 1
        return self.function.shuffle(even, [n + x for n in range(count) for x in (0, count)], odd)
