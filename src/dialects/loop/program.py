"""Kernels, and the program that calls them in order on buffers."""

from __future__ import annotations

from abc import ABC
from collections.abc import Iterator, Sequence
from typing import Any, Self

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr, UnregisteredOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator, SymbolOpInterface, SymbolTable
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import index, syntax
from nnopt.dialects.blob import Blob, BlobAttr, BlobOp, parse_blob, print_blob
from nnopt.dialects.diagnostics import OpError
from nnopt.dialects.index import Index
from nnopt.dialects.loop.accesses import AccessOp
from nnopt.dialects.loop.attributes import Axis, AxisKind, BufferType, ScheduleAttr, buffer_type
from nnopt.dialects.loop.body import IndexedOp, LoopOp
from nnopt.dialects.loop.control import AssignOp, BindOp, StepOp
from nnopt.dialects.loop.nesting import verify_nesting
from nnopt.dialects.loop.transfers import L1, TransferOp
from nnopt.dialects.operation import DialectOp
from nnopt.dialects.parameters import Dim, Int, Word
from nnopt.dialects.records import RecordAttr, parse_record, print_record
from nnopt.errors import ModelError


def _parse_buffer_type(parser: Parser) -> BufferType:
    parser.parse_punctuation(":")
    return BufferType(syntax.parse_shaped(parser))


class _Function(DialectOp, ABC):
    sym_name = prop_def(StringAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator(), SymbolOpInterface())

    @property
    def args(self) -> Sequence[SSAValue]:
        return self.body.block.args

    def print_signature(self, printer: Printer) -> None:
        def print_argument(arg: SSAValue) -> None:
            printer.print_ssa_value(arg)
            printer.print_string(f": {buffer_type(arg).data}")

        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        with printer.in_parens():
            printer.print_list(self.args, print_argument)

    def print_body(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False, print_empty_block=False)

    @staticmethod
    def parse_arguments(parser: Parser) -> list[Parser.Argument]:
        return parser.parse_comma_separated_list(
            parser.Delimiter.PAREN,
            lambda: parser.parse_argument(expect_type=False).resolve(_parse_buffer_type(parser)),
        )


