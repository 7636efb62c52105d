"""The ops inside a kernel: loops, scalar arithmetic and memory accesses.

Indices are expressions in attributes, over the variables of the loops around them. Every value
is a scalar; unrolled and vector axes multiply the ops only in the conversion to LLVM.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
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
from xdsl.traits import IsTerminator, NoTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import index, syntax
from nnopt.dialects.dtypes import I64, NAMES, WIDER, DType, Number
from nnopt.dialects.index import Index
from nnopt.dialects.loop.attributes import (
    SCALAR_TYPES,
    AxesAttr,
    Axis,
    AxisKind,
    BufferType,
    Position,
    PositionsAttr,
    buffer_type,
    dtype_of,
    parse_position,
)
from nnopt.dialects.parameters import Dim, Real, Word
from nnopt.dialects.primitives import PRIMITIVES, REDUCTIONS
from nnopt.errors import ModelError


class IndexedOp(IRDLOperation, ABC):
    """An op whose attributes hold index expressions."""

    @property
    def indices(self) -> list[Index]:
        found: list[Index] = []
        for attribute in self.properties.values():
            match attribute:
                case Dim():
                    found.append(attribute.data)
                case AxesAttr():
                    found += [axis.extent for axis in attribute.data]
                case PositionsAttr():
                    found += [p.index for p in attribute.data if p.index is not None]
        return found

    def map_indices(self, change: Callable[[Index], Index]) -> None:
        def changed(attribute: Attribute) -> Attribute:
            match attribute:
                case Dim():
                    return Dim(change(attribute.data))
                case AxesAttr():
                    axes = (replace(axis, extent=change(axis.extent)) for axis in attribute.data)
                    return AxesAttr(tuple(axes))
                case PositionsAttr():
                    positions = (
                        p if p.index is None else Position(change(p.index), p.padded)
                        for p in attribute.data
                    )
                    return PositionsAttr(tuple(positions))
            return attribute

        self.properties = {name: changed(value) for name, value in self.properties.items()}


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
class YieldOp(IRDLOperation):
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
        if any(isinstance(op, StoreOp) for op in self.walk()):
            raise VerifyException("a reduction does not store")
        if any(axis.kind != AxisKind.PLAIN and not axis.in_registers for axis in self.axes.data):
            raise VerifyException("the axes of a reduction are plain, unroll or vector")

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
class LiteralOp(IRDLOperation):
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
class ComputeOp(IRDLOperation):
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


class AccessOp(IndexedOp, ABC):
    """A load or a store: `%buffer[i + 1, %checked, 0]`."""

    at = prop_def(PositionsAttr)

    if TYPE_CHECKING:  # The subclasses define these, each in its own order of operands.
        buffer = operand_def(BufferType)
        lookups = var_operand_def(SCALAR_TYPES[I64])

    @property
    def offset(self) -> Index:
        """The row-major offset, leaving out the axes that operands index."""
        known = (0 if p.index is None else p.index for p in self.at.data)
        return index.linearize(known, buffer_type(self.buffer).shape)

    @property
    def is_padded(self) -> bool:
        return any(position.padded for position in self.at.data)

    def verify_access(self, element: SSAValue) -> None:
        buffer = buffer_type(self.buffer)
        if len(self.at.data) != len(buffer.shape):
            raise VerifyException(f"{buffer.data} needs {len(buffer.shape)} indices")
        if dtype_of(element) != buffer.dtype:
            raise VerifyException(f"the elements of {buffer.data} are not {element.type}")
        open_axes = [n for p, n in zip(self.at.data, buffer.shape, strict=True) if p.index is None]
        checked = [x.owner.extent.data for x in self.lookups if isinstance(x.owner, CheckOp)]
        if checked != open_axes or len(checked) != len(self.lookups):
            raise VerifyException("an index that is data must pass a loop.check against its axis")

    def print_access(self, printer: Printer) -> None:
        lookups = iter(self.lookups)

        def print_position(position: Position) -> None:
            if position.index is None:
                printer.print_ssa_value(next(lookups))
            else:
                printer.print_string(str(position))

        printer.print_ssa_value(self.buffer)
        with printer.in_square_brackets():
            printer.print_list(self.at.data, print_position)

    @staticmethod
    def parse_access(parser: Parser) -> tuple[SSAValue, Sequence[Position | SSAValue]]:
        buffer = syntax.parse_value(parser)
        if not isinstance(buffer.type, BufferType):
            parser.raise_error("expected a buffer")
        at = syntax.parse_list(
            parser, lambda: syntax.parse_optional_value(parser) or parse_position(parser)
        )
        return buffer, at


def _split_lookups(
    at: Sequence[Position | SSAValue | Index],
) -> tuple[PositionsAttr, list[SSAValue]]:
    positions = (
        p if isinstance(p, Position) else Position(None if isinstance(p, SSAValue) else p)
        for p in at
    )
    return PositionsAttr(tuple(positions)), [p for p in at if isinstance(p, SSAValue)]


@irdl_op_definition
class LoadOp(AccessOp):
    """`loop.load %x[h + kh - 1 ?, c] else 0.0` gives the fill where a `?` index is outside."""

    name = "loop.load"
    buffer = operand_def(BufferType)
    lookups = var_operand_def(SCALAR_TYPES[I64])
    fill = opt_prop_def(Real)
    result = result_def()

    @classmethod
    def of(
        cls, buffer: SSAValue, at: Sequence[Position | SSAValue | Index], fill: Number | None = None
    ) -> Self:
        positions, lookups = _split_lookups(at)
        dtype = buffer_type(buffer).dtype
        properties: dict[str, Attribute] = {"at": positions}
        if fill is not None:
            properties["fill"] = Real(syntax.rounded(fill, dtype))
        return cls.create(
            operands=[buffer, *lookups], properties=properties, result_types=[SCALAR_TYPES[dtype]]
        )

    def verify_(self) -> None:
        self.verify_access(self.result)
        if self.is_padded != (self.fill is not None):
            raise VerifyException("a load has an else value exactly when an index is marked ?")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        self.print_access(printer)
        if self.fill is not None:
            fill = syntax.format_number(self.fill.data, dtype_of(self.result))
            printer.print_string(f" else {fill}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        buffer, at = cls.parse_access(parser)
        fill = syntax.parse_number(parser) if parser.parse_optional_keyword("else") else None
        if fill is not None:
            syntax.check_number(parser, fill, buffer_type(buffer).dtype)
        return cls.of(buffer, at, fill)


@irdl_op_definition
class StoreOp(AccessOp):
    name = "loop.store"
    value = operand_def()
    buffer = operand_def(BufferType)
    lookups = var_operand_def(SCALAR_TYPES[I64])

    @classmethod
    def of(
        cls, value: SSAValue, buffer: SSAValue, at: Sequence[Position | SSAValue | Index]
    ) -> Self:
        positions, lookups = _split_lookups(at)
        return cls.create(operands=[value, buffer, *lookups], properties={"at": positions})

    def verify_(self) -> None:
        self.verify_access(self.value)
        if self.is_padded:
            raise VerifyException("a store stays inside its buffer, so no index is marked ?")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.value)
        printer.print_string(", ")
        self.print_access(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value = syntax.parse_value(parser)
        parser.parse_punctuation(",")
        return cls.of(value, *cls.parse_access(parser))


@irdl_op_definition
class PrefetchOp(IndexedOp):
    """A hint to bring an element, given by its offset, into cache. Any offset is harmless."""

    name = "loop.prefetch"
    buffer = operand_def(BufferType)
    offset = prop_def(Dim)

    @classmethod
    def of(cls, buffer: SSAValue, offset: Index) -> Self:
        return cls.create(operands=[buffer], properties={"offset": Dim(offset)})

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.buffer)
        printer.print_string(f" at [{self.offset.text}]")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        buffer = syntax.parse_value(parser)
        parser.parse_keyword("at")
        with parser.in_square_brackets():
            return cls.of(buffer, syntax.parse_index(parser))
