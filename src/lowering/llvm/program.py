"""The conversion of a program to the entry functions that `nnopt.abi` lays down."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import llvm
from xdsl.dialects.builtin import f64, i1, i8, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from nnopt import abi
from nnopt.abi import Context
from nnopt.dialects import index, llvmx, loop
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.signature import describe_tensor, input_symbols
from nnopt.lowering.llvm.function import POINTER, Function, State
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.linkage import Linkage, kernel_symbol
from nnopt.lowering.memory_plan import aligned_size, allocations, planned_size

OPERANDS_PER_FUNCTION = 512
"""LLVM's time on one function grows faster than its length, so a long program is cut up."""


@dataclass(frozen=True)
class KernelNeeds:
    may_fault: bool
    scratch_size: Index

    @staticmethod
    def of(kernel: loop.KernelOp) -> KernelNeeds:
        checks = any(isinstance(op, loop.CheckOp) for op in kernel.walk())
        return KernelNeeds(checks, planned_size(allocations(kernel)))


def weights_of(program: loop.ProgramOp) -> list[loop.ConstantOp]:
    return [op for op in program.walk() if isinstance(op, loop.ConstantOp)]


def _conditions(program: loop.ProgramOp) -> list[loop.RequireOp | loop.BindOp]:
    return [op for op in program.walk() if isinstance(op, loop.RequireOp | loop.BindOp)]


def _cut_up(ops: Sequence[Operation]) -> list[list[Operation]]:
    pieces: list[list[Operation]] = []
    room = 0
    for op in ops:
        if room <= 0:
            pieces.append([])
            room = OPERANDS_PER_FUNCTION
        pieces[-1].append(op)
        room -= max(len(op.operands), 1)
    return pieces


def manifest_of(program: loop.ProgramOp) -> abi.Manifest:
    buffers = [loop.buffer_type(arg) for arg in program.args]
    inputs = dict(zip(program.inputs.value, buffers, strict=False))
    outputs = dict(zip(program.outputs.value, buffers[len(inputs) :], strict=True))
    published = [op.output for op in program.walk() if isinstance(op, loop.PublishOp)]
    slots = [alloc.slot.data for alloc in allocations(program) if alloc.slot is not None]
    return abi.Manifest(
        tuple(describe_tensor(*item) for item in inputs.items()),
        tuple(describe_tensor(*item) for item in outputs.items()),
        tuple(input_symbols(inputs)),
        tuple(condition.message.data for condition in _conditions(program)),
        tuple(abi.KernelCall(call.callee.data, tuple(call.ops.value)) for call in program.calls),
        tuple(program.late_symbols),
        tuple(program.args.index(output) - len(inputs) for output in published),
        heap_slots=max(slots, default=-1) + 2,  # The last is for scratch memory.
    )


@dataclass
class LowerProgram(RewritePattern):
    linkage: Linkage
    manifest: abi.Manifest
    kernels: Mapping[str, KernelNeeds]
    timed: bool

    @op_type_rewrite_pattern
    def match_and_rewrite(self, program: loop.ProgramOp, rewriter: PatternRewriter, /) -> None:
        entry = _Program(program, self.linkage, self.manifest, self.kernels, self.timed)
        entry.emit_sizes()
        entry.emit_steps(list(program.body.block.ops), abi.RUN_FUNCTION)
        rewriter.replace(program, entry.functions)


