"""The conversion of a program to the entry functions that `nnopt.abi` lays down."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import filterfalse

from xdsl.ir import Block, Operation, SSAValue

from nnopt import abi
from nnopt.abi import Context
from nnopt.dialects import index, loop
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.parameters import Int
from nnopt.errors import ModelError
from nnopt.lowering.llvm import checkpoints, observing
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder, State
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.timing import lap, lap_function
from nnopt.lowering.llvm.types import POINTER, f64, i1, i8, i64
from nnopt.lowering.manifest import checked_up_front, conditions_of, is_data_dependent, weights_of
from nnopt.lowering.memory_plan import aligned_size, allocations, planned_size
from nnopt.lowering.standalone import StandaloneKernel

OPERANDS_PER_FUNCTION = 512
"""LLVM's time on one function grows faster than its length, so a long program is cut up."""


@dataclass(frozen=True)
class LibraryPlaces:
    """Tells the program of a C library where things lie. Its table has one block of weights."""

    weight_offsets: Sequence[int]
    scratch: Sequence[tuple[int, int] | None]
    """A call that has scratch memory in the arena has its offset and its stride here."""
    threads: int


def _cut_up(ops: Sequence[Operation]) -> list[list[Operation]]:
    chunks: list[list[Operation]] = []
    room = 0
    for op in ops:
        if room <= 0:
            chunks.append([])
            room = OPERANDS_PER_FUNCTION
        chunks[-1].append(op)
        room -= max(len(op.operands), 1)
        if op.regions and any(isinstance(inner, loop.AssignOp) for inner in op.walk()):
            room = 0  # A function reads each symbol once, and this loop has changed some.
    return chunks


class ProgramEmitter:
    def __init__(
        self,
        program: loop.ProgramOp,
        linkage: Linkage,
        manifest: abi.Manifest,
        kernels: Mapping[str, StandaloneKernel],
        names: Mapping[str, str],
        library: LibraryPlaces | None,
    ) -> None:
        """`kernels` goes by the names in the calls, and `names` gives each key its function."""
        self.program, self.linkage, self.manifest = program, linkage, manifest
        self.kernels, self.names, self.library = kernels, names, library
        self.observed = library is not None
        symbols = (
            ("#observer",) * self.observed + manifest.symbols + manifest.data_dependent_symbols
        )
        self.words = {name: word for word, name in enumerate(symbols, Context.SYMBOLS)}
        """These words of the context hold the symbols."""
        self.words |= {abi.RUN_NUMBER: Context.RUN_NUMBER, abi.ENTROPY: Context.ENTROPY}
        self.timed = False
        """Whether the steps being emitted are those of the timed entry."""
        self.has_checkpoints = False
        self.functions: list[Function] = []
        given = [*program.args, *(constant.result for constant in weights_of(program))]
        self.table = {buffer: position for position, buffer in enumerate(given, start=1)}
        self.weight_offsets: dict[SSAValue, int] = {}
        if library is not None:
            weights = given[len(program.args) :]
            self.weight_offsets = dict(zip(weights, library.weight_offsets, strict=True))
            self.table |= dict.fromkeys(weights, 1 + len(program.args))
        self.status: dict[Operation, int] = {op: n for n, op in enumerate(program.calls, start=1)}
        self.status |= {op: -n for n, op in enumerate(conditions_of(program), start=1)}
        self.up_front = dict.fromkeys(checked_up_front(program, manifest))
        self.is_data_dependent = partial(is_data_dependent, manifest)
        self.hoisted: dict[Index, int] = {}
        """Sizes that the inputs decide are computed once, into a table, at these positions."""
        self._outlined = 0

    def emit(self) -> list[Function]:
        """Returns the entry functions, and all that they call but the kernels."""
        self.emit_sizes()
        ops, is_dynamic = list(self.program.body.block.ops), bool(self.manifest.symbols)
        first = self.emit_steps(ops, None if is_dynamic else abi.RUN_FUNCTION)
        if is_dynamic:
            self.emit_entry(abi.RUN_FUNCTION, first)
        if self.manifest.timed:
            self.timed = True
            self.functions.append(lap_function(self.linkage))
            self.emit_entry(abi.TIMED_FUNCTION, self.emit_steps(ops))
        if self.observed:
            self.functions += observing.observing_functions(self.linkage)
        if self.has_checkpoints:
            self.functions.append(checkpoints.checkpoint_function(self.linkage))
        return self.functions

    def emit_sizes(self) -> None:
        steps = _StepFunction(self, abi.SIZES_FUNCTION)
        for op in self.up_front:
            steps.require(op)
        shapes = (loop.buffer_type(x).shape for op in self.program.walk() for x in op.results)
        for shape in dict.fromkeys(shapes):
            if not self.is_data_dependent(*shape):
                steps.limit(shape)
        needs = (kernel.scratch_size for kernel in self.kernels.values())
        scratch = reduce(index.maximum, [0, *filterfalse(self.is_data_dependent, needs)])
        outputs = self.program.args[len(self.manifest.inputs) :]
        dimensions = (size for output in outputs for size in loop.buffer_type(output).shape)
        for position, size in enumerate(
            [planned_size(allocations(self.program)), scratch, *dimensions]
        ):
            steps.function.store_word(steps.indices.value(size), steps.table, position)
        steps.finish()

    def emit_entry(self, name: str, first: str) -> None:
        """A function that fills in the hoisted sizes, and then runs the steps called `first`."""
        steps = _StepFunction(self, name)
        if self.timed:
            lap(steps.function, abi.OTHER_ROW)
        if self.manifest.symbols:
            steps.passed.append(sizes := steps.function.stack_words(len(self.hoisted)))
            for size, position in self.hoisted.items():
                steps.function.store_word(steps.indices.value(size), sizes, position)
        steps.run(first)
        steps.finish()

    def emit_steps(self, ops: Sequence[Operation], name: str | None = None) -> str:
        """A function that runs `ops`. It needs no captures: every buffer has a fixed place."""
        self._outlined += 1
        steps = _StepFunction(self, name or f"steps.{self._outlined}")
        if len(chunks := _cut_up(ops)) > 1:
            for chunk in chunks:
                steps.run(self.emit_steps(chunk))
        else:
            for op in ops:
                steps.emit(op)
            if name is None:  # A loop may call this function without end.
                steps.checkpoint()
        steps.finish()
        return steps.function.name


