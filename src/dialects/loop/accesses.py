"""The ops inside a kernel that touch memory."""

from __future__ import annotations

from abc import ABC
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Self

from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import index, syntax
from nnopt.dialects.dtypes import I64, Number
from nnopt.dialects.index import Index
from nnopt.dialects.loop.attributes import (
    SCALAR_TYPES,
    BufferType,
    Position,
    PositionsAttr,
    buffer_type,
    dtype_of,
    parse_position,
)
from nnopt.dialects.loop.body import CheckOp, IndexedOp
from nnopt.dialects.parameters import Dim, Real

_offset = lru_cache(maxsize=1024)(index.linearize)


class AccessOp(IndexedOp, ABC):
    """A load or a store: `%buffer[i + 1, %checked, 0]`."""

    at = prop_def(PositionsAttr)

    if TYPE_CHECKING:  # The subclasses define these, each in its own order of operands.
        buffer = operand_def(BufferType)
        lookups = var_operand_def(SCALAR_TYPES[I64])

    @property
    def offset(self) -> Index:
        """The row-major offset, leaving out the axes that operands index."""
        known = tuple([p.index or 0 for p in self.at.data])
        return _offset(known, buffer_type(self.buffer).shape)

    @property
    def places(self) -> list[Position | SSAValue]:
        """Gives each axis its position, or the operand that indexes it."""
        lookups = iter(self.lookups)
        return [next(lookups) if p.index is None else p for p in self.at.data]

    @property
    def is_padded(self) -> bool:
        return any(position.padded for position in self.at.data)

    def verify_access(self, element: SSAValue) -> None:
        buffer = buffer_type(self.buffer)
        if len(self.at.data) != len(buffer.shape):
            raise VerifyException(f"{buffer.data} needs {len(buffer.shape)} indices")
        if dtype_of(element) != buffer.dtype:
            raise VerifyException(f"the elements of {buffer.data} are not {element.type}")
        verify_lookups(self.buffer, self.at.data, self.lookups)

    def print_access(self, printer: Printer) -> None:
        print_place(printer, self.buffer, self.at.data, self.lookups)

    @staticmethod
    def parse_access(parser: Parser) -> tuple[SSAValue, Sequence[Position | SSAValue]]:
        buffer = syntax.parse_value(parser)
        if not isinstance(buffer.type, BufferType):
            parser.raise_error("expected a buffer")
        at = syntax.parse_list(
            parser, lambda: syntax.parse_optional_value(parser) or parse_position(parser)
        )
        return buffer, at


def verify_lookups(buffer: SSAValue, at: Sequence[Position], lookups: Sequence[SSAValue]) -> None:
    shape = buffer_type(buffer).shape
    data_axes = [n for p, n in zip(at, shape, strict=True) if p.index is None]
    checked = [x.owner.extent.data for x in lookups if isinstance(x.owner, CheckOp)]
    if checked != data_axes or len(checked) != len(lookups):
        raise VerifyException("an index that is data must pass a loop.check against its axis")


def print_place(
    printer: Printer, buffer: SSAValue, at: Sequence[Position], lookups: Sequence[SSAValue]
) -> None:
    remaining = iter(lookups)

    def print_position(position: Position) -> None:
        if position.index is None:
            printer.print_ssa_value(next(remaining))
        else:
            printer.print_string(str(position))

    printer.print_ssa_value(buffer)
    with printer.in_square_brackets():
        printer.print_list(at, print_position)


def split_lookups(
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
        positions, lookups = split_lookups(at)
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
        positions, lookups = split_lookups(at)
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