class _Program:
    def __init__(
        self,
        program: loop.ProgramOp,
        linkage: Linkage,
        manifest: abi.Manifest,
        kernels: Mapping[str, KernelNeeds],
        timed: bool,
    ) -> None:
        self.program, self.linkage, self.manifest = program, linkage, manifest
        self.kernels, self.timed = kernels, timed
        self.functions: list[llvm.FuncOp] = []
        given = [*program.args, *(constant.result for constant in weights_of(program))]
        self.table = {buffer: position for position, buffer in enumerate(given, start=1)}
        self.status: dict[Operation, int] = {op: n for n, op in enumerate(program.calls, start=1)}
        self.status |= {op: -n for n, op in enumerate(_conditions(program), start=1)}
        self._names = 0

    def is_late(self, *sizes: Index) -> bool:
        return not index.symbols(*sizes).isdisjoint(self.manifest.late_symbols)

    def is_checked_up_front(self, op: loop.RequireOp) -> bool:
        return op.parent_op() is self.program and not self.is_late(op.zero.data)

    def emit_sizes(self) -> None:
        steps = _Steps(self, abi.SIZES_FUNCTION)
        for op in self.program.body.block.ops:
            if isinstance(op, loop.RequireOp) and self.is_checked_up_front(op):
                steps.require(op)
        shapes = (loop.buffer_type(x).shape for op in self.program.walk() for x in op.results)
        for shape in dict.fromkeys(shapes):
            if not self.is_late(*shape):
                steps.limit(shape)
        scratch: Index = 0
        for needs in self.kernels.values():
            if not self.is_late(needs.scratch_size):
                scratch = index.maximum(scratch, needs.scratch_size)
        outputs = self.program.args[len(self.manifest.inputs) :]
        dimensions = (size for output in outputs for size in loop.buffer_type(output).shape)
        for position, size in enumerate(
            [planned_size(allocations(self.program)), scratch, *dimensions]
        ):
            steps.function.store_word(steps.indices.value(size), steps.table, position)
        steps.finish()

    def emit_steps(self, ops: Sequence[Operation], name: str | None = None) -> str:
        """A function that runs `ops`. It needs no captures: every buffer has a fixed place."""
        self._names += 1
        steps = _Steps(self, name or f"steps.{self._names}")
        if len(pieces := _cut_up(ops)) > 1:
            for piece in pieces:
                steps.run(self.emit_steps(piece))
        else:
            for op in ops:
                steps.emit(op)
        steps.finish()
        return steps.function.name


