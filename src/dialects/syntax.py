"""The pieces of text syntax that `nn` and `loop` share: indices, numbers and shaped types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn, Self, TypeVar

import numpy as np
from xdsl.dialects.builtin import UnknownLoc
from xdsl.ir import Data, Operation, SSAValue, TypeAttribute
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from nnopt.dialects import dtypes, index
from nnopt.dialects.dtypes import DType, Number
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.index.parser import IndexParser
from nnopt.dialects.operation import Nominal

T = TypeVar("T")


@dataclass(frozen=True)
class Shaped:
    """An element type and a shape, written `f32[@batch, 3]`."""

    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return dtypes.NAMES[self.dtype] + listed(self.shape)


class ShapedType(Data[Shaped], TypeAttribute, metaclass=Nominal):
    """The common ground of tensors and buffers."""

    @classmethod
    def of(cls, dtype: DType, shape: Iterable[Index]) -> Self:
        return cls(Shaped(dtype, tuple(shape)))

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def size(self) -> Index:
        return index.product(self.shape)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Shaped:
        with parser.in_angle_brackets():
            return parse_shaped(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


def listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def parse_list(parser: AttrParser, parse_item: Callable[[], T]) -> tuple[T, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parse_item))


def parse_optional_value(parser: Parser) -> SSAValue | None:
    """An operand written without its type, which must therefore be defined already."""
    name = parser.parse_optional_unresolved_operand()
    if name is None:
        return None
    defined = parser.ssa_values.get(name.operand_name, ())
    if name.index >= len(defined):
        parser.raise_error(f"%{name.operand_name} is not defined", name.span)
    return defined[name.index]


def parse_value(parser: Parser) -> SSAValue:
    return parser.expect(lambda: parse_optional_value(parser), "expected an operand")


def parse_values(parser: Parser) -> list[SSAValue]:
    """One or more operands, separated by commas."""
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, lambda: parse_value(parser))


def parse_dtype(parser: AttrParser) -> DType:
    name = parser.parse_optional_keyword_in(dtypes.BY_NAME)
    if name is None:
        parser.raise_error(f"expected an element type, one of {', '.join(dtypes.BY_NAME)}")
    return dtypes.BY_NAME[name]


def parse_shaped(parser: AttrParser) -> Shaped:
    dtype = parse_dtype(parser)
    shape = parse_list(parser, lambda: parse_index(parser))
    if index.variables(*shape) or any(isinstance(size, int) and size < 0 for size in shape):
        parser.raise_error("a shape holds only sizes of zero or more and @symbols")
    return Shaped(dtype, shape)


def parse_index(parser: AttrParser) -> Index:
    return _MlirIndexParser(parser).sum()


@dataclass
class _MlirIndexParser(IndexParser):
    parser: AttrParser

    def take(self, *spellings: str) -> str | None:
        return next(filter(self.parser.parse_optional_characters, spellings), None)

    def leaf(self) -> Index:
        if (number := self.parser.parse_optional_integer(allow_boolean=False)) is not None:
            return number
        if (symbol := self.parser.parse_optional_symbol_name()) is not None:
            return index.symbol(symbol.data)
        name = self.parser.parse_identifier(context_msg=" or a number in an index expression")
        return index.variable(name)

    def fail(self, message: str) -> NoReturn:
        self.parser.raise_error(message)


def rounded(value: Number, dtype: DType) -> Number:
    """The Python number that an element of the given type holds for `value`."""
    with np.errstate(over="ignore"):
        result: Number = dtype.type(value).item()
    return result


def format_number(value: Number, dtype: DType) -> str:
    """The shortest text that reads back as the same element."""
    dtype = dtypes.widened(dtype)
    if dtype.kind == "b":
        return "true" if value else "false"
    if dtype.kind != "f":
        return str(int(value))
    text = str(dtype.type(value))
    return text if "." in text else text.replace("e", ".0e")  # MLIR wants a point in a float.


def parse_number(parser: AttrParser) -> Number:
    if (flag := parser.parse_optional_boolean()) is not None:
        return flag
    sign = -1 if parser.parse_optional_punctuation("-") else 1
    if word := parser.parse_optional_keyword_in(("inf", "nan")):
        return sign * math.inf if word == "inf" else math.nan
    return sign * parser.parse_number()


def is_value_of(value: Number, dtype: DType) -> bool:
    if dtypes.widened(dtype).kind == "f":
        return True
    return isinstance(value, int) and dtypes.lowest(dtype) <= value <= dtypes.highest(dtype)


def check_number(parser: AttrParser, value: Number, dtype: DType) -> None:
    if not is_value_of(value, dtype):
        parser.raise_error(f"{value} is not a value of {dtypes.NAMES[dtype]}")


def print_location(printer: Printer, op: Operation) -> None:
    """Source nodes are part of the program, so they print whether or not debug info does."""
    if not printer.print_debuginfo and not isinstance(op.location, UnknownLoc):
        printer.print_string(" ")
        printer.print_attribute(op.location)