@irdl_op_definition
class KernelOp(_Function):
    """Loops over buffers. `schedule` is still to be applied; `scheduled` has been."""

    name = "loop.kernel"
    schedule = opt_prop_def(ScheduleAttr)
    scheduled = opt_prop_def(ScheduleAttr)
    cold = opt_prop_def(UnitAttr)
    """A cold kernel seldom runs, so its schedule favours short code."""

    @classmethod
    def of(cls, name: str, body: Block) -> Self:
        return cls.create(properties={"sym_name": StringAttr(name)}, regions=[Region(body)])

    def loops(self) -> Iterator[LoopOp]:
        return _loops_in(self.body.block)

    @property
    def axes(self) -> dict[str, Axis]:
        """Every axis by its name, which is unique within the kernel."""
        return {axis.name: axis for loop in self.loops() for axis in loop.axes.data}

    @property
    def extents(self) -> dict[str, Index]:
        return {name: axis.extent for name, axis in self.axes.items()}

    @property
    def is_tiled(self) -> bool:
        """Whether it works in L1, and reaches its arguments only through transfers."""
        return any(isinstance(use.operation, TransferOp) for x in self.args for use in x.uses)

    def verify_(self) -> None:
        verify_nesting(self.body.block)
        users = (use.operation for arg in self.args for use in arg.uses)
        if self.is_tiled and any(isinstance(op, AccessOp) for op in users):
            raise VerifyException("a kernel with transfers loads and stores only its own buffers")
        for nest in self.loops() if self.is_tiled else ():
            is_shared = any(axis.kind == AxisKind.PARALLEL for axis in nest.axes.data)
            if is_shared and any(isinstance(op, AllocOp) for op in nest.walk()):
                raise OpError(nest, "all threads share L1, so a parallel loop cannot allocate")

    def print(self, printer: Printer) -> None:
        self.print_signature(printer)
        printer.print_string(" cold" if self.cold else "")
        for keyword, steps in (("scheduled", self.scheduled), ("schedule", self.schedule)):
            if steps is not None:
                with printer.indented(2):
                    printer.print_string(f"\n{keyword} {steps.text}")
        self.print_body(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {"sym_name": parser.parse_symbol_name()}
        arguments = cls.parse_arguments(parser)
        if parser.parse_optional_keyword("cold"):
            properties["cold"] = UnitAttr()
        while keyword := parser.parse_optional_keyword_in(("scheduled", "schedule")):
            properties[keyword] = ScheduleAttr(ScheduleAttr.parse_value(parser))
        return cls.create(properties=properties, regions=[parser.parse_region(arguments)])


def _loops_in(block: Block) -> Iterator[LoopOp]:
    """Scheduling asks at every step, and this is several times faster than a general walk."""
    op = block.first_op
    while op is not None:
        if op.regions and isinstance(op, LoopOp):
            yield op
            yield from _loops_in(op.regions[0].block)
        op = op.next_op


@irdl_op_definition
class ProgramOp(_Function):
    """The whole model. Its arguments are the named inputs, then the named outputs."""

    name = "loop.program"
    inputs = prop_def(RecordAttr)
    outputs = prop_def(RecordAttr)

    @classmethod
    def of(cls, inputs: Sequence[str], outputs: Sequence[str], body: Block) -> Self:
        properties = {
            "sym_name": StringAttr("main"),
            "inputs": RecordAttr.of(list(inputs)),
            "outputs": RecordAttr.of(list(outputs)),
        }
        return cls.create(properties=properties, regions=[Region(body)])

    @staticmethod
    def within(module: ModuleOp) -> ProgramOp:
        programs = [op for op in module.ops if isinstance(op, ProgramOp)]
        if len(programs) != 1:
            raise ModelError("the module must hold one loop.program")
        return programs[0]

    @property
    def calls(self) -> list[CallOp]:
        return [op for op in self.walk() if isinstance(op, CallOp)]

    @property
    def data_dependent_symbols(self) -> list[str]:
        """The symbols that get their values from data."""
        names: list[str] = []
        for op in self.walk():
            if isinstance(op, BindOp | AssignOp):
                names += [op.sym.data] if isinstance(op, BindOp) else op.sizes
        return list(dict.fromkeys(names))

    def verify_(self) -> None:
        if not all(_is_list_of(names.value, str) for names in (self.inputs, self.outputs)):
            raise VerifyException("inputs and outputs are lists of names")
        if len(self.inputs.value) + len(self.outputs.value) != len(self.args):
            raise VerifyException("each argument needs a name, as an input or as an output")
        for op in self.body.walk():
            is_step = isinstance(op, AllocOp | CallOp | ConstantOp | RequireOp | AliasOp | StepOp)
            if not is_step and not isinstance(op, UnregisteredOp):
                raise OpError(op, "cannot stand in a program")

    def print(self, printer: Printer) -> None:
        self.print_signature(printer)
        for keyword, names in (("inputs", self.inputs), ("outputs", self.outputs)):
            printer.print_string(f" {keyword} ")
            print_record(printer, names.value)
        self.print_body(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {"sym_name": parser.parse_symbol_name()}
        arguments = cls.parse_arguments(parser)
        for keyword in ("inputs", "outputs"):
            parser.parse_keyword(keyword)
            properties[keyword] = RecordAttr.of(parse_record(parser))
        return cls.create(properties=properties, regions=[parser.parse_region(arguments)])


@irdl_op_definition
class AllocOp(IndexedOp):
    """Uninitialised memory: part of the arena in a program, of a thread's scratch in a kernel.

    `at` is its byte offset there, once memory is planned. A buffer whose size comes from data
    gets a heap `slot` instead. `in shared` and `in registers` say where a GPU keeps it, and make no
    difference on a CPU. `in l1` marks a tile, whose offset is chosen together with its size.
    """

    name = "loop.alloc"
    offset = opt_prop_def(Dim)
    slot = opt_prop_def(Int)
    space = opt_prop_def(Word)
    result = result_def(BufferType)

    @classmethod
    def of(cls, buffer: BufferType) -> Self:
        return cls.create(result_types=[buffer])

    def verify_(self) -> None:
        if self.space is not None and self.space.data not in ("shared", "registers", L1):
            raise VerifyException("the memory space is shared, registers or l1")

    def print(self, printer: Printer) -> None:
        if self.space is not None:
            printer.print_string(f" in {self.space.data}")
        if self.offset is not None:
            printer.print_string(f" at {self.offset.text}")
        if self.slot is not None:
            printer.print_string(f" slot {self.slot.text}")
        printer.print_string(f" : {buffer_type(self.result).data}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {}
        if parser.parse_optional_keyword("in"):
            properties["space"] = Word(parser.parse_identifier())
        if parser.parse_optional_keyword("at"):
            properties["offset"] = Dim(syntax.parse_index(parser))
        if parser.parse_optional_keyword("slot"):
            properties["slot"] = Int(parser.parse_integer())
        return cls.create(properties=properties, result_types=[_parse_buffer_type(parser)])


@irdl_op_definition
class ConstantOp(BlobOp):
    name = "loop.constant"
    result = result_def(BufferType)

    @classmethod
    def of(cls, blob: Blob) -> Self:
        buffer = BufferType.of(blob.dtype, blob.shape)
        return cls.create(properties={"value": BlobAttr(blob)}, result_types=[buffer])

    def verify_(self) -> None:
        held, stated = self.value.data, buffer_type(self.result)
        if (held.dtype, held.shape) != (stated.dtype, stated.shape):
            raise VerifyException(f"the value is not of the type {stated.data}")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        print_blob(printer, self.value.data)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.of(parse_blob(parser))


class AliasOp(DialectOp, ABC):
    """The result is the memory of the source, from its start, under another shape."""

    source = operand_def(BufferType)
    result = result_def(BufferType)

    @classmethod
    def of(cls, source: SSAValue, buffer: BufferType) -> Self:
        return cls.create(operands=[source], result_types=[buffer])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.source)
        printer.print_string(f" : {buffer_type(self.result).data}")
        syntax.print_location(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.of(syntax.parse_value(parser), _parse_buffer_type(parser))


@irdl_op_definition
class ViewOp(AliasOp):
    """An alias with the same number of elements."""

    name = "loop.view"

    def verify_(self) -> None:
        source, result = buffer_type(self.source), buffer_type(self.result)
        gap = index.bounds(source.size - result.size)
        if source.dtype != result.dtype or not gap.low <= 0 <= gap.high:
            raise VerifyException(f"{source.data} cannot be seen as {result.data}")


@irdl_op_definition
class ResizeOp(AliasOp):
    """An alias with any number of elements, of an allocation that so has a capacity of its own.

    If that is too small, the memory grows geometrically and keeps its contents. Should it move,
    all its aliases move with it.
    """

    name = "loop.resize"

    def verify_(self) -> None:
        if buffer_type(self.source).dtype != buffer_type(self.result).dtype:
            raise VerifyException("a buffer keeps its element type when it is resized")
        if not isinstance(self.allocation, AllocOp) or self.allocation.offset is not None:
            raise VerifyException("only an allocation on the heap can be resized")

    @property
    def allocation(self) -> Operation | Block:
        return underlying(self.source).owner


def underlying(buffer: SSAValue) -> SSAValue:
    """The argument, constant or allocation behind any aliases."""
    while isinstance(buffer.owner, AliasOp):
        buffer = buffer.owner.source
    return buffer


@irdl_op_definition
class RequireOp(IndexedOp):
    """`loop.require [@a - @b] == 0, "message"` stops the program with that error otherwise."""

    name = "loop.require"
    zero = prop_def(Dim)
    message = prop_def(StringAttr)

    @classmethod
    def of(cls, zero: Index, message: str) -> Self:
        return cls.create(properties={"zero": Dim(zero), "message": StringAttr(message)})

    def print(self, printer: Printer) -> None:
        printer.print_string(f" [{self.zero.text}] == 0, ")
        printer.print_string_literal(self.message.data)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with parser.in_square_brackets():
            zero = syntax.parse_index(parser)
        for text in "==0,":
            parser.parse_characters(text)
        return cls.of(zero, parser.parse_str_literal())


@irdl_op_definition
class CallOp(DialectOp):
    """Run a kernel. Equal layers share one, so `for [...]` says here what this call stands for."""

    name = "loop.call"
    callee = prop_def(StringAttr)
    ops = prop_def(RecordAttr)
    args = var_operand_def(BufferType)

    @classmethod
    def of(cls, callee: str, args: Sequence[SSAValue], ops: Sequence[dict[str, Any]]) -> Self:
        properties = {"callee": StringAttr(callee), "ops": RecordAttr.of(ops)}
        return cls.create(operands=args, properties=properties)

    def verify_(self) -> None:
        kernel = SymbolTable.lookup_symbol(self, self.callee)
        if not isinstance(kernel, KernelOp):
            raise VerifyException(f"there is no kernel called @{self.callee.data}")
        if self.operand_types != kernel.body.block.arg_types:
            raise VerifyException(f"the buffers do not match the arguments of @{self.callee.data}")
        ops = self.ops.value
        if not _is_list_of(ops, dict) or not all(_is_list_of(op.get("sources"), str) for op in ops):
            raise VerifyException("a call stands for a list of records, each with its sources")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.callee)
        printer.print_operands(self.args)
        if ops := self.ops.value:
            with printer.indented(2):
                printer.print_string("\nfor ")
                print_record(printer, ops)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        callee = parser.parse_symbol_name().data
        args = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: syntax.parse_value(parser)
        )
        return cls.of(
            callee, args, parse_record(parser) if parser.parse_optional_keyword("for") else []
        )


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