class _Steps:
    """One function of the form `(context, table) -> status`."""

    def __init__(self, program: _Program, name: str) -> None:
        self.program = program
        exported = name in (abi.SIZES_FUNCTION, abi.RUN_FUNCTION)
        self.function = Function(name, [POINTER, POINTER], i64, exported)
        self.context, self.table = self.function.args
        self.indices = Indices(self.function, program.linkage, self.context)

    def finish(self) -> None:
        self.program.functions.append(self.function.finish(self.function.integer(0)))

    def emit(self, op: Operation) -> None:
        function = self.function
        match op:
            case loop.CallOp() if self.program.timed:
                self.timed_call(op)
            case loop.CallOp():
                self.call(op)
            case loop.RequireOp() if not self.program.is_checked_up_front(op):
                self.require(op)
            case loop.AllocOp() | loop.ViewOp() if self.program.is_late(
                *loop.buffer_type(op.result).shape
            ):
                self.limit(loop.buffer_type(op.result).shape)
                if isinstance(op, loop.AllocOp) and op.slot is not None:
                    self.reserve(op.slot.data, self.indices.value(aligned_size(op)))
            case loop.BindOp():
                value = function.load(self.pointer(op.value), i64)
                word = Context.SYMBOLS + self.program.linkage.symbols.index(op.sym.data)
                function.store_word(value, self.context, word)
                unfit = function.compare("ugt", value, function.integer(abi.MAX_ELEMENTS))
                function.return_if(unfit, self.program.status[op])
            case loop.CopyOp():
                self.copy(op)
            case loop.PublishOp():
                function.store_word(
                    self.pointer(op.source), self.table, self.program.table[op.output]
                )
            case loop.IfOp():
                first, second = (self.outline(region.block) for region in op.regions)
                function.branch(
                    self.flag(op.condition), lambda: self.run(first), lambda: self.run(second)
                )
            case loop.WhileOp():
                body = self.outline(op.body.block)
                function.loop_while(lambda: self.flag(op.condition), lambda: self.run(body))
            case loop.RepeatOp():
                self.repeat(op)

    def outline(self, block: Block) -> str:
        return self.program.emit_steps(list(block.ops))

    def run(self, steps: str) -> State:
        status = self.function.call(steps, [self.context, self.table], i64).results[0]
        self.fail_unless_zero(status, status)
        return []

    def fail_unless_zero(self, value: SSAValue, status: SSAValue | int) -> None:
        self.function.return_if(
            self.function.compare("ne", value, self.function.integer(0)), status
        )

    def require(self, op: loop.RequireOp) -> None:
        self.fail_unless_zero(self.indices.value(op.zero.data), self.program.status[op])

    def limit(self, shape: Shape) -> None:
        """Refuse a shape whose size could overflow. The product is taken in floating point."""
        if not index.symbols(*shape):
            return
        function = self.function
        count = function.constant(1.0, f64)
        for size in shape:
            factor = function.convert(
                llvm.SIToFPOp, self.indices.value(index.maximum(size, 1)), f64
            )
            count = function.binary(llvm.FMulOp, count, factor)
        too_many = function.compare("ogt", count, function.constant(float(abi.MAX_ELEMENTS), f64))
        function.return_if(too_many, abi.NO_MEMORY)

    def flag(self, buffer: SSAValue) -> SSAValue:
        byte = self.function.load(self.pointer(buffer), i8, alignment=1)
        return self.function.compare("ne", byte, self.function.constant(0, i8))

    def pointer(self, buffer: SSAValue) -> SSAValue:
        function, root = self.function, loop.underlying(buffer)
        if not isinstance(alloc := root.owner, loop.AllocOp):
            return function.load_word(self.table, self.program.table[root], POINTER)
        if alloc.slot is not None:
            return function.load_word(
                self.context, self.program.manifest.heap_word(alloc.slot.data), POINTER
            )
        assert alloc.offset is not None
        arena = function.load_word(self.table, 0, POINTER)
        return function.advance(arena, self.indices.value(alloc.offset.data), i8)

    def reserve(self, slot: int, size: SSAValue) -> None:
        function = self.function

        def grow() -> State:
            callback = function.load_word(self.context, Context.GROW, POINTER)
            failed = function.emit(
                llvmx.CallIndirectOp, [callback, function.integer(slot), size], i64
            )
            self.fail_unless_zero(failed, abi.NO_MEMORY)
            return []

        capacity = function.load_word(self.context, self.program.manifest.heap_word(slot) + 1)
        function.branch(function.compare("sge", size, capacity), grow, list)

    def call(self, op: loop.CallOp) -> None:
        function, needs = self.function, self.program.kernels[op.callee.data]
        saved = {}
        if self.program.is_late(needs.scratch_size):
            words = (Context.SCRATCH, Context.SCRATCH_STRIDE)
            saved = {word: function.load_word(self.context, word) for word in words}
            self.lend_scratch(self.indices.value(needs.scratch_size))
        function.call(kernel_symbol(op.callee.data), [self.context, *map(self.pointer, op.args)])
        for word, value in saved.items():
            function.store_word(value, self.context, word)
        if needs.may_fault:
            self.fail_unless_zero(
                function.load_word(self.context, Context.FAULT), self.program.status[op]
            )

    def timed_call(self, op: loop.CallOp) -> None:
        function, clock = self.function, self.program.linkage.imported(abi.CLOCK, [], i64)
        started = function.call(clock, [], i64).results[0]
        self.call(op)
        spent = function.binary(llvm.SubOp, function.call(clock, [], i64).results[0], started)
        times = function.load_word(self.context, Context.TIMES, POINTER)
        word = self.program.status[op] - 1
        total = function.binary(llvm.AddOp, function.load_word(times, word), spent)
        function.store_word(total, times, word)

    def lend_scratch(self, size: SSAValue) -> None:
        function, manifest = self.function, self.program.manifest
        slot, threads = manifest.heap_slots - 1, function.load_word(self.context, Context.THREADS)
        self.reserve(slot, function.binary(llvm.MulOp, size, threads))
        start = function.load_word(self.context, manifest.heap_word(slot))
        function.store_word(start, self.context, Context.SCRATCH)
        function.store_word(size, self.context, Context.SCRATCH_STRIDE)

    def copy(self, op: loop.CopyOp) -> None:
        function, size = self.function, self.indices.value(loop.buffer_type(op.source).bytes)
        place = self.pointer(op.destination)
        if op.row is not None:
            row = function.load(self.pointer(op.row), i64)
            place = function.advance(place, function.binary(llvm.MulOp, row, size), i8)
        args = [place, self.pointer(op.source), size, function.constant(False, i1)]
        function.intrinsic("memcpy", args, None, POINTER, POINTER, i64)

    def repeat(self, op: loop.RepeatOp) -> None:
        body, counter = self.outline(op.body.block), self.pointer(op.counter)

        def iteration(number: SSAValue, state: State) -> State:
            self.function.store(number, counter)
            return self.run(body)

        self.function.loop(
            self.function.integer(0), self.indices.value(op.count.data), [], iteration
        )