class _StepFunction:
    """One function of the form `(context, table) -> status`.

    With dynamic inputs, all but the exported ones also take the table of hoisted sizes.
    """

    def __init__(self, program: ProgramEmitter, name: str) -> None:
        self.program = program
        exported = name in (abi.SIZES_FUNCTION, abi.RUN_FUNCTION, abi.TIMED_FUNCTION)
        takes_sizes = bool(program.manifest.symbols) and not exported
        self.function = IrBuilder(name, [POINTER] * (2 + takes_sizes), i64, exported)
        self.context, self.table, *self.hoisted = self.passed = list(self.function.args)
        self.checked: set[Hashable] = set()
        """Each symbol has one value throughout the function, so no check is needed twice."""
        self.indices = Indices(self.function, program.linkage, self.context, self.symbol)
        self.work: Index = checkpoints.LEAST_WORK
        """The bytes that the steps since the last checkpoint touch."""
        if name in (abi.RUN_FUNCTION, abi.TIMED_FUNCTION) and not program.observed:
            checkpoints.start_counting(self.function)

    def symbol(self, name: str) -> Value:
        if name not in self.program.words:
            raise ModelError(f"no input has the dimension {index.symbol(name)}, so it has no value")
        return self.function.load_word(self.context, self.program.words[name])

    def size(self, size: Index) -> Value:
        symbols, program = index.symbols(size), self.program
        if not self.hoisted or not symbols or not symbols.issubset(program.manifest.symbols):
            return self.indices.value(size)
        position = program.hoisted.setdefault(size, len(program.hoisted))
        return self.function.once(
            position, lambda: self.function.load_word(self.hoisted[0], position)
        )

    def is_new(self, check: Hashable) -> bool:
        is_new = check not in self.checked
        self.checked.add(check)
        return is_new

    def finish(self) -> None:
        self.program.functions.append(self.function.finish(self.function.integer(0)))

    def emit(self, op: Operation) -> None:
        function = self.function
        match op:
            case loop.CallOp() if self.program.library:
                self.library_call(op, self.program.library)
            case loop.CallOp():
                self.call(op)
                self.charge(abi.FIRST_KERNEL_ROW + self.program.status[op] - 1)
                self.count_work(op.args)
            case loop.RequireOp() if op not in self.program.up_front:
                self.require(op)
            case loop.AllocOp() | loop.ViewOp() if self.program.is_data_dependent(
                *loop.buffer_type(op.result).shape
            ):
                self.limit(loop.buffer_type(op.result).shape)
                if isinstance(op, loop.AllocOp) and op.slot is not None:
                    slot, size = op.slot.data, aligned_size(op)
                    if self.is_new(("room", slot, size)):
                        self.reserve(slot, self.size(size))
            case loop.ResizeOp(allocation=loop.AllocOp(slot=Int(data=slot))):
                self.limit(loop.buffer_type(op.result).shape)
                self.reserve(slot, self.size(loop.buffer_type(op.result).bytes))
            case loop.AssignOp():
                values = {name: self.size(size) for name, size in op.sizes.items()}
                for name, value in values.items():
                    self.set_symbol(name, value)
            case loop.BindOp():
                value = function.load(self.pointer(op.value), i64)
                self.set_symbol(op.sym.data, value)
                unfit = function.compare("ugt", value, function.integer(abi.MAX_ELEMENTS))
                function.return_if(unfit, self.program.status[op])
            case loop.CopyOp():
                self.copy(op)
                self.charge(abi.OTHER_ROW)
                self.count_work([op.source])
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

    def set_symbol(self, name: str, value: Value) -> None:
        self.function.store_word(value, self.context, self.program.words[name])

    def count_work(self, buffers: Sequence[SSAValue]) -> None:
        self.work = index.total([self.work, *(loop.buffer_type(x).bytes for x in buffers)])
        if not isinstance(self.work, int) or self.work >= checkpoints.WORK_PER_READING:
            self.checkpoint()

    def checkpoint(self) -> None:
        """A C library, whose code is observed, has no runtime to ask."""
        if self.work != 0 and not self.program.observed:
            status = checkpoints.checkpoint(self.function, self.size(self.work))
            self.fail_unless_zero(status, status)
            self.work, self.program.has_checkpoints = 0, True

    def outline(self, block: Block) -> str:
        return self.program.emit_steps(list(block.ops))

    def run(self, steps: str) -> State:
        status = self.function.call(steps, self.passed, i64)
        self.fail_unless_zero(status, status)
        return []

    def fail_unless_zero(self, value: Value, status: Value | int) -> None:
        self.function.return_if(
            self.function.compare("ne", value, self.function.integer(0)), status
        )

    def require(self, op: loop.RequireOp) -> None:
        self.fail_unless_zero(self.size(op.zero.data), self.program.status[op])

    def limit(self, shape: Shape) -> None:
        """Refuse a shape whose size could overflow. The product is taken in floating point."""
        if not index.symbols(*shape) or not self.is_new(shape):
            return
        function = self.function
        count = function.constant(1.0, f64)
        for size in shape:
            factor = function.convert("sitofp", self.size(index.maximum(size, 1)), f64)
            count = function.binary("fmul", count, factor)
        too_many = function.compare("ogt", count, function.constant(float(abi.MAX_ELEMENTS), f64))
        function.return_if(too_many, abi.NO_MEMORY)

    def flag(self, buffer: SSAValue) -> Value:
        byte = self.function.load(self.pointer(buffer), i8, alignment=1)
        return self.function.compare("ne", byte, self.function.constant(0, i8))

    def pointer(self, buffer: SSAValue) -> Value:
        function, root = self.function, loop.underlying(buffer)
        if not isinstance(alloc := root.owner, loop.AllocOp):
            start = self.table_entry(self.program.table[root])
            return function.advance(start, self.program.weight_offsets.get(root, 0), i8)
        if alloc.slot is not None:
            return function.load_word(
                self.context, self.program.manifest.heap_word(alloc.slot.data), POINTER
            )
        assert alloc.offset is not None
        return function.advance(self.table_entry(0), self.size(alloc.offset.data), i8)

    def table_entry(self, position: int) -> Value:
        """A library's table is short and never changes, so its entries may stay in registers."""
        load = partial(self.function.load_word, self.table, position, POINTER)
        return self.function.once(("table", position), load) if self.program.library else load()

    def reserve(self, slot: int, size: Value) -> None:
        function = self.function

        def grow() -> State:
            callback = function.load_word(self.context, Context.GROW, POINTER)
            failed = function.call_pointer(callback, function.integer(slot), size)
            self.fail_unless_zero(failed, abi.NO_MEMORY)
            return []

        capacity = function.load_word(self.context, self.program.manifest.heap_word(slot) + 1)
        function.branch(function.compare("sge", size, capacity), grow, list)

    def call(self, op: loop.CallOp) -> None:
        function, kernel = self.function, self.program.kernels[op.callee.data]
        saved = {}
        if self.program.is_data_dependent(kernel.scratch_size):
            words = (Context.SCRATCH, Context.SCRATCH_STRIDE)
            saved = {word: function.load_word(self.context, word) for word in words}
            self.lend_scratch(self.size(kernel.scratch_size))
        args = [self.context, *map(self.pointer, op.args), *map(self.size, kernel.sizes)]
        name = self.program.names[kernel.key]
        function.call(self.program.linkage.imported(name, [x.type for x in args], None), args)
        for word, value in saved.items():
            function.store_word(value, self.context, word)
        if kernel.may_fault:
            self.fail_unless_zero(
                function.load_word(self.context, Context.FAULT), self.program.status[op]
            )

    def library_call(self, op: loop.CallOp, library: LibraryPlaces) -> None:
        function, layer = self.function, self.program.status[op] - 1
        if scratch := library.scratch[layer]:
            start = function.advance(self.table_entry(0), scratch[0], i8)
            function.store_word(start, self.context, Context.SCRATCH)
            if library.threads > 1:
                stride = function.integer(scratch[1])
                function.store_word(stride, self.context, Context.SCRATCH_STRIDE)
        observing.begin_layer(function, layer, self.pointer(op.args[-1]))
        self.call(op)
        observing.end_layer(function)

    def charge(self, row: int) -> None:
        if self.program.timed:
            lap(self.function, row)

    def lend_scratch(self, size: Value) -> None:
        function, manifest = self.function, self.program.manifest
        slot, threads = manifest.heap_slots - 1, function.load_word(self.context, Context.THREADS)
        self.reserve(slot, function.binary("mul", size, threads))
        start = function.load_word(self.context, manifest.heap_word(slot))
        function.store_word(start, self.context, Context.SCRATCH)
        function.store_word(size, self.context, Context.SCRATCH_STRIDE)

    def copy(self, op: loop.CopyOp) -> None:
        function, size = self.function, self.size(loop.buffer_type(op.source).bytes)
        place = self.pointer(op.destination)
        if op.row is not None:
            row = function.load(self.pointer(op.row), i64)
            place = function.advance(place, function.binary("mul", row, size), i8)
        ends = [loop.underlying(op.source), loop.underlying(op.destination)]
        if not self.program.observed and all(isinstance(x.owner, Block) for x in ends):
            # The caller may have put a state's output, or a shared one, where its input is.
            addresses = (function.load_word(self.table, self.program.table[x]) for x in ends)
            size = function.select(function.compare("eq", *addresses), function.integer(0), size)
        args = [place, self.pointer(op.source), size, function.constant(False, i1)]
        function.intrinsic("memcpy", args, None, POINTER, POINTER, i64)

    def repeat(self, op: loop.RepeatOp) -> None:
        body, counter = self.outline(op.body.block), self.pointer(op.counter)

        def iteration(number: Value, state: State) -> State:
            self.function.store(number, counter)
            return self.run(body)

        self.function.loop(self.function.integer(0), self.size(op.count.data), [], iteration)
