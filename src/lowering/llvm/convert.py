"""The conversion of kernels and of the program to LLVM functions, as `nnopt.abi` lays them down."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context as DialectContext
from xdsl.dialects import llvm
from xdsl.dialects.builtin import IntegerType, ModuleOp, i64
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from nnopt import abi
from nnopt.abi import Context
from nnopt.dialects import index, loop
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.analysis.work import PARALLEL_WORK, work_at_run_time
from nnopt.lowering.llvm.function import POINTER, IrBuilder, State
from nnopt.lowering.llvm.indices import Indices, index_type
from nnopt.lowering.llvm.kernel import BodyEmitter
from nnopt.lowering.llvm.linkage import Linkage, kernel_symbol
from nnopt.lowering.llvm.program import KernelNeeds, ProgramEmitter
from nnopt.lowering.llvm.transfers import default_hooks
from nnopt.lowering.manifest import record_manifest
from nnopt.lowering.math.expand_math import ExpandMathPass
from nnopt.lowering.memory_plan import PlanMemoryPass
from nnopt.lowering.schedules.apply import ApplySchedulesPass


@dataclass(frozen=True)
class LoopToLlvmPass(StagePass):
    """Unroll, vectorise and emit the llvm dialect."""

    name = "loop-to-llvm"
    stage: ClassVar[Stage] = Stage.LOOP
    converts: ClassVar[bool] = True

    timed: bool = False
    """Whether to add an entry that measures each call of a kernel."""

    def requires(self) -> Sequence[StagePass]:
        return ApplySchedulesPass(), ExpandMathPass(), PlanMemoryPass()

    def apply(self, ctx: DialectContext, op: ModuleOp) -> None:
        emit_llvm(op, timed=self.timed)


def emit_llvm(
    op: ModuleOp, timed: bool = False, observed: bool = False, index_bits: int = 64
) -> None:
    """Convert a module whose memory is planned. Observed code shows results to `abi.OBSERVE`."""
    manifest = record_manifest(op, timed)
    symbols = ("#observer",) * observed + manifest.symbols + manifest.data_dependent_symbols
    linkage = Linkage(symbols, IntegerType(index_bits))
    is_tiled = any(isinstance(kernel, loop.KernelOp) and kernel.is_tiled for kernel in op.ops)
    kernels = {k.sym_name.data: KernelNeeds.of(k) for k in op.ops if isinstance(k, loop.KernelOp)}
    for old in list(op.ops):
        if isinstance(old, loop.KernelOp):
            Rewriter.replace_op(old, _lower_kernel(old, linkage, index_bits))
        elif isinstance(old, loop.ProgramOp):
            emitter = ProgramEmitter(old, linkage, manifest, kernels, observed)
            Rewriter.replace_op(old, emitter.emit())
    op.body.block.add_ops(default_hooks(linkage.size_type) if is_tiled else [])
    op.body.block.add_ops(linkage.declarations)


def _lower_kernel(kernel: loop.KernelOp, linkage: Linkage, index_bits: int) -> list[llvm.FuncOp]:
    """A kernel becomes `(context, buffers...)`, and each parallel loop in it a task function."""
    name, parameters = kernel_symbol(kernel.sym_name.data), [POINTER] * (1 + len(kernel.args))
    function = IrBuilder(name, parameters, index=index_type(kernel, index_bits))
    indices = Indices(function, linkage, function.args[0])
    emitter = BodyEmitter(indices, Dataflow(kernel), thread=function.integer(0))
    for buffer, pointer in zip(kernel.args, function.args[1:], strict=True):
        emitter.define(buffer, pointer)
    tasks: list[llvm.FuncOp] = []
    for op in kernel.body.block.ops:
        if isinstance(op, loop.ForOp) and _parallel_axes(op):
            tasks.append(_hand_to_pool(op, emitter, f"{function.name}.task{len(tasks)}"))
        else:
            emitter.statement(op)
    return [*tasks, function.finish()]


def _hand_to_pool(nest: loop.ForOp, caller: BodyEmitter, name: str) -> llvm.FuncOp:
    function, context = caller.function, caller.indices.context
    captured = {value: caller.value(value, {}) for value in Dataflow.captures(nest)}
    frame = function.stack_words(1 + len(captured))
    for position, value in enumerate([context, *captured.values()]):
        function.store_word(value, frame, position)
    count = caller.indices.value(index.product(axis.extent for axis in _parallel_axes(nest)))
    pool = function.load_word(context, Context.POOL, POINTER)
    if index.symbols(work := work_at_run_time(nest)):  # With no pool, the caller runs the task.
        is_small = caller.indices.is_below(work, PARALLEL_WORK)
        pool = function.select(is_small, function.null(), pool)
    caller.indices.linkage.imported(abi.PARALLEL_FOR, [POINTER, POINTER, POINTER, i64], None)
    function.call(
        abi.PARALLEL_FOR, [pool, function.address_of(name), frame, function.as_word(count)]
    )
    return _task(nest, name, captured, caller)


def _task(
    nest: loop.ForOp, name: str, captured: dict[SSAValue, SSAValue], caller: BodyEmitter
) -> llvm.FuncOp:
    function = IrBuilder(name, [POINTER, i64, i64, i64])
    frame, begin, end, thread = function.args
    indices = Indices(function, caller.indices.linkage, function.load_word(frame, 0, POINTER))
    emitter = BodyEmitter(indices, caller.dataflow, thread)
    for position, (value, passed) in enumerate(captured.items(), start=1):
        emitter.define(value, function.load_word(frame, position, passed.type))
    axes = _parallel_axes(nest)
    extents = tuple(axis.extent for axis in axes)

    def iteration(number: SSAValue, state: State) -> State:
        with ExitStack() as scope:
            scope.enter_context(indices.bound("#task", number, index.product(extents)))
            positions = index.delinearize(index.variable("#task"), extents)
            for axis, position in zip(axes, positions, strict=True):
                if axis.extent == 1:
                    scope.enter_context(emitter.fixed(axis.name, 0))
                else:
                    emitted = indices.value(position)
                    scope.enter_context(indices.bound(axis.name, emitted, axis.extent))
            rest = nest.axes.data[len(axes) :]
            return emitter.loops(nest, rest, state, lambda _: emitter.block(nest.body.block))

    function.loop(begin, end, [], iteration, runs_once=True)
    return function.finish()


def _parallel_axes(nest: loop.ForOp) -> list[loop.Axis]:
    return [axis for axis in nest.axes.data if axis.kind == loop.AxisKind.PARALLEL]
