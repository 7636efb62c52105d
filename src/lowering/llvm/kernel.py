"""Emitting the ops of a kernel, for the points of the register tile that they depend on."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from nnopt.abi import Context
from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import DType, Number
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.loop import AxisKind
from nnopt.lowering.analysis.contractions import (
    fills_word,
)
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.analysis.microkernels import MicrokernelCall, microkernel_call
from nnopt.lowering.analysis.sliding_windows import SlidingWindow
from nnopt.lowering.llvm.checks import checked_position
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.function import State
from nnopt.lowering.llvm.halfword_pairs import PairEmitter
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.iteration import emit_steps
from nnopt.lowering.llvm.memory import Access, Lanes
from nnopt.lowering.llvm.reductions import ReductionEmitter
from nnopt.lowering.llvm.register_tiles import Point
from nnopt.lowering.llvm.sliding import Slide
from nnopt.lowering.llvm.transfers import emit_transfer
from nnopt.lowering.llvm.transposition import column_of
from nnopt.lowering.llvm.types import POINTER, i8, i32

MIN_TRANSPOSED = 4
"""For fewer columns than this, gathers are faster than loading every row."""


class BodyEmitter(ReductionEmitter):
    """Emits the ops of a kernel into one function."""

    def __init__(self, indices: Indices, dataflow: Dataflow, thread: Value) -> None:
        super().__init__(indices, dataflow)
        self._thread = thread
        # Reading an op is slow, and happens for each point of a tile.
        self._described, self._operands = functools.cache(_described), functools.cache(_operands)
        self._plain_offset = functools.cache(_plain_offset)
        self._form = functools.cache(functools.partial(_AccessForm.of, dataflow))

    def statement(self, op: Operation) -> None:
        match op:
            case loop.ForOp() if not self._tile and (call := microkernel_call(op)):
                self._call_microkernel(call, op.axes.data[0].extent)
            case loop.ForOp():
                self._emit_operands_of(op)
                self.run_axes(op, op.axes.data)
            case loop.LetOp():
                self._emit_operands_of(op)
                self._with_index(op)
            case loop.ReduceOp():
                self._emit_operands_of(op)
                self._reduce(op)
            case loop.IterateOp():
                self._emit_operands_of(op)
                self._iterate(op)
            case loop.StoreOp():
                self._store(op)
            case loop.TransferOp() | loop.WaitOp():
                emit_transfer(
                    op, self.indices, lambda x: self.value(x, {}), lambda x: self._resolve(x, {})
                )
            case loop.PrefetchOp():
                offset = self._resolve(op.offset.data, dict.fromkeys(self._tile, 0), lanes=False)
                self.memory.prefetch(self.value(op.buffer, {}), loop.buffer_type(op.buffer), offset)
            case loop.LoadOp() if self.dataflow.settled_within(op) is None:
                self._emit_everywhere(op.result)

    def block(self, block: Block) -> State:
        with self._own_values():
            for op in block.ops:
                self.statement(op)
        return []

    def run_axes(self, op: loop.ForOp, axes: Sequence[loop.Axis]) -> None:
        """Emits the loop over its last `axes`. The others have their values already."""
        slides = bool(axes) and axes[-1].kind == AxisKind.SLIDE
        is_scalar = not self._tile and not any(axis.in_registers for axis in axes)
        window = SlidingWindow.of(op, axes[-1].name) if slides and is_scalar else None
        if window is None:
            self.loops(op, axes, [], lambda _: self.block(op.body.block))
        else:
            outside, unroll = self.function.depth, axes[-1].lanes
            self.loops(op, axes[:-1], [], lambda _: Slide(self, op, window, outside).emit(unroll))

    def access_at(self, op: loop.LoadOp, point: Mapping[str, Index]) -> Access:
        with self.all_fixed(point):
            return self._access(op, {})

    def hoist_loads(self, nest: loop.ForOp, outside: int) -> None:
        """Loads what the last axis does not move as early as it can, but within depth `outside`."""
        for op in nest.body.block.ops:
            if not isinstance(op, loop.LoadOp) or op.lookups or op.is_padded:
                continue
            if nest.names[-1] not in self.dataflow.axes_of(op) and self.dataflow.settled_within(op):
                depth = self.indices.depth(self._resolve(op.offset, {}))
                with self.function.at_depth(max(depth, outside)):
                    self._load(op, {})

    def rest_of(
        self, nest: loop.ForOp, point: Mapping[str, Index], known: Mapping[SSAValue, Value]
    ) -> None:
        """Emits one iteration of a loop, but for the ops whose values are given."""
        with self.all_fixed(point), self._own_values():
            for value, emitted in known.items():
                self.define(value, emitted)
            for op in nest.body.block.ops:
                if known.keys().isdisjoint(op.results):
                    self.statement(op)

    def _call_microkernel(self, call: MicrokernelCall, panels: Index) -> None:
        function, count = self.function, self._resolve(panels, {})
        with self.all_fixed(dict.fromkeys(call.axes, 0)):
            args = [self.memory.pointer_to(self._access(x, {})) for x in call.operands]
        args.append(self.indices.value(count))
        if function.index is not i32:
            args[-1] = function.convert("trunc", args[-1], i32)

        def run() -> State:
            function.call(self.indices.linkage.microkernel(call.kernel), args)
            return []

        self._unless_empty(count, [], run)

    def _with_index(self, op: loop.LetOp) -> None:
        """A loop of one trip gives the index a scope, out of which nothing is hoisted."""
        function, extent = self.function, self._resolve(op.axes.data[0].extent, {})
        last = function.as_word(self.indices.value(extent - 1))
        value = function.uniform_intrinsic("smin", self.value(op.value, {}), last)
        value = function.uniform_intrinsic("smax", value, function.constant(0, value.type))

        def body(position: Value, _: State) -> State:
            with self.indices.bound(op.names[0], position, extent):
                return self.block(op.body.block)

        start = function.as_index(value)
        stop = function.binary("add", start, function.integer(1))
        function.loop(start, stop, [], body, runs_once=True)

    def _iterate(self, op: loop.IterateOp) -> None:
        """All the points of the tile take each step together, which overlaps their loads."""
        axes = self.dataflow.axes_of(op)
        points = list(self._points(axes))

        def computed(value: SSAValue, state: State) -> State:
            with self._own_values():
                for point, carried in zip(points, state, strict=True):
                    self._values[self._key(op.carried, point)] = carried
                return [self.function.splat(self.value(value, x), lanes) for x in points]

        lanes = next((m.lanes for name, m in self._tile.items() if name in axes and m.lanes), None)
        start = [self.function.splat(self.value(op.initial, x), lanes) for x in points]
        results = emit_steps(self.function, op, start, computed)
        for point, result in zip(points, results, strict=True):
            self._values[self._key(op.result, point)] = result

    # Values

    def _compute(self, op: Operation, point: Point) -> Value:
        match op:
            case loop.ComputeOp():
                name, args, source, result = self._described(op)
                return self.arithmetic.apply(
                    name, [self.value(x, point) for x in args], source, result
                )
            case loop.LiteralOp():
                return self.arithmetic.literal(op.value.data, loop.dtype_of(op.result))
            case loop.LoadOp():
                return self._load(op, point)
            case loop.IndexOp():
                return self.function.as_word(
                    self.indices.value(self._resolve(op.value.data, point))
                )
            case loop.ChooseOp():
                return self._choose(op, point)
            case loop.CheckOp():
                return self._check(op, point)
            case loop.AllocOp():
                return self._scratch(op)
        raise AssertionError(f"{op.name} has not been emitted")

    def _load(self, op: loop.LoadOp, point: Point) -> Value:
        access, scope = self._access(op, point), self.dataflow.settled_within(op)
        if scope is None:
            return self.memory.load(access)
        if (across := self._transposing_axis(op, access)) is not None:
            return self._load_transposed(op, point, across, scope)
        return self.function.once((scope, access), lambda: self.memory.load(access))

    def _store(self, op: loop.StoreOp) -> None:
        axes, dtype = self.dataflow.axes_of(op), loop.dtype_of(op.value)
        unrolled = {n: x.count for n, x in self._tile.items() if n in axes and not x.lanes}
        inner = next((n for n, count in unrolled.items() if fills_word(op, n, count)), None)
        is_scalar = not any(x.lanes for x in self._tile.values())
        if inner is not None and is_scalar and unrolled[inner] == 2:
            halves = [({**x, inner: 0}, {**x, inner: 1}) for x in self._points(axes - {inner})]
            if PairEmitter(self.memory, self.dataflow, self._access, self._resolve).store(
                op, halves
            ):
                return
        if inner is None or is_scalar:
            self._interleave(op.value)
            for point in self._stored_points(axes):
                value = self.value(op.value, point)
                self.memory.store(self._access(op, point), value)
            return
        for point in self._points(axes - {inner}):
            parts = [self.value(op.value, {**point, inner: n}) for n in range(unrolled[inner])]
            word = self.arithmetic.join(parts, dtype)
            self.memory.store(self._access(op, {**point, inner: 0}).in_words(len(parts)), word)

    def _transposing_axis(self, op: loop.LoadOp, access: Access) -> str | None:
        """For a load that is strided across the lanes, finds a contiguous unrolled axis."""
        lanes = access.lanes
        if lanes is None:
            return None
        fitting = [n for n, x in self._tile.items() if MIN_TRANSPOSED <= x.count <= lanes.width]
        if not fitting or (offset := self._plain_offset(op)) is None:
            return None
        for name, member in self._tile.items():
            if member.lanes and index.stride_along(offset, name) in (0, 1):
                return None
        if not self.indices.at_most(1, lanes.active):
            return None  # Idle lanes repeat the last one in use, so there must be one.
        return next((name for name in fitting if index.stride_along(offset, name) == 1), None)

    def _load_transposed(
        self, op: loop.LoadOp, point: Point, across: str, scope: Operation
    ) -> Value:
        first = self._access(op, {**point, across: 0})
        assert first.lanes is not None
        lane, width = first.lanes.number, first.lanes.width
        (vector,) = (name for name, member in self._tile.items() if member.lanes)
        last = first.lanes.active - 1

        def row(number: int) -> Value:
            turned: dict[str, Index] = {
                across: index.variable(lane),
                vector: point[vector] * width + index.minimum(number, last),
            }
            positions = (p.index or 0 for p in self.dataflow.place_of(op)[1])
            at = (self._resolve(index.substitute(x, turned), point) for x in positions)
            lanes = Lanes(width, lane, self._tile[across].count)
            return self.memory.load(first._replace(at=tuple(at), lanes=lanes))

        return column_of(self.function, (scope, first, across), row, width, point[across])

    def _choose(self, op: loop.ChooseOp, point: Point) -> Value:
        function, position = self.function, self._resolve(op.position.data, point)
        *options, last = self._operands(op)
        if isinstance(position, int):
            return self.value(options[position] if 0 <= position < len(options) else last, point)
        chosen = self.value(last, point)
        for number, option in enumerate(options):
            picked = function.compare("eq", self.indices.value(position), function.integer(number))
            chosen = function.select(picked, self.value(option, point), chosen)
        return chosen

    def _access(self, op: loop.AccessOp, point: Point) -> Access:
        buffer, lookups, axes, dtype, shape, positions, padded, fill, is_copy = self._form(op)
        own = {name: point[name] for name in self._tile if name in axes}
        inside = self._inside(own)
        base, data = self.value(buffer, point), (self.value(x, point) for x in lookups)
        at = [
            next(data)
            if x is None
            else x
            if isinstance(x, int)
            else self._resolve(x, own, inside=inside)
            for x in positions
        ]
        lanes = self._vector(own)
        return Access(base, dtype, shape, tuple(at), padded, fill, lanes, is_copy=is_copy)

    def _scratch(self, op: loop.AllocOp) -> Value:
        function, context = self.function, self.indices.context
        assert op.offset is not None

        def own_scratch() -> Value:
            stride = function.as_index(function.load_word(context, Context.SCRATCH_STRIDE))
            offset = function.binary("mul", stride, self._thread)
            return function.advance(
                function.load_word(context, Context.SCRATCH, POINTER), offset, i8
            )

        start = op.offset.data

        def place() -> Value:
            return function.advance(
                function.once("scratch", own_scratch), self.indices.value(start), i8
            )

        return function.once(op, place, 0)

    def _check(self, op: loop.CheckOp, point: Point) -> Value:
        own = {name: point[name] for name in self.dataflow.axes_of(op) if name in self._tile}
        return checked_position(op, self.value(op.position, point), self.memory, self._vector(own))


class _AccessForm(NamedTuple):
    """What is the same about a load or store at every point of a tile."""

    buffer: SSAValue
    lookups: tuple[SSAValue, ...]
    axes: frozenset[str]
    dtype: DType
    shape: Shape
    positions: tuple[Index | None, ...]
    padded: tuple[int, ...]
    fill: Number
    is_copy: bool

    @staticmethod
    def of(dataflow: Dataflow, op: loop.AccessOp) -> _AccessForm:
        kind, at = dataflow.place_of(op)
        moved = op.value if isinstance(op, loop.StoreOp) else op.results[0]
        is_only_stored = isinstance(moved.get_user_of_unique_use(), loop.StoreOp)
        return _AccessForm(
            op.buffer,
            tuple(op.lookups),
            dataflow.axes_of(op),
            kind.dtype,
            kind.shape,
            tuple([position.index for position in at]),
            tuple([axis for axis, position in enumerate(at) if position.padded]),
            op.fill.data if isinstance(op, loop.LoadOp) and op.fill is not None else 0,
            is_only_stored and isinstance(moved.owner, loop.LoadOp),
        )


def _described(op: loop.ComputeOp) -> tuple[str, tuple[SSAValue, ...], DType, DType]:
    args = _operands(op)
    return op.function.data, args, loop.dtype_of(args[-1]), loop.dtype_of(op.result)


def _operands(op: Operation) -> tuple[SSAValue, ...]:
    return tuple(op.operands)


def _plain_offset(op: loop.LoadOp) -> Index | None:
    return None if op.lookups or op.is_padded else op.offset
