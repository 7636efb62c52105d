"""The conversion of a program of fixed sizes to a library that needs no runtime.

What `runtime/cpu/model.py` does before each run, an entry function does here, in the caller's one
block of memory. That block holds the context, the table of buffers, the next state and the planned
arena, in this order. The kernels' scratch memory is planned with the buffers, except in a tiled
program, where it is the caller's L1.

A run copies its next state over the caller's state only once it has succeeded.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from xdsl.context import Context as DialectContext
from xdsl.dialects.builtin import ModuleOp, StringAttr

from nnopt import abi
from nnopt.abi import Context
from nnopt.dialects import index, loop
from nnopt.dialects.records import RecordAttr
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import ModelError, UnsupportedError, UsageError
from nnopt.lowering.fixed_sizes import require_fixed_sizes
from nnopt.lowering.kernel_stream import kernels_of
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.convert import Conversion
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.program import LibraryPlaces
from nnopt.lowering.llvm.types import POINTER, Type, i1, i8, i32, i64, integer_type
from nnopt.lowering.manifest import manifest_of, reads_symbol, weights_of
from nnopt.lowering.math.expand_math import ExpandMathPass
from nnopt.lowering.memory_plan import (
    TIGHT_ALIGNMENT,
    LibraryArena,
    PlanMemoryPass,
    allocations,
    budget_of,
    library_context_words,
    library_header_bytes,
    planned_size,
)
from nnopt.lowering.schedules.apply import ApplySchedulesPass
from nnopt.lowering.scratchpad import budget
from nnopt.support.serialization import from_json, to_json

LIBRARY_ATTRIBUTE = "nnopt.library"

RUN, RUN_OBSERVED = "library.run", "library.run_observed"
"""Exported: `(arena, inputs..., outputs...)` and `(arena, inputs[], outputs[], observer)`.

In a tiled program, `l1` follows `arena`. In one with state, `state` comes next, and its tensors are
not among the inputs and the outputs.
"""

RESET = "library.reset"
"""Exported by a program with state: `(state)`."""

WEIGHTS, POOL, NEXT_RUN = "library.weights", "library.pool", "library.next_run"
"""Imported, and without parameters: the block of weights, the pool, and the run's number."""

ENTROPY = "library.entropy"
"""Imported likewise, if some random op has no seed."""

OBSERVER_WORD = Context.SYMBOLS
"""The word of the context that holds the observer. Observed code keeps its symbols after it."""

MAX_WEIGHT_BYTES = 2_000_000_000
"""A C program's code and static data must lie within 2 GiB of each other."""

_WORD = 8


@dataclass(frozen=True)
class Result:
    """Describes the tensor that one layer writes."""

    dtype: str
    count: int


@dataclass(frozen=True)
class LibraryLayout:
    """Holds the sizes and places that a C program must know beside the manifest."""

    arena_bytes: int
    """This includes room to align the arena, so the caller need not."""
    alignment: int
    threads: int
    weight_offsets: tuple[int, ...]
    weight_bytes: int
    results: tuple[Result, ...]
    l1_bytes: int = 0
    """This includes such room too. It and the rest are 0 unless the program is tiled."""
    l2_bytes: int = 0
    """The arena, the inputs and the outputs."""
    channels: int = 0
    state_bytes: int = 0
    """This includes room to align the state. It is 0 for a model without any."""
    shared_arena_bytes: int = 0
    """An arena of this size has room for the inputs and the outputs too."""
    tensor_offsets: tuple[int, ...] = ()
    """They then lie this far from the first aligned address in it."""

    @staticmethod
    def of(module: ModuleOp) -> LibraryLayout:
        record = module.attributes.get(LIBRARY_ATTRIBUTE)
        try:
            return from_json(LibraryLayout, record.value if isinstance(record, RecordAttr) else {})
        except TypeError as error:
            raise ModelError(
                "the module was lowered for the JIT and not for a C library; "
                "start from the model, or from its nn or loop stage"
            ) from error


