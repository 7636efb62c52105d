"""The steps of a program other than calls: copies, control flow, and sizes read from data."""

from __future__ import annotations

from abc import ABC
from collections.abc import Mapping
from typing import Self

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    prop_def,
    region_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import index, syntax
from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.index import Index
from nnopt.dialects.loop.attributes import BufferType, buffer_type
from nnopt.dialects.operation import DialectOp
from nnopt.dialects.parameters import Dim, Dims

BAND_SYMBOLS = ("#band0", "#band1")
"""The compiler's own loops over bands of a batch and of an image bind their counters to these."""

_FLAG, _COUNTER = BufferType.of(BOOL, ()), BufferType.of(I64, ())


class StepOp(DialectOp, ABC):
    """Written `loop.name %a, %b { ... }`."""

    traits = traits_def(NoTerminator())

    @classmethod
    def on(cls, *operands: SSAValue, blocks: tuple[Block, ...] = ()) -> Self:
        return cls.create(operands=operands, regions=[Region(block) for block in blocks])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_ssa_value)
        self.print_details(printer)
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region, print_empty_block=False)

    def print_details(self, printer: Printer) -> None:
        """Prints the text between the operands and the regions."""

    def parse_details(self, parser: Parser) -> None:
        """The counterpart of `print_details`."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = cls.on(*syntax.parse_values(parser))
        op.parse_details(parser)
        for _ in cls.get_irdl_definition().regions:
            region = parser.parse_region()
            op.add_region(region if region.blocks else Region(Block()))  # `{}` has no block.
        return op


@irdl_op_definition
class CopyOp(StepOp):
    """Copy a buffer into another or, given the counter of a `loop.repeat`, into that row of it."""

    name = "loop.copy"
    source = operand_def(BufferType)
    destination = operand_def(BufferType)
    row = opt_operand_def(_COUNTER)

    def verify_(self) -> None:
        source, destination = buffer_type(self.source), buffer_type(self.destination)
        place = destination.shape[0 if self.row is None else 1 :]
        if (source.dtype, source.shape) != (destination.dtype, place):
            raise VerifyException(f"{source.data} does not fit in {destination.data}")


@irdl_op_definition
class PublishOp(StepOp):
    """Make a buffer stand for an output whose size the caller could not know beforehand."""

    name = "loop.publish"
    source = operand_def(BufferType)
    output = operand_def(BufferType)

    def verify_(self) -> None:
        if self.source.type != self.output.type or not isinstance(self.output.owner, Block):
            raise VerifyException("a buffer is published as an output of its own type")


@irdl_op_definition
class IfOp(StepOp):
    name = "loop.if"
    condition = operand_def(_FLAG)
    if_true = region_def("single_block")
    if_false = region_def("single_block")


@irdl_op_definition
class WhileOp(StepOp):
    """The condition is read before each iteration."""

    name = "loop.while"
    condition = operand_def(_FLAG)
    body = region_def("single_block")


@irdl_op_definition
class RepeatOp(StepOp):
    """`loop.repeat %counter < 10 { ... }` writes each iteration's number into the counter."""

    name = "loop.repeat"
    counter = operand_def(_COUNTER)
    count = prop_def(Dim)
    body = region_def("single_block")

    @classmethod
    def of(cls, counter: SSAValue, count: Index, body: Block) -> Self:
        op = cls.on(counter, blocks=(body,))
        op.count = Dim(count)
        return op

    def print_details(self, printer: Printer) -> None:
        printer.print_string(f" < {self.count.text}")

    def parse_details(self, parser: Parser) -> None:
        parser.parse_punctuation("<")
        self.count = Dim(syntax.parse_index(parser))


@irdl_op_definition
class BindOp(StepOp):
    """`loop.bind %count as @n, "message"`; the message is for a value that cannot be a size."""

    name = "loop.bind"
    value = operand_def(_COUNTER)
    sym = prop_def(StringAttr)
    message = prop_def(StringAttr)

    @classmethod
    def of(cls, value: SSAValue, symbol: str, message: str) -> Self:
        op = cls.on(value)
        op.sym, op.message = StringAttr(symbol), StringAttr(message)
        return op

    def print_details(self, printer: Printer) -> None:
        printer.print_string(" as ")
        printer.print_symbol_name(self.sym)
        printer.print_string(", ")
        printer.print_string_literal(self.message.data)

    def parse_details(self, parser: Parser) -> None:
        parser.parse_keyword("as")
        self.sym = parser.parse_symbol_name()
        parser.parse_punctuation(",")
        self.message = StringAttr(parser.parse_str_literal())


@irdl_op_definition
class AssignOp(StepOp):
    """`loop.assign [@n = @n + 1, @m = @n]` gives symbols new values, all at once."""

    name = "loop.assign"
    symbols = prop_def(Dims)
    values = prop_def(Dims)

    @classmethod
    def of(cls, sizes: Mapping[str, Index]) -> Self:
        op = cls.on()
        op.symbols, op.values = Dims(tuple(map(index.symbol, sizes))), Dims(tuple(sizes.values()))
        return op

    @property
    def sizes(self) -> dict[str, Index]:
        names = (min(index.symbols(symbol), default="") for symbol in self.symbols.data)
        return dict(zip(names, self.values.data, strict=False))

    def verify_(self) -> None:
        is_plain = self.symbols.data == tuple(map(index.symbol, self.sizes))
        if not is_plain or index.variables(*self.values.data):
            raise VerifyException("each symbol is assigned one size")

    def print(self, printer: Printer) -> None:
        entries = (f"{index.symbol(name)} = {size}" for name, size in self.sizes.items())
        printer.print_string(f" {syntax.listed(entries)}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def entry() -> tuple[str, Index]:
            name = parser.parse_symbol_name().data
            parser.parse_punctuation("=")
            return name, syntax.parse_index(parser)

        return cls.of(dict(syntax.parse_list(parser, entry)))


def is_band_number(op: Operation | None) -> bool:
    """Tells whether an op binds the number of a band, on which no buffer's size depends."""
    return isinstance(op, BindOp) and op.sym.data in BAND_SYMBOLS
