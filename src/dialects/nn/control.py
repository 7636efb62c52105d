"""Control flow, run-time checks, and sizes that come from data.

Regions use the values around them directly, and the branches of an `nn.if` yield equal types. A
loop carries tensors of fixed types, but it may carry symbols too, and so a tensor can grow.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Sequence
from typing import NamedTuple, Self

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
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
from nnopt.dialects.operation import DialectOp
from nnopt.dialects.parameters import Dim, Dims

FLAG, COUNTER = TensorType.of(BOOL, ()), TensorType.of(I64, ())


def yielded(block: Block) -> Sequence[SSAValue]:
    if not isinstance(block.last_op, YieldOp):
        raise VerifyException("a region ends with nn.yield")
    return block.last_op.values


def _yielded_types(block: Block) -> list[TensorType]:
    return [type_of(value) for value in yielded(block)]


class CarriedSize(NamedTuple):
    """A symbol that a loop binds anew for each iteration. It keeps its last value afterwards."""

    symbol: str
    initial: Index
    following: Index
    """Its next value, in terms of the sizes at the end of the body."""


class ControlOp(DialectOp, ABC):
    """Written `nn.name [count] (%a, %b) sizes [@n = 0 then @n + 1] { ... } { ... }`.

    The regions give the results' types.
    """

    outputs = var_result_def(TensorType)
    traits = traits_def(RecursiveMemoryEffect())

    @classmethod
    def of(
        cls,
        operands: Sequence[SSAValue],
        *blocks: Block,
        count: Index | None = None,
        sizes: Sequence[CarriedSize] = (),
    ) -> Self:
        properties: dict[str, Attribute] = {} if count is None else {"count": Dim(count)}
        if sizes:
            entries = (n for x in sizes for n in (index.symbol(x.symbol), x.initial, x.following))
            properties["sizes"] = Dims(tuple(entries))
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
        if isinstance(self, LoopOp) and (sizes := self.carried_sizes):
            entries = (f"{index.symbol(x.symbol)} = {x.initial} then {x.following}" for x in sizes)
            printer.print_string(f" sizes {syntax.listed(entries)}")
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
        sizes: Sequence[CarriedSize] = ()
        if issubclass(cls, LoopOp) and parser.parse_optional_keyword("sizes"):
            sizes = syntax.parse_list(parser, lambda: _parse_carried_size(parser))
        regions = [parser.parse_region() for _ in cls.get_irdl_definition().regions]
        if any(len(region.blocks) != 1 for region in regions):
            parser.raise_error("a region has one block")
        blocks = (region.detach_block(0) for region in regions)
        return cls.of(operands, *blocks, count=count, sizes=sizes)


def _parse_carried_size(parser: Parser) -> CarriedSize:
    symbol = parser.parse_symbol_name().data
    parser.parse_punctuation("=")
    initial = syntax.parse_index(parser)
    parser.parse_keyword("then")
    return CarriedSize(symbol, initial, syntax.parse_index(parser))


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


class LoopOp(ControlOp, ABC):
    """The body's last arguments are the carried values, and the first results their final ones."""

    initial = var_operand_def(TensorType)
    body = region_def("single_block")
    sizes = opt_prop_def(Dims)
    """The three fields of each `CarriedSize` in turn."""

    @property
    def carried(self) -> Sequence[SSAValue]:
        return _last_arguments(self.body.block, len(self.initial))

    @property
    def carried_sizes(self) -> list[CarriedSize]:
        entries = iter(() if self.sizes is None else self.sizes.data)
        return [
            CarriedSize(min(index.symbols(symbol), default=""), initial, following)
            for symbol, initial, following in zip(entries, entries, entries, strict=False)
        ]

    @classmethod
    def infer(
        cls, operands: Sequence[SSAValue], block: Block, count: Index | None
    ) -> list[TensorType]:
        rows = _yielded_types(block)[len(operands) :]
        stacks = [row.of(row.dtype, (count or 0, *row.shape)) for row in rows]
        return [*map(type_of, _last_arguments(block, len(operands))), *stacks]

    def verify_carried(self, leading: Sequence[TensorType], count: Index | None) -> None:
        block, sizes = self.body.block, self.carried_sizes
        names = {size.symbol for size in sizes}
        stated = () if self.sizes is None else self.sizes.data
        if len(names) != len(sizes) or stated[::3] != tuple(index.symbol(x.symbol) for x in sizes):
            raise VerifyException("each carried size needs a symbol of its own")
        if index.variables(*stated) or names & index.symbols(count or 0, *stated[1::3]):
            raise VerifyException("the count and the initial sizes must be known before the loop")

        def carried_types(values: dict[str, Index]) -> list[TensorType]:
            return [
                x.of(x.dtype, [index.bind_symbols(n, values) for n in x.shape])
                for x in map(type_of, self.carried)
            ]

        first = carried_types({size.symbol: size.initial for size in sizes})
        found = [*block.arg_types[: len(block.args) - len(first)], *first]
        self.require_types("the arguments", found, [*leading, *self.operand_types])
        following = carried_types({size.symbol: size.following for size in sizes})
        found = list(_yielded_types(block))
        if count is None:
            self.require_types("the yielded values", found, following)
        self.require_types("the carried values", found[: len(first)], following)
        rows = _yielded_types(block)[len(first) :]
        if names & index.symbols(*(n for row in rows for n in row.shape)):
            raise VerifyException("the rows that are stacked cannot change in size")
        self.require_types("the results", self.result_types, self.infer(self.initial, block, count))


def _last_arguments(block: Block, count: int) -> Sequence[SSAValue]:
    return block.args[max(len(block.args) - count, 0) :]


@irdl_op_definition
class ForOp(LoopOp):
    """The body takes the iteration's number and the carried values, and yields their next ones.

    Whatever else it yields is stacked along a new first axis.
    """

    name = "nn.for"
    count = prop_def(Dim)

    def verify_(self) -> None:
        if index.variables(self.count.data) or not index.at_most(0, self.count.data):
            raise VerifyException("the count must be a size that cannot be negative")
        self.verify_carried([COUNTER], self.count.data)


@irdl_op_definition
class WhileOp(LoopOp):
    """The body runs for as long as the first carried value is true."""

    name = "nn.while"

    def verify_(self) -> None:
        self.require_types("the first carried value", self.operand_types[:1], [FLAG])
        self.verify_carried([], None)


@irdl_op_definition
class BindOp(DialectOp):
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
class AssertOp(DialectOp):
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
class RequireOp(DialectOp):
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


def symbols_bound(op: Operation) -> list[str]:
    """The symbols to which an op gives values, for the ops after it."""
    if isinstance(op, LoopOp):
        return [size.symbol for size in op.carried_sizes]
    return [op.symbol] if isinstance(op, BindOp) else []


def symbols_bound_in(within: Block | Operation) -> set[str]:
    return {symbol for op in within.walk() for symbol in symbols_bound(op)}


def has_checks(within: Block | Operation) -> bool:
    return any(isinstance(op, Check) for op in within.walk())