@dataclass(frozen=True)
class LoopToLibraryPass(StagePass):
    """Emit the llvm dialect, with entry functions that C programs call on one arena."""

    name = "loop-to-library"
    stage: ClassVar[Stage] = Stage.LOOP
    converts: ClassVar[bool] = True

    pointer_bits: int = 64
    alignment: int = abi.ALIGNMENT
    threads: int = 1

    def __post_init__(self) -> None:
        if self.pointer_bits not in (32, 64) or self.threads < 1:
            raise UsageError("pointer_bits is 32 or 64, and threads is at least 1")
        if self.alignment < _WORD or self.alignment.bit_count() != 1:
            raise UsageError(f"the alignment is a power of two from 8 up, not {self.alignment}")

    def requires(self) -> Sequence[StagePass]:
        return ApplySchedulesPass(), ExpandMathPass(), self.memory_plan()

    def memory_plan(self) -> PlanMemoryPass:
        is_board = self.pointer_bits == 32
        return PlanMemoryPass(self.alignment, library_threads=self.threads, thorough=is_board)

    def apply(self, ctx: DialectContext, op: ModuleOp) -> None:
        require_fixed_sizes(loop.ProgramOp.within(op))
        limits = budget_of(op)
        options = self if limits is None else replace(self, alignment=TIGHT_ALIGNMENT)
        if limits is not None:  # A schedule of the user's may have taken more since the tiling.
            budget.require_fit(op, limits)
        entries = _Entries(op, options)
        conversion, linkage = Conversion(op, library=entries.places), entries.linkage
        functions = [x for x in conversion.functions(linkage) if x.name != abi.SIZES_FUNCTION]
        functions += [entries.run_observed(), entries.run()]
        functions += [entries.reset()] if entries.states else []
        conversion.replace_ops(linkage.completed(functions))
        op.attributes[LIBRARY_ATTRIBUTE] = RecordAttr.of(to_json(entries.library))
        if self.pointer_bits != 64:  # Other tools take pointers to have 64 bits.
            layout = f"p:{self.pointer_bits}:{self.pointer_bits}"
            op.attributes["llvm.data_layout"] = StringAttr(layout)


def _require_addressable(total: int, weights: int, pointer_bits: int) -> None:
    if weights > MAX_WEIGHT_BYTES:
        raise UnsupportedError(
            f"the weights take {weights:,} bytes, more than a linker can place in a C program; "
            "quantize the model, or build a .nnx file"
        )
    if total >> (pointer_bits - 1):
        raise UnsupportedError(
            f"the model needs {total:,} bytes, more than {pointer_bits}-bit code can address; "
            "use smaller inputs or a 64-bit target"
        )


def _fixed(size: index.Index) -> int:
    if not isinstance(size, int):
        raise ModelError(f"no input gives the size {size} a value")
    return size


