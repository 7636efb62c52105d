"""Attributes that hold one plain Python value and print it bare, as in `strides = [2, 2]`."""

from __future__ import annotations

from abc import abstractmethod
from typing import Generic, TypeVar

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from nnopt.dialects import syntax
from nnopt.dialects.dtypes import F64, NAMES, DType, Number
from nnopt.dialects.index import Index, Shape

T = TypeVar("T")


class Parameter(Data[T], Generic[T]):
    @classmethod
    @abstractmethod
    def parse_value(cls, parser: AttrParser) -> T: ...

    @property
    def text(self) -> str:
        return str(self.data)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parser.in_angle_brackets():
            return cls.parse_value(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.text}>")


@irdl_attr_definition
class Int(Parameter[int]):
    name = "nn.int"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> int:
        return parser.parse_integer(allow_boolean=False)


@irdl_attr_definition
class Ints(Parameter[tuple[int, ...]]):
    name = "nn.ints"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> tuple[int, ...]:
        return syntax.parse_list(parser, lambda: Int.parse_value(parser))

    @property
    def text(self) -> str:
        return syntax.listed(self.data)


@irdl_attr_definition
class Dim(Parameter[Index]):
    name = "nn.dim"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> Index:
        return syntax.parse_index(parser)


@irdl_attr_definition
class Dims(Parameter[Shape]):
    name = "nn.dim_list"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> Shape:
        return syntax.parse_list(parser, lambda: syntax.parse_index(parser))

    @property
    def text(self) -> str:
        return syntax.listed(self.data)


@irdl_attr_definition
class Real(Parameter[Number]):
    """A number of any element type."""

    name = "nn.number"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> Number:
        return syntax.parse_number(parser)

    @property
    def text(self) -> str:
        if isinstance(self.data, float):
            return syntax.format_number(self.data, F64)
        return str(self.data).lower()


@irdl_attr_definition
class Flag(Parameter[bool]):
    name = "nn.flag"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> bool:
        return parser.parse_boolean()

    @property
    def text(self) -> str:
        return str(self.data).lower()


@irdl_attr_definition
class Word(Parameter[str]):
    name = "nn.word"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> str:
        return parser.parse_identifier()


@irdl_attr_definition
class ElementType(Parameter[DType]):
    name = "nn.element_type"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> DType:
        return syntax.parse_dtype(parser)

    @property
    def text(self) -> str:
        return NAMES[self.data]


PARAMETERS = (Int, Ints, Dim, Dims, Real, Flag, Word, ElementType)
