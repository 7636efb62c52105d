"""Emitting a kernel's loops, with register tiles unrolled and vectorised.

An `unroll` or `vector` axis of a `loop.for` opens no loop. It joins the current tile, and every
op inside, through any depth of inner loops, is emitted once for each point of the tile axes that
it depends on. In a matrix product with 6 rows by 4 vectors, that gives a microkernel of 6 scalar
loads, 4 vector loads and 24 accumulators, with no code here knowing what a matrix is.

Pure ops are emitted when first needed, so each accumulator runs through its whole epilogue
before the next one starts, and few values are live at once. Only a small tile is interleaved.
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.analysis.contractions import (
    fused_product,
    operand_loads,
)
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.function import State
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.memory import Lanes

Point = Mapping[str, int]
"""A point gives each tile axis its value, and the vector axis the number of its register."""

Body = Callable[[State], State]

INTERLEAVED = 4
"""The intermediate values of more vectors than this would not fit in the registers."""


@dataclass(frozen=True)
class TileAxis:
    extent: Index
    count: int
    """This counts iterations or, for the vector axis, registers."""
    lanes: int | None = None
    start: Index = 0
    """The axis has this value at the first point, and `extent` counts from there."""
    is_clamped: bool = False
    """Whether all the points run, and those past the extent access the first one's memory."""


