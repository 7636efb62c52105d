"""Emitting one thread's code. Register tiles are unrolled as on a CPU, but hold only scalars.

A GPU has no vector arithmetic. It does have wide loads and stores, so neighbouring points of a
tile share one wherever their elements are aligned and lie side by side.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial

from xdsl.dialects import gpu
from xdsl.ir import Operation

from nnopt.dialects import gpux, index, loop
from nnopt.dialects.dots import WORD, Dot, instructions_of
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.loop.nesting import MAX_TILE
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.lowering.analysis.contractions import byte_loads
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.analysis.value_ranges import always_passes
from nnopt.lowering.gpu import accesses
from nnopt.lowering.gpu.arithmetic import GpuArithmetic
from nnopt.lowering.gpu.memory import DeviceAccess, DeviceMemory
from nnopt.lowering.gpu.tensor_cores import WarpProduct, warp_product
from nnopt.lowering.llvm.checks import from_start
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.function import State
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.kernel import BodyEmitter
from nnopt.lowering.llvm.register_tiles import Body, Point
from nnopt.lowering.llvm.types import f16, f32, i1, i32, i64, struct_type


class ThreadEmitter(BodyEmitter):
    clamps_tiles = False

    arithmetic: GpuArithmetic

    def __init__(
        self,
        kernel: loop.KernelOp,
        indices: Indices,
        arithmetic: GpuArithmetic,
        machine: loop.GpuMachine,
        fault: Sequence[Value],
    ) -> None:
        """`fault` is the fault buffer and the status to put there, if the kernel has checks."""
        super().__init__(indices, Dataflow(kernel), indices.function.integer(0))
        self.arithmetic, self._machine, self._fault = arithmetic, machine, fault
        self._device = DeviceMemory(indices)
        self._axes = kernel.axes
        (self._ids,) = (op for op in kernel.body.ops if isinstance(op, gpux.IdsOp))
        self._written = {op.buffer for op in kernel.walk() if isinstance(op, loop.StoreOp)}
        self._epoch = 0
        """Goes up wherever memory may change, so that what was loaded before is not reused."""
        self._vector_axis = cache(self._widest_axis)
        self._guards = cache(lambda op: accesses.guards_of(op, self.dataflow.extents))

    def statement(self, op: Operation) -> None:
        function = self.function
        match op:
            case gpu.BarrierOp():
                first = function.constant(0, i32)
                function.intrinsic("nvvm.barrier.cta.sync.aligned.all", [first], None)
                self._epoch += 1
            case gpux.ShuffleOp():
                moved = self.arithmetic.shuffle(self.value(op.value, {}), op.distance.data)
                self.define(op.result, moved)
            case gpux.LetOp():
                self._let(op)
            case gpux.GuardOp():
                self._emit_operands_of(op)
                position, limit = (self._resolve(x.data, {}) for x in (op.position, op.limit))
                self._when(position, limit, [], lambda _: self.block(op.body.block))
            case loop.StoreOp():
                self._store(op)
            case loop.LoadOp():
                # It cannot wait until it is needed: by then another thread may have stored there.
                if op.buffer in self._written and not isinstance(op.parent_op(), loop.ReduceOp):
                    self._emit_everywhere(op.result)
            case _:
                super().statement(op)

    # Loops

    def loops(self, op: loop.LoopOp, axes: Sequence[Axis], state: State, body: Body) -> State:
        if axes and axes[0].kind in (AxisKind.VECTOR, AxisKind.MMA, AxisKind.DOT, AxisKind.DOT16):
            axes = [replace(axes[0], kind=AxisKind.UNROLL), *axes[1:]]
        return super().loops(op, axes, state, body)

    def _serial(self, axis: Axis, extent: Index, state: State, inner: Body) -> State:
        largest = self.indices.bounds(extent).high
        if largest > (MAX_TILE if axis.kind == AxisKind.INLINE else 1):
            self._epoch += 1
            return super()._serial(axis, extent, state, inner)
        for value in range(int(largest)):
            with self.fixed(axis.name, value):
                state = self._when(value, extent, state, inner)
        return state

    def _when(self, position: Index, limit: Index, state: State, inner: Body) -> State:
        indices = self.indices
        if indices.at_most(limit, position):
            return state
        if indices.at_most(position + 1, limit):
            return inner(state)
        holds = self.function.compare("slt", indices.value(position), indices.value(limit))
        return self.function.branch(holds, lambda: inner(state), lambda: state)

    def _let(self, op: gpux.LetOp) -> None:
        with ExitStack() as scope:
            for axis, value in zip(op.axes.data, op.values, strict=True):
                if isinstance(value := self._resolve(value, {}), int):
                    scope.enter_context(self.fixed(axis.name, value))
                else:
                    emitted = self.indices.value(value)
                    scope.enter_context(self.indices.bound(axis.name, emitted, axis.extent))
            self.block(op.body.block)

    # Reductions

    def _reduce(self, op: loop.ReduceOp) -> None:
        dtype, running = loop.dtype_of(op.result), accesses.running_total(op)
        result = op.result if running is None else running[1]
        points = list(self._points(self.dataflow.axes_of(result.owner)))
        empty = self.arithmetic.literal(REDUCTIONS[op.function.data](dtype), dtype)
        start = [empty if running is None else self.value(running[0], x) for x in points]

        def step(state: State) -> State:
            with self._own_values():
                for inner in op.body.block.ops:
                    self.statement(inner)
                pairs = zip(state, points, strict=True)
                return [self._accumulate(op, total, at, masked=False) for total, at in pairs]

        axes = op.axes.data
        if product := warp_product(op, self._ids, self._machine):
            totals = self.loops(op, axes[:-1], start, partial(self._mma, product, points))
        elif (loads := byte_loads(op)) and (dot := _instruction_for(self._machine, loads)):
            add = partial(self._dot, dot, loads, axes[-1], points)
            totals = self.loops(op, axes[:-1], start, add)
        else:
            totals = self.loops(op, axes, start, step)
        for point, total in zip(points, totals, strict=True):
            self._values[self._key(result, point)] = total

    def _mma(self, product: WarpProduct, points: Sequence[Point], state: State) -> State:
        """Each four points in a row differ only in the last two axes, and take one instruction."""
        function, name = self.function, product.instruction.intrinsics[WORD]
        four_sums, totals = struct_type(f32, f32, f32, f32), []
        for first in range(0, len(points), 4):
            operands = [
                self._fragment(product, load, points[first], at)
                for load, registers in (
                    (product.rows, product.row_registers()),
                    (product.columns, product.column_registers()),
                )
                for at in registers
            ]
            sums = function.intrinsic(name, [*operands, *state[first : first + 4]], four_sums)
            totals += [self._member(sums, position) for position in range(4)]
        return totals

    def _fragment(
        self, product: WarpProduct, load: loop.LoadOp, point: Point, at: Mapping[str, Index]
    ) -> Value:
        function = self.function
        value = self._register(load, point, at, replace(product.depth, kind=AxisKind.UNROLL))
        if product.per_register == 2:
            return function.convert("bitcast", value, f16)
        return function.once(
            ("tf32", value), lambda: function.intrinsic("nvvm.f2tf32.rna", [value], i32)
        )

    def _dot(
        self,
        dot: Dot,
        loads: Sequence[loop.LoadOp],
        axis: Axis,
        points: Sequence[Point],
        state: State,
    ) -> State:
        function = self.function

        def word(load: loop.LoadOp, point: Point) -> Value:
            four = self._register(load, point, {axis.name: 0}, axis)
            return function.once(("word", four), lambda: function.emit("bitcast", [four], i32))

        return [
            function.intrinsic(dot.intrinsics[WORD], [*(word(x, at) for x in loads), total], i32)
            for at, total in zip(points, state, strict=True)
        ]

    def _register(
        self, load: loop.LoadOp, point: Point, at: Mapping[str, Index], along: Axis
    ) -> Value:
        """Loads as many neighbouring elements as fill 32 bits."""
        function, count = self.function, 4 // loop.dtype_of(load.result).itemsize

        def read(step: int, width: int) -> Value:
            with self._all_fixed({**at, along.name: at[along.name] + step}):
                return self._read(load, self._place(load, point, width=width))

        if accesses.vector_width(load, along) >= count:
            return read(0, count)
        elements = tuple(read(step, 1) for step in range(count))
        return function.once(elements, lambda: self._device.vector_of(elements))

    @contextmanager
    def _all_fixed(self, values: Mapping[str, Index]) -> Iterator[None]:
        with ExitStack() as scope:
            for name, value in values.items():
                scope.enter_context(self.fixed(name, value))
            yield

    def _member(self, struct: Value, position: int) -> Value:
        return self.function.emit(
            "extractvalue", [struct], struct.type.members[position], (position,)
        )

    # Memory

    def _widest_axis(self, op: loop.AccessOp) -> tuple[str, int]:
        axes = (self._axes[name] for name in sorted(index.variables(op.offset)))
        widths = ((axis.name, accesses.vector_width(op, axis)) for axis in axes)
        return max(widths, key=lambda pair: pair[1], default=("", 1))

    def _place(
        self, op: loop.AccessOp, point: Point, lane: int = 0, width: int = 1
    ) -> DeviceAccess:
        """Returns the start of the vector that has this point in that lane."""
        buffer, along = loop.buffer_type(op.buffer), self._vector_axis(op)[0]

        def first(position: Index) -> Index:
            return self._resolve(position, point) - lane * (along in index.variables(position))

        strides = zip(index.row_major_strides(buffer.shape), op.at.data, strict=True)
        lookups = zip(op.lookups, (x for x, at in strides if at.index is None), strict=True)
        return DeviceAccess(
            self.value(op.buffer, {}),
            buffer.dtype,
            first(op.offset),
            tuple((self.value(position, point), stride) for position, stride in lookups),
            tuple((first(position), size) for position, size in self._guards(op)),
            width,
        )

    def _read(self, op: loop.LoadOp, place: DeviceAccess) -> Value:
        fill, epoch = accesses.fill_of(op), self._epoch * (op.buffer in self._written)
        return self.function.once(
            (place, repr(fill), epoch), lambda: self._device.load(place, fill)
        )

    def _load(self, op: loop.LoadOp, point: Point) -> Value:
        along, width = self._vector_axis(op)
        if width == 1:
            return self._read(op, self._place(op, point))
        lane = index.at_origin(self._resolve(index.variable(along), point)) % width
        vector = self._read(op, self._place(op, point, lane, width))
        return self.function.once((vector, lane), lambda: self.function.extract(vector, lane))

    def _store(self, op: loop.StoreOp) -> None:
        along, width = self._vector_axis(op)
        for point in self._points(self.dataflow.axes_of(op)):
            if width == 1:
                self._device.store(self._place(op, point), [self.value(op.value, point)])
            elif point[along] % width == 0:
                lanes = ({**point, along: point[along] + lane} for lane in range(width))
                values = [self.value(op.value, lane) for lane in lanes]
                self._device.store(self._place(op, point, 0, width), values)
        self._epoch += 1

    def _check(self, op: loop.CheckOp, point: Point) -> Value:
        if always_passes(op):
            return self.value(op.position, point)
        function, (fault, status) = self.function, self._fault
        given, zero = self.value(op.position, point), function.constant(0, i64)
        extent = function.as_word(self.indices.value(op.extent.data))
        position, outside = from_start(function, given, extent)

        def describe() -> State:
            function.store_word(given, fault, 1)
            function.store_word(extent, fault, 2)
            return []

        def report() -> State:
            operands = [fault, function.constant(0, i32), status]
            exchange = function.emit("cmpxchg", operands, struct_type(i32, i1))
            is_first = self._member(exchange, 1)
            return function.branch(is_first, describe, list)

        function.branch(outside, report, list)
        return function.select(outside, zero, position)


def _instruction_for(machine: loop.GpuMachine, loads: Sequence[loop.LoadOp]) -> Dot | None:
    """The operands keep their order here, so the instruction must have its types in that order."""
    dtypes = tuple(loop.dtype_of(load.result) for load in loads)
    return next((x for x in instructions_of(machine) if (x.input, x.weights) == dtypes), None)
