"""Control flow, run-time checks, and sizes that come from data.

Regions use the values around them directly. Loops carry tensors of fixed types, and the branches
of an `nn.if` yield equal types.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import index, syntax
from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.base import TensorType, type_of
from nnopt.dialects.nn.fused import YieldOp
from nnopt.dialects.parameters import Dim

FLAG, COUNTER = TensorType.of(BOOL, ()), TensorType.of(I64, ())


def yielded(block: Block) -> Sequence[SSAValue]:
    if not isinstance(block.last_op, YieldOp):
        raise VerifyException("a region ends with nn.yield")
    return block.last_op.values


def _yielded_types(block: Block) -> list[TensorType]:
    return [type_of(value) for value in yielded(block)]


class ControlOp(IRDLOperation, ABC):
    """Written `nn.name [count] %a, %b { ... } { ... }`. The regions give the results' types."""

    outputs = var_result_def(TensorType)
    traits = traits_def(RecursiveMemoryEffect())

    @classmethod
    def of(cls, operands: Sequence[SSAValue], *blocks: Block, count: Index | None = None) -> Self:
        properties: dict[str, Attribute] = {} if count is None else {"count": Dim(count)}
        return cls.create(
            operands=operands,
            result_types=cls.infer(operands, blocks[0], count),
            properties=properties,
            regions=[Region(block) for block in blocks],
        )

    @classmethod
    def infer(
        cls, operands: Sequence[SSAValue], block: Block, count: Index | None
    ) -> list[TensorType]:
        return _yielded_types(block)

    def require_types(
        self, what: str, found: Sequence[Attribute], wanted: Sequence[Attribute]
    ) -> None:
        if list(found) != list(wanted):
            raise VerifyException(
                f"{what} must be {syntax.listed(wanted)}, not {syntax.listed(found)}"
            )

    def print(self, printer: Printer) -> None:
        if isinstance(count := self.properties.get("count"), Dim):
            printer.print_string(f" [{count.text}]")
        printer.print_string(" ")
        printer.print_operands(self.operands)
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region)
        syntax.print_location(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        count = None
        if parser.parse_optional_punctuation("["):
            count = syntax.parse_index(parser)
            parser.parse_punctuation("]")
        operands = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: syntax.parse_value(parser)
        )
        regions = [parser.parse_region() for _ in cls.get_irdl_definition().regions]
        if any(len(region.blocks) != 1 for region in regions):
            parser.raise_error("a region has one block")
        return cls.of(operands, *(region.detach_block(0) for region in regions), count=count)


@irdl_op_definition
class IfOp(ControlOp):
    name = "nn.if"
    condition = operand_def(FLAG)
    if_true = region_def("single_block")
    if_false = region_def("single_block")

    def verify_(self) -> None:
        for region in self.regions:
            self.require_types("a branch's arguments", region.block.arg_types, [])
            self.require_types(
                "a branch's results", _yielded_types(region.block), self.result_types
            )


@irdl_op_definition
class ForOp(ControlOp):
    """The body takes the iteration's number and the carried values, and yields their next ones.

    Whatever else it yields is stacked along a new first axis.
    """

    name = "nn.for"
    count = prop_def(Dim)
    initial = var_operand_def(TensorType)
    body = region_def("single_block")

    @classmethod
    def infer(
        cls, operands: Sequence[SSAValue], block: Block, count: Index | None
    ) -> list[TensorType]:
        types = _yielded_types(block)
        stacks = [row.of(row.dtype, (count or 0, *row.shape)) for row in types[len(operands) :]]
        return types[: len(operands)] + stacks

    def verify_(self) -> None:
        block, carried = self.body.block, self.operand_types
        if index.variables(self.count.data) or not index.at_most(0, self.count.data):
            raise VerifyException("the count must be a size that cannot be negative")
        self.require_types("the arguments", block.arg_types, [COUNTER, *carried])
        self.require_types("the carried values", self.result_types[: len(carried)], carried)
        self.require_types(
            "the results", self.result_types, self.infer(self.initial, block, self.count.data)
        )


@irdl_op_definition
class WhileOp(ControlOp):
    """The body runs for as long as the first carried value is true."""

    name = "nn.while"
    initial = var_operand_def(TensorType)
    body = region_def("single_block")

    def verify_(self) -> None:
        carried = self.operand_types
        self.require_types("the first carried value", carried[:1], [FLAG])
        self.require_types("the arguments", self.body.block.arg_types, carried)
        self.require_types("the yielded values", _yielded_types(self.body.block), carried)
        self.require_types("the results", self.result_types, carried)


@irdl_op_definition
class BindOp(IRDLOperation):
    """`nn.bind @n = %count` gives a symbol its value, for the ops after it in the same region."""

    name = "nn.bind"
    sym = prop_def(StringAttr)
    value = operand_def(COUNTER)

    @classmethod
    def of(cls, symbol: str, value: SSAValue) -> Self:
        return cls.create(operands=[value], properties={"sym": StringAttr(symbol)})

    @property
    def symbol(self) -> str:
        return self.sym.data

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {index.symbol(self.symbol)} = ")
        printer.print_ssa_value(self.value)
        syntax.print_location(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol = parser.parse_symbol_name().data
        parser.parse_punctuation("=")
        return cls.of(symbol, syntax.parse_value(parser))


@irdl_op_definition
class AssertOp(IRDLOperation):
    """`nn.assert %holds, "message"` stops the run with that error if the condition is false."""

    name = "nn.assert"
    condition = operand_def(FLAG)
    message = prop_def(StringAttr)

    @classmethod
    def of(cls, condition: SSAValue, message: str) -> Self:
        return cls.create(operands=[condition], properties={"message": StringAttr(message)})

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.condition)
        _print_message(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.of(syntax.parse_value(parser), _parse_message(parser))


@irdl_op_definition
class RequireOp(IRDLOperation):
    """`nn.require [@a - @b] == 0, "message"` is an assertion on sizes, which needs no kernel."""

    name = "nn.require"
    zero = prop_def(Dim)
    message = prop_def(StringAttr)

    @classmethod
    def of(cls, zero: Index, message: str) -> Self:
        return cls.create(properties={"zero": Dim(zero), "message": StringAttr(message)})

    def verify_(self) -> None:
        if index.variables(self.zero.data):
            raise VerifyException("a size cannot hold a loop variable")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" [{self.zero.text}] == 0")
        _print_message(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with parser.in_square_brackets():
            zero = syntax.parse_index(parser)
        for text in "==0":
            parser.parse_characters(text)
        return cls.of(zero, _parse_message(parser))


Check = AssertOp | RequireOp


def _print_message(printer: Printer, op: Check) -> None:
    printer.print_string(", ")
    printer.print_string_literal(op.message.data)
    syntax.print_location(printer, op)


def _parse_message(parser: Parser) -> str:
    parser.parse_punctuation(",")
    return parser.parse_str_literal()


def has_checks(within: Block | Operation) -> bool:
    return any(isinstance(op, Check) for op in within.walk())