class TileEmitter(ABC):
    """Opens loops and tiles, and keeps each value for the points of the tile where it is known."""

    clamps_tiles: ClassVar[bool] = True
    """Whether the subclass's accesses go by `_inside` and `_stored_points`."""

    def __init__(self, indices: Indices, dataflow: Dataflow) -> None:
        self.indices, self.function, self.dataflow = indices, indices.function, dataflow
        self._tile: dict[str, TileAxis] = {}
        self._in_remainder = False
        """Whether this is a last tile of dynamic length, where compact code is worth more."""
        self._fixed: dict[str, Index] = {}
        """Axes that have one known value in the code being emitted."""
        self._values: dict[tuple[SSAValue, tuple[int, ...]], Value] = {}
        self._moving: dict[SSAValue, list[str]] = {}
        """Each value depends on these axes of the current tile."""

    @abstractmethod
    def _compute(self, op: Operation, point: Point) -> Value:
        """Emits a pure op for one point."""

    # Loops

    def loops(self, op: loop.LoopOp, axes: Sequence[Axis], state: State, body: Body) -> State:
        if not axes:
            return body(state)
        axis, extent = axes[0], self._resolve(axes[0].extent, {})

        def inner(state: State) -> State:
            return self.loops(op, axes[1:], state, body)

        if not axis.in_registers or (self._in_remainder and _is_only_unrolled(op, axis)):
            return self._serial(axis, extent, state, inner)

        def tile(extent: Index, limit: int) -> State:
            if axis.kind == AxisKind.VECTOR:
                lanes = self._lanes(axis)
                return self._join_tile(
                    axis, TileAxis(extent, -(-limit // lanes), lanes), state, inner
                )
            if not isinstance(extent, int):
                return self._serial(axis, extent, state, inner)
            if isinstance(op, loop.ForOp):
                return self._join_tile(axis, TileAxis(extent, extent), state, inner)
            steps = range(extent)
            return functools.reduce(lambda now, i: self._at(axis, i, now, inner), steps, state)

        full = self._largest(extent)
        if isinstance(extent, int):
            return tile(extent, full)
        # The last tile is short. It gets code of its own, so that the others pay nothing for it.
        short = _remainder(extent, full)
        if short is None and self.clamps_tiles and _can_clamp(op, axis):
            member = TileAxis(extent, full, is_clamped=True)
            return self._unless_empty(
                extent, state, lambda: self._join_tile(axis, member, state, inner)
            )
        is_full = self.function.compare(
            "sge", self.indices.value(extent), self.function.integer(full)
        )

        def last_tile() -> State:
            if short is None and _is_streamed(op, axis) and full > self._lanes(axis):
                return self._vector_by_vector(axis, extent, state, inner)
            outer, self._in_remainder = self._in_remainder, self._in_remainder or short is None
            is_square = isinstance(op, loop.ForOp) and bool(self._tile) and 1 < full <= axis.lanes
            if short is None and axis.kind == AxisKind.VECTOR and is_square:
                # A square can be transposed only if its one vector is known to have a lane in use.
                after = self._unless_empty(
                    extent, state, lambda: tile(index.maximum(extent, 1), full)
                )
            else:
                after = tile(short or extent, short or full)
            self._in_remainder = outer
            return after

        return self.function.branch(is_full, lambda: tile(full, full), last_tile)

    def _serial(self, axis: Axis, extent: Index, state: State, inner: Body) -> State:
        if extent != 0 and self.indices.at_most(extent, 1):
            return self._unless_empty(extent, state, lambda: self._at(axis, 0, state, inner))

        def iteration(counter: Value, state: State) -> State:
            with self.indices.bound(axis.name, counter, extent):
                return inner(state)

        start, stop = self.function.integer(0), self.indices.value(extent)
        runs_once = self.indices.at_most(1, extent)
        return self.function.loop(start, stop, state, iteration, runs_once)

    def _vector_by_vector(self, axis: Axis, extent: Index, state: State, inner: Body) -> State:
        """Loops over masked registers, so that a short tile has one copy of the body."""
        lanes, counter = self._lanes(axis), Axis(f"{axis.name}#", 0)

        def register(state: State) -> State:
            start = lanes * self._resolve(index.variable(counter.name), {})
            return self._join_tile(axis, TileAxis(extent - start, 1, lanes, start), state, inner)

        return self._serial(counter, index.ceil_div(extent, lanes), state, register)

    def _unless_empty(self, extent: Index, state: State, body: Callable[[], State]) -> State:
        if self.indices.at_most(1, extent):
            return body()
        runs = self.function.compare("sgt", self.indices.value(extent), self.function.integer(0))
        return self.function.branch(runs, body, lambda: state)

    def _at(self, axis: Axis, value: int, state: State, inner: Body) -> State:
        with self.fixed(axis.name, value):
            return inner(state)

    @contextmanager
    def fixed(self, name: str, value: Index) -> Iterator[None]:
        self._fixed[name] = value
        yield
        del self._fixed[name]

    @contextmanager
    def all_fixed(self, point: Mapping[str, Index]) -> Iterator[None]:
        outer, self._fixed = self._fixed, {**self._fixed, **point}
        yield
        self._fixed = outer

    def _join_tile(self, axis: Axis, member: TileAxis, state: State, inner: Body) -> State:
        outer, self._moving, self._tile[axis.name] = self._moving, {}, member
        state = inner(state) if member.count > 0 else state
        del self._tile[axis.name]
        self._moving = outer
        return state

    def _largest(self, extent: Index) -> int:
        return max(int(self.indices.bounds(extent).high), 0)

    def _lanes(self, axis: Axis) -> int:
        """A narrower register serves an axis that would leave half of the lanes idle."""
        longest = index.bounds(axis.extent, self.dataflow.extents).high
        lanes = axis.lanes
        while lanes // 2 >= max(longest, 2):
            lanes //= 2
        return lanes

    # Values

    def define(self, value: SSAValue, emitted: Value) -> None:
        self._values[value, ()] = emitted

    def value(self, value: SSAValue, point: Point) -> Value:
        key = self._key(value, point)
        if (emitted := self._values.get(key)) is None:
            assert isinstance(value.owner, Operation)
            emitted = self._values[key] = self._compute(value.owner, point)
        return emitted

    @contextmanager
    def _own_values(self) -> Iterator[None]:
        outer, self._values = self._values, self._values.copy()
        yield
        self._values = outer

    def _key(self, value: SSAValue, point: Point) -> tuple[SSAValue, tuple[int, ...]]:
        if (names := self._moving.get(value)) is None:
            axes = self.dataflow.axes_of(value.owner)
            names = self._moving[value] = [name for name in self._tile if name in axes]
        return value, tuple([point[name] for name in names])

    def _points(self, axes: frozenset[str]) -> Iterator[Point]:
        names = [name for name in self._tile if name in axes]
        for values in itertools.product(*(range(self._tile[name].count) for name in names)):
            yield dict(zip(names, values, strict=True))

    def _stored_points(self, axes: frozenset[str]) -> list[Point]:
        """Points outside a short tile store to its first place, which is then written again."""
        points = list(self._points(axes))
        clamped = [name for name, x in self._tile.items() if x.is_clamped and name in axes]
        return points + [x for x in points if clamped and not any(map(x.get, clamped))]

    def _inside(self, point: Point) -> Index:
        """This is 0 for a point outside a short tile that runs the full one's code, and else 1."""
        flag: Index = 1
        for name, value in point.items():
            if value and (member := self._tile[name]).is_clamped:
                flag *= index.minimum(1, index.maximum(member.extent - value, 0))
        return flag

    def _interleave(self, value: SSAValue) -> None:
        """In a tile of a few vectors, emits each step of the arithmetic for all before the next.

        A processor looks only so far ahead, so it cannot overlap long formulas that lie end to end.
        """
        op, members = value.owner, list(self._tile.values())
        if len(members) != 1 or not members[0].lanes or not 1 < members[0].count <= INTERLEAVED:
            return
        first = dict.fromkeys(self._tile, 0)
        if isinstance(op, loop.ComputeOp) and self._key(value, first) not in self._values:
            for operand in op.args:
                self._interleave(operand)
            for point in self._points(self.dataflow.axes_of(op)):
                self.value(value, point)

    def _emit_everywhere(self, value: SSAValue) -> None:
        self._interleave(value)
        for point in self._points(self.dataflow.axes_of(value.owner)):
            self.value(value, point)

    def _emit_operands_of(self, op: loop.LoopOp | loop.IterateOp) -> None:
        """Emits the values that a loop takes from outside, which must not wait until inside it."""
        for value in self.dataflow.captures(op):
            self._emit_everywhere(value)

    def _vector(self, point: Point) -> Lanes | None:
        for name, member in self._tile.items():
            if member.lanes is not None and name in point:
                active = member.extent - point[name] * member.lanes
                return Lanes(member.lanes, str(self.indices.lane_number(member.lanes)), active)
        return None

    def _resolve(
        self, expression: Index, point: Point, lanes: bool = True, inside: Index = 1
    ) -> Index:
        """The expression at one point of the tile, in terms of real loops and the lane number.

        A position in a buffer must be given the flag from `_inside`.
        """
        values: list[tuple[str, Index]] = []
        for name in index.variables(expression):
            if name in self._fixed:
                values.append((name, self._fixed[name]))
            elif name in point:
                member = self._tile[name]
                value: Index = member.start + point[name] * (member.lanes or 1)
                if member.lanes and lanes:
                    value += self.indices.lane_number(member.lanes)
                elif member.is_clamped:
                    value *= inside
                values.append((name, value))
        return self.indices.substitute(expression, tuple(values))


def _is_only_unrolled(op: loop.LoopOp, axis: Axis) -> bool:
    """Whether unrolling this axis of a product of plain loads saves no more than a branch."""
    is_plain = isinstance(op, loop.ReduceOp) and fused_product(op) and operand_loads(op)
    return bool(is_plain) and axis.kind == AxisKind.UNROLL


def _is_streamed(op: loop.LoopOp, axis: Axis) -> bool:
    """Whether this is a vector axis with no loop inside, whose registers need not overlap."""
    is_last = axis.kind == AxisKind.VECTOR and axis is op.axes.data[-1]
    return is_last and isinstance(op, loop.ForOp) and not any(x.regions for x in op.body.block.ops)


def _can_clamp(op: loop.LoopOp, axis: Axis) -> bool:
    """Whether a short tile of a small transform may run the full tile's code.

    Its points share most of their work, which they would all repeat if they ran one by one.
    """
    ops = list(op.body.block.ops)
    chooses = (x for x in ops if isinstance(x, loop.ChooseOp))
    if axis.kind != AxisKind.UNROLL or not isinstance(op, loop.ForOp):
        return False
    if not any(axis.name in index.variables(x.position.data) for x in chooses):
        return False
    accesses = [x for x in ops if isinstance(x, loop.AccessOp)]
    stores = [x for x in accesses if isinstance(x, loop.StoreOp)]
    if len(stores) != 1 or any(x.regions or isinstance(x, loop.CheckOp) for x in ops):
        return False
    # Neighbours in memory may be moved together, as a word or as a transposed square.
    strides = [index.stride_along(x.offset, axis.name) for x in accesses]
    is_read = any(x.buffer is stores[0].buffer and x is not stores[0] for x in accesses)
    if is_read or index.stride_along(stores[0].offset, axis.name) == 0:
        return False
    return not (1 in strides or None in strides or any(x.lookups for x in accesses))


def _remainder(extent: Index, full: int) -> int | None:
    """The length of the short tile, if `extent` is `min(full, n - full * i)` with `n` static."""
    atom = index.as_atom(extent)
    if atom is None or atom.kind != "min" or len(atom.args) != 2 or atom.args[0] != full:
        return None
    rest = atom.args[1] % full
    return rest if isinstance(rest, int) and index.at_most(1, rest) else None