class _Entries:
    """Reads the planned program before it is converted, and writes the entries after."""

    def __init__(self, module: ModuleOp, options: LoopToLibraryPass) -> None:
        program, self.options = loop.ProgramOp.within(module), options
        self.linkage = Linkage(integer_type(options.pointer_bits))
        self.manifest = manifest = manifest_of(program)
        self.states, self.state_sizes = manifest.states, manifest.state_sizes()
        self.inputs, self.outputs = (
            len(specs) - len(self.states) for specs in (manifest.inputs, manifest.outputs)
        )
        self.is_random = reads_symbol(module, abi.RUN_NUMBER)
        self.needs_entropy = reads_symbol(module, abi.ENTROPY)
        sizes = (self._aligned(op.value.data.array.nbytes) for op in weights_of(program))
        *offsets, weight_bytes = itertools.accumulate(sizes, initial=0)
        needs = {
            op.sym_name.data: _fixed(planned_size(allocations(op), options.alignment))
            for op in kernels_of(module)
        }
        given = sum(_fixed(loop.buffer_type(x).bytes) for x in program.args)
        _fixed(planned_size(allocations(program), options.alignment))
        arena = LibraryArena.of(module)
        self.is_tiled = budget_of(module) is not None
        self.table_start = library_context_words(program) * _WORD
        strides = (0 if self.is_tiled else needs[call.callee.data] for call in program.calls)
        scratch = [
            (at, n) if n else None for at, n in zip(arena.scratch_offsets, strides, strict=True)
        ]
        self.places = LibraryPlaces(offsets, scratch, options.threads)
        self.next_state_start = library_header_bytes(program, options.alignment)
        self.arena_start = self.next_state_start + self._aligned(sum(self.state_sizes))
        overhead = self.arena_start + options.alignment - 1
        buffers = (loop.buffer_type(call.args[-1]) for call in program.calls)
        results = tuple(Result(buffer.dtype.name, _fixed(buffer.size)) for buffer in buffers)
        self.library = LibraryLayout(
            overhead + arena.size,
            options.alignment,
            options.threads,
            tuple(offsets),
            weight_bytes,
            results,
            state_bytes=sum(self.state_sizes) + abi.STATE_ALIGNMENT - 1 if self.states else 0,
            shared_arena_bytes=overhead + arena.shared_size,
            tensor_offsets=tuple(self.arena_start + at for at in arena.tensor_offsets),
        )
        if self.is_tiled:
            used = budget.used_memory(module)
            waits = (op.channel.data for op in module.walk() if isinstance(op, loop.WaitOp))
            channels = max(waits, default=0) + 1
            self.library = replace(
                self.library, l1_bytes=used.l1, l2_bytes=used.l2, channels=channels
            )
        total = self.arena_start + arena.size + weight_bytes + given
        _require_addressable(total, weight_bytes, options.pointer_bits)

    def _aligned(self, size: int) -> int:
        return size + -size % self.options.alignment

    @property
    def _memories(self) -> int:
        """How many blocks of memory a run takes before its tensors."""
        return 1 + self.is_tiled + bool(self.states)

    def _align(self, function: IrBuilder, memory: Value, alignment: int) -> Value:
        size_type = integer_type(self.options.pointer_bits)
        unaligned = function.advance(memory, alignment - 1, i8)
        mask = function.constant(-alignment, size_type)
        return function.intrinsic("ptrmask", [unaligned, mask], POINTER, POINTER, size_type)

    def _state_tensors(self, function: IrBuilder, block: Value) -> dict[abi.State, Value]:
        offsets = itertools.accumulate(self.state_sizes, initial=0)
        return {
            x: function.advance(block, n, i8) for x, n in zip(self.states, offsets, strict=False)
        }

    def reset(self) -> Function:
        function = IrBuilder(RESET, [POINTER], None, exported=True)
        block = self._align(function, function.args[0], abi.STATE_ALIGNMENT)
        tensors = self._state_tensors(function, block)
        for state, size in zip(self.states, self.state_sizes, strict=True):
            byte = function.constant((state.fill + 128) % 256 - 128, i8)
            args = [
                tensors[state],
                byte,
                function.constant(size, i64),
                function.constant(False, i1),
            ]
            function.intrinsic("memset", args, None, POINTER, i64)
        return function.finish()

    def run_observed(self) -> Function:
        size_type = integer_type(self.options.pointer_bits)
        function = IrBuilder(RUN_OBSERVED, [POINTER] * (self._memories + 3), i32, exported=True)
        *memories, inputs, outputs, observer = function.args

        def imported(name: str, result: Type) -> Value:
            return function.call(self.linkage.imported(name, [], result), [], result)

        def listed(
            specs: Sequence[abi.TensorSpec], array: Value, own: Mapping[str, Value]
        ) -> list[Value]:
            """The caller's array holds the tensors that are not the state's own."""
            places = (function.advance(array, n, POINTER) for n in itertools.count())
            given = (function.load(x, POINTER, size_type.bits // 8) for x in places)
            return [own[spec.name] if spec.name in own else next(given) for spec in specs]

        state = self._align(function, memories.pop(), abi.STATE_ALIGNMENT) if self.states else None
        context, *l1 = (self._align(function, x, self.options.alignment) for x in memories)
        old, new = dict[str, Value](), dict[str, Value]()
        if state is not None:
            next_state = function.advance(context, self.next_state_start, i8)
            old = {x.input: place for x, place in self._state_tensors(function, state).items()}
            new = {
                x.output: place for x, place in self._state_tensors(function, next_state).items()
            }
        words: dict[int, Value] = {
            Context.POOL: imported(POOL, POINTER),
            Context.SCRATCH_STRIDE: function.integer(0),
            Context.FAULT: function.integer(0),
            OBSERVER_WORD: observer,
        }
        if l1:
            words[Context.SCRATCH] = l1[0]
        if self.is_random:
            words[Context.RUN_NUMBER] = imported(NEXT_RUN, i64)
        if self.needs_entropy:
            words[Context.ENTROPY] = imported(ENTROPY, i64)
        for word, value in words.items():
            function.store_word(value, context, word)

        table = function.advance(context, self.table_start, i8)
        buffers = [function.advance(context, self.arena_start, i8)]
        buffers += listed(self.manifest.inputs, inputs, old)
        buffers += listed(self.manifest.outputs, outputs, new)
        buffers += [imported(WEIGHTS, POINTER)] if self.library.weight_offsets else []
        for position, buffer in enumerate(buffers):
            function.store_word(buffer, table, position)
        status = function.call(abi.RUN_FUNCTION, [context, table], i64)
        if state is not None:
            failed, nothing = (
                function.compare("ne", status, function.integer(0)),
                function.integer(0),
            )
            size = function.select(failed, nothing, function.integer(sum(self.state_sizes)))
            args = [state, next_state, size, function.constant(False, i1)]
            function.intrinsic("memcpy", args, None, POINTER, POINTER, i64)
        return function.finish(function.convert("trunc", status, i32))

    def run(self) -> Function:
        count = self._memories
        function = IrBuilder(RUN, [POINTER] * (count + self.inputs + self.outputs), i32, True)
        memories, tensors = function.args[:count], function.args[count:]
        array = function.stack_words(len(tensors) + 1)
        for position, tensor in enumerate(tensors):
            place = function.advance(array, position, POINTER)
            function.store(tensor, place, self.options.pointer_bits // 8)
        args = [*memories, array, function.advance(array, self.inputs, POINTER), function.null()]
        return function.finish(function.call(RUN_OBSERVED, args, i32))
