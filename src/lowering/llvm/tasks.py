"""The functions of one kernel: its entry, and a task for each loop that the threads share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from xdsl.ir import Operation, SSAValue

from nnopt import abi
from nnopt.abi import Context
from nnopt.costs.loops import PARALLEL_TICKS, scheduled_ticks
from nnopt.dialects import index, loop
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.llvm.byte_vectors import ByteVectorEmitter
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder, State
from nnopt.lowering.llvm.indices import Indices, index_type
from nnopt.lowering.llvm.kernel import BodyEmitter
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.types import POINTER, i64
from nnopt.lowering.standalone import StandaloneKernel

Captured = dict[SSAValue | str | loop.Axis, Value]
"""A task gets the kernel's values that it uses, its sizes by name, and the axes around it."""


def kernel_functions(
    kernel: StandaloneKernel, name: str, linkage: Linkage, exported: bool
) -> list[Function]:
    """The entry, which comes last, takes the context, the buffers and the sizes."""
    op, count = kernel.op, len(kernel.op.args)
    parameters = [POINTER] * (1 + count) + [i64] * len(kernel.sizes)
    function = IrBuilder(name, parameters, None, exported, index_type(op, linkage.size_type.bits))
    context, *args = function.args
    sizes = dict(zip(kernel.parameters, args[count:], strict=True))
    indices = Indices(function, linkage, context, sizes.__getitem__)
    emitter = _EntryEmitter(indices, Dataflow(op), name, sizes)
    for buffer, pointer in zip(op.args, args, strict=False):
        emitter.define(buffer, pointer)
    for inner in op.body.block.ops:
        emitter.statement(inner)
    return [*emitter.tasks, function.finish()]


class _EntryEmitter(ByteVectorEmitter):
    """Emits a kernel's entry, which hands each parallel loop to the pool as a task."""

    def __init__(
        self, indices: Indices, dataflow: Dataflow, name: str, sizes: dict[str, Value]
    ) -> None:
        super().__init__(indices, dataflow, thread=indices.function.integer(0))
        self._name, self._sizes = name, sizes
        self.tasks: list[Function] = []

    def statement(self, op: Operation) -> None:
        if isinstance(op, loop.ForOp) and _parallel_axes(op):
            self._hand_to_pool(op, f"{self._name}.task{len(self.tasks)}")
        else:
            super().statement(op)

    def _hand_to_pool(self, nest: loop.ForOp, name: str) -> None:
        function, indices = self.function, self.indices

        def value_of(expression: index.Index) -> Value:
            return function.as_word(indices.value(self._resolve(expression, {})))

        captured: Captured = {x: self.value(x, {}) for x in Dataflow.captures(nest)}
        captured.update(self._sizes.items())
        captured.update((x, value_of(index.variable(x.name))) for x in loop.axes_around(nest))
        frame = function.stack_words(1 + len(captured))
        for position, value in enumerate([indices.context, *captured.values()]):
            function.store_word(value, frame, position)
        extents = (axis.extent for axis in _parallel_axes(nest))
        # An extent that follows a tile's position may be negative, for an empty loop.
        count = value_of(
            index.product(index.maximum(x, 0) if index.variables(x) else x for x in extents)
        )
        pool = function.load_word(indices.context, Context.POOL, POINTER)
        ticks = scheduled_ticks(nest, self.dataflow.axes_of)
        if index.symbols(ticks):  # With no pool, the caller runs the task.
            pool = function.select(indices.is_below(ticks, PARALLEL_TICKS), function.null(), pool)
        indices.linkage.imported(abi.PARALLEL_FOR, [POINTER, POINTER, POINTER, i64], None)
        function.call(abi.PARALLEL_FOR, [pool, function.address_of(name), frame, count])
        self.tasks.append(_task(nest, name, captured, self))


def _task(nest: loop.ForOp, name: str, captured: Captured, caller: BodyEmitter) -> Function:
    function = IrBuilder(name, [POINTER, i64, i64, i64], None, False, caller.function.index)
    frame, *words = function.args
    begin, end, thread = map(function.as_index, words)
    context = function.load_word(frame, 0, POINTER)
    received = {
        key: function.load_word(frame, position, passed.type)
        for position, (key, passed) in enumerate(captured.items(), start=1)
    }
    indices = Indices(function, caller.indices.linkage, context, received.__getitem__)
    emitter = ByteVectorEmitter(indices, caller.dataflow, thread)
    with ExitStack() as scope:
        for key, value in received.items():
            if isinstance(key, loop.Axis):
                scope.enter_context(indices.bound(key.name, function.as_index(value), key.extent))
            elif not isinstance(key, str):
                emitter.define(key, value)
        _run_iterations(nest, emitter, begin, end)
    return function.finish()


def _run_iterations(nest: loop.ForOp, emitter: BodyEmitter, begin: Value, end: Value) -> None:
    """Emits a range of the parallel iterations, which is never empty.

    Dividing by a dynamic extent can take longer than a short iteration. So the last axis then gets
    a loop of its own, and only each line of it is found by division.
    """
    function, indices = emitter.function, emitter.indices
    parallel = _parallel_axes(nest)
    axes = [axis for axis in parallel if axis.extent != 1]

    def run(state: State) -> State:
        emitter.run_axes(nest, nest.axes.data[len(parallel) :])
        return state

    def iteration(number: Value, state: State) -> State:
        with _numbered(indices, axes, number):
            return run(state)

    def line(number: Value, state: State) -> State:
        def step(position: Value, state: State) -> State:
            with indices.bound(axes[-1].name, position, axes[-1].extent):
                return run(state)

        before = function.binary("mul", number, length)
        start, stop = (function.binary("sub", x, before) for x in (begin, end))
        start = function.uniform_intrinsic("smax", start, function.integer(0))
        stop = function.uniform_intrinsic("smin", stop, length)
        with _numbered(indices, axes[:-1], number):
            return function.loop(start, stop, state, step, runs_once=True)

    with ExitStack() as scope:
        for axis in parallel:
            if axis.extent == 1:
                scope.enter_context(emitter.fixed(axis.name, 0))
        if not all(isinstance(axis.extent, int) for axis in axes[1:]):
            length, one = indices.value(axes[-1].extent), function.integer(1)
            ends = begin, function.binary("sub", end, one)
            first, last = (function.binary("udiv", x, length) for x in ends)
            function.loop(first, function.binary("add", last, one), [], line, runs_once=True)
        else:
            function.loop(begin, end, [], iteration, runs_once=True)


@contextmanager
def _numbered(indices: Indices, axes: Sequence[loop.Axis], number: Value) -> Iterator[None]:
    """Gives axes the positions of one of their iterations, in row-major order."""
    extents = tuple(axis.extent for axis in axes)
    with ExitStack() as scope:
        scope.enter_context(indices.bound("#task", number, index.product(extents)))
        positions = index.delinearize(index.variable("#task"), extents)
        for axis, position in zip(axes, positions, strict=True):
            scope.enter_context(indices.bound(axis.name, indices.value(position), axis.extent))
        yield


def _parallel_axes(nest: loop.ForOp) -> list[loop.Axis]:
    return [axis for axis in nest.axes.data if axis.kind == loop.AxisKind.PARALLEL]
