"""The ops inside a kernel: loops and scalar arithmetic.

Indices are expressions in attributes, over the variables of the loops around them. Every value
is a scalar; unrolled and vector axes multiply the ops only in the conversion to LLVM.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator, NoTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import index, syntax
from nnopt.dialects.dtypes import I64, NAMES, WIDER, DType, Number
from nnopt.dialects.index import Index
from nnopt.dialects.loop.attributes import (
    SCALAR_TYPES,
    AxesAttr,
    Axis,
    AxisKind,
    Position,
    PositionsAttr,
    dtype_of,
)
from nnopt.dialects.operation import DialectOp
from nnopt.dialects.parameters import Dim, Dims, Real, Word
from nnopt.dialects.primitives import PRIMITIVES, REDUCTIONS
from nnopt.errors import ModelError


class IndexedOp(DialectOp, ABC):
    """An op whose attributes hold index expressions."""

    @property
    def indices(self) -> list[Index]:
        found: list[Index] = []
        for attribute in self.properties.values():
            match attribute:
                case Dim():
                    found.append(attribute.data)
                case Dims():
                    found += attribute.data
                case AxesAttr():
                    found += [axis.extent for axis in attribute.data]
                case PositionsAttr():
                    found += [p.index for p in attribute.data if p.index is not None]
        return found

    def map_indices(self, change: Callable[[Index], Index]) -> None:
        """`change` sees every index. An attribute that it leaves alone is not made again."""
        old: Any
        new: Any
        for name, attribute in self.properties.items():
            match attribute:
                case PositionsAttr(data=old):
                    new = tuple([_moved(position, change) for position in old])
                case AxesAttr(data=old):
                    new = tuple([_resized(axis, change) for axis in old])
                case Dim(data=old):
                    new = change(old)
                case Dims(data=old):
                    new = tuple(map(change, old))
                case _:
                    continue
            if new != old:
                self.properties[name] = attribute.new(new)


def _moved(position: Position, change: Callable[[Index], Index]) -> Position:
    if position.index is None or (moved := change(position.index)) == position.index:
        return position
    return Position(moved, position.padded)


def _resized(axis: Axis, change: Callable[[Index], Index]) -> Axis:
    extent = change(axis.extent)
    return axis if extent == axis.extent else Axis(axis.name, extent, axis.kind, axis.lanes)


def _print_dtype(printer: Printer, value: SSAValue) -> None:
    printer.print_string(f" : {NAMES[dtype_of(value)]}")


def _parse_dtype(parser: Parser) -> DType:
    parser.parse_punctuation(":")
    return syntax.parse_dtype(parser)


class LoopOp(IndexedOp, ABC):
    """A perfect nest of loops, outermost axis first."""

    axes = prop_def(AxesAttr)
    body = region_def("single_block")

    @property
    def names(self) -> list[str]:
        return [axis.name for axis in self.axes.data]

    @property
    def trips(self) -> Index:
        """How often the body runs."""
        return index.product(axis.extent for axis in self.axes.data)

    def set_axes(self, axes: Sequence[Axis]) -> None:
        self.axes = AxesAttr(tuple(axes))


@irdl_op_definition
class ForOp(LoopOp):
    """`loop.for [h < 56 parallel, c < 64 vector 16] { ... }`"""

    name = "loop.for"
    traits = traits_def(NoTerminator())

    @classmethod
    def of(cls, axes: Sequence[Axis], body: Block) -> Self:
        return cls.create(properties={"axes": AxesAttr(tuple(axes))}, regions=[Region(body)])

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.axes.text} ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes = AxesAttr(AxesAttr.parse_value(parser))
        return cls.create(properties={"axes": axes}, regions=[parser.parse_region()])


@irdl_op_definition
class LetOp(LoopOp):
    """`loop.let [skipped < 9] = %count { ... }` runs its body once, with data as an index.

    The value is clamped to the axis, whose extent is at least 1.
    """

    name = "loop.let"
    value = operand_def(SCALAR_TYPES[I64])
    traits = traits_def(NoTerminator())

    @classmethod
    def of(cls, axis: Axis, value: SSAValue, body: Block) -> Self:
        properties = {"axes": AxesAttr((axis,))}
        return cls.create(operands=[value], properties=properties, regions=[Region(body)])

    @property
    def trips(self) -> Index:
        return 1

    def verify_(self) -> None:
        if [axis.kind for axis in self.axes.data] != [AxisKind.PLAIN]:
            raise VerifyException("it binds one plain axis")
        if not index.at_most(1, self.axes.data[0].extent):
            raise VerifyException("the extent of its axis must be at least 1")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.axes.text} = ")
        printer.print_ssa_value(self.value)
        printer.print_string(" ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties = {"axes": AxesAttr(AxesAttr.parse_value(parser))}
        parser.parse_punctuation("=")
        operands = [syntax.parse_value(parser)]
        return cls.create(operands=operands, properties=properties, regions=[parser.parse_region()])


@irdl_op_definition
class YieldOp(DialectOp):
    name = "loop.yield"
    value = operand_def()
    traits = traits_def(IsTerminator())

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.create(operands=[syntax.parse_value(parser)])


@irdl_op_definition
class ReduceOp(LoopOp):
    """`loop.reduce add [k < 64] : f32 { ... }` combines what the body yields, in any order."""

    name = "loop.reduce"
    function = prop_def(Word)
    result = result_def()

    @classmethod
    def of(cls, function: str, axes: Sequence[Axis], body: Block, term: SSAValue) -> Self:
        """Finish `body`, which computes `term`."""
        body.add_op(YieldOp.create(operands=[term]))
        properties: dict[str, Attribute] = {
            "function": Word(function),
            "axes": AxesAttr(tuple(axes)),
        }
        return cls.create(properties=properties, result_types=[term.type], regions=[Region(body)])

    @property
    def term(self) -> SSAValue:
        last = self.body.block.last_op
        if not isinstance(last, YieldOp):
            raise VerifyException("a reduction ends with loop.yield")
        return last.value

    def verify_(self) -> None:
        if self.function.data not in REDUCTIONS:
            raise VerifyException(f"a reduction combines with one of {', '.join(REDUCTIONS)}")
        if dtype_of(self.term) != dtype_of(self.result):
            raise VerifyException("a reduction yields the type of its result")
        if any(op.name == "loop.store" for op in self.walk()):
            raise VerifyException("a reduction does not store")
        allowed = (AxisKind.PLAIN, AxisKind.THREAD, AxisKind.INLINE, AxisKind.MMA)
        if any(axis.kind not in allowed and not axis.in_registers for axis in self.axes.data):
            raise VerifyException(
                "the axes of a reduction are plain, unroll or vector, or thread, inline or mma"
            )

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.function.data} {self.axes.text}")
        _print_dtype(printer, self.result)
        printer.print_string(" ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        function, axes = Word(parser.parse_identifier()), AxesAttr(AxesAttr.parse_value(parser))
        return cls.create(
            properties={"function": function, "axes": axes},
            result_types=[SCALAR_TYPES[_parse_dtype(parser)]],
            regions=[parser.parse_region()],
        )


@irdl_op_definition
class LiteralOp(DialectOp):
    name = "loop.literal"
    value = prop_def(Real)
    result = result_def()
    traits = traits_def(Pure())

    @classmethod
    def of(cls, value: Number, dtype: DType) -> Self:
        exact = Real(syntax.rounded(value, dtype))
        return cls.create(properties={"value": exact}, result_types=[SCALAR_TYPES[dtype]])

    def verify_(self) -> None:
        if dtype_of(self.result) in WIDER:
            raise VerifyException("a narrow type has no literals; cast a wider one")
        if not syntax.is_value_of(self.value.data, dtype := dtype_of(self.result)):
            raise VerifyException(f"{self.value.data} is not a value of {NAMES[dtype]}")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {syntax.format_number(self.value.data, dtype_of(self.result))}")
        _print_dtype(printer, self.result)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value, dtype = syntax.parse_number(parser), _parse_dtype(parser)
        syntax.check_number(parser, value, dtype)
        return cls.of(value, dtype)


@irdl_op_definition
class IndexOp(IndexedOp):
    """The value of an index expression, as an i64."""

    name = "loop.index"
    value = prop_def(Dim)
    result = result_def(SCALAR_TYPES[I64])
    traits = traits_def(Pure())

    @classmethod
    def of(cls, value: Index) -> Self:
        return cls.create(properties={"value": Dim(value)}, result_types=[SCALAR_TYPES[I64]])

    def print(self, printer: Printer) -> None:
        printer.print_string(f" [{self.value.text}]")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with parser.in_square_brackets():
            return cls.of(syntax.parse_index(parser))


@irdl_op_definition
class ComputeOp(DialectOp):
    """`loop.compute max %a, %b : f32` applies one of the primitives."""

    name = "loop.compute"
    function = prop_def(Word)
    args = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    @classmethod
    def of(cls, function: str, args: Sequence[SSAValue], dtype: DType) -> Self:
        properties = {"function": Word(function)}
        return cls.create(operands=args, properties=properties, result_types=[SCALAR_TYPES[dtype]])

    def verify_(self) -> None:
        if self.function.data not in PRIMITIVES:
            raise VerifyException(f"there is no primitive called {self.function.data}")
        stated = dtype_of(self.result)
        try:
            dtype = PRIMITIVES[self.function.data].result_dtype([*map(dtype_of, self.args)], stated)
        except ModelError as error:
            raise VerifyException(str(error)) from error
        if dtype != stated:
            raise VerifyException(f"the result is {NAMES[dtype]}, not {NAMES[stated]}")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.function.data} ")
        printer.print_list(self.args, printer.print_ssa_value)
        _print_dtype(printer, self.result)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        function = parser.parse_identifier()
        args = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, lambda: syntax.parse_value(parser)
        )
        return cls.of(function, args, _parse_dtype(parser))


@irdl_op_definition
class ChooseOp(IndexedOp):
    """`loop.choose [h mod 2] %a, %b` gives the option of that number, or else the last one."""

    name = "loop.choose"
    position = prop_def(Dim)
    options = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    @classmethod
    def of(cls, position: Index, options: Sequence[SSAValue]) -> Self:
        properties = {"position": Dim(position)}
        return cls.create(operands=options, properties=properties, result_types=[options[0].type])

    def verify_(self) -> None:
        if {*map(dtype_of, self.options)} != {dtype_of(self.result)}:
            raise VerifyException("the options must all have the type of the result")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" [{self.position.text}] ")
        printer.print_list(self.options, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with parser.in_square_brackets():
            position = syntax.parse_index(parser)
        options = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, lambda: syntax.parse_value(parser)
        )
        return cls.of(position, options)


@irdl_op_definition
class CheckOp(IndexedOp):
    """`loop.check %i < 512` makes data safe to index with.

    A negative value counts from the end. One that is out of range records a fault, which stops
    the program after this kernel, and gives 0.
    """

    name = "loop.check"
    position = operand_def(SCALAR_TYPES[I64])
    extent = prop_def(Dim)
    result = result_def(SCALAR_TYPES[I64])

    @classmethod
    def of(cls, position: SSAValue, extent: Index) -> Self:
        properties = {"extent": Dim(extent)}
        return cls.create(
            operands=[position], properties=properties, result_types=[SCALAR_TYPES[I64]]
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.position)
        printer.print_string(f" < {self.extent.text}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        position = syntax.parse_value(parser)
        parser.parse_punctuation("<")
        return cls.of(position, syntax.parse_index(parser))


def has_let(op: Operation) -> bool:
    """Tells whether data decides an index anywhere within an op."""
    return any(isinstance(inner, LetOp) for inner in op.walk())


def axes_around(op: Operation) -> list[Axis]:
    """Lists the axes of the loops around an op, outermost first."""
    parent = op.parent_op()
    return [*axes_around(parent), *parent.axes.data] if isinstance(parent, LoopOp) else []


def ancestors(op: Operation) -> Iterator[Operation]:
    """Yields the ops around an op, innermost first, up to its kernel or its program."""
    while not op.has_trait(IsolatedFromAbove) and (parent := op.parent_op()) is not None:
        yield (op := parent)
