"""Attributes that hold one plain Python value and print it bare, as in `strides = [2, 2]`."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from types import UnionType
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from nnopt.dialects import syntax
from nnopt.dialects.dtypes import F64, NAMES, DType, Number
from nnopt.dialects.index import Expr, Index, Shape
from nnopt.dialects.operation import Nominal
from nnopt.errors import UsageError

T = TypeVar("T")


class Parameter(Data[T], Generic[T], metaclass=Nominal):
    expected: ClassVar[str] = "another value"

    @classmethod
    def of(cls, value: object) -> Self:
        """Make the attribute of a value as a caller writes it, such as a list for a tuple."""
        try:
            return cls(cls.convert(value))
        except TypeError:
            raise UsageError(f"expected {cls.expected}, not {value!r}") from None

    @staticmethod
    def convert(value: Any) -> Any:
        """Give the value in the one form that is stored, or raise `TypeError`."""
        return value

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


def _one_of(kinds: type | UnionType, value: Any) -> Any:
    plain = value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
    if not isinstance(plain, kinds):
        raise TypeError
    return plain


@irdl_attr_definition
class Int(Parameter[int]):
    name = "nn.int"
    expected = "a whole number"

    @staticmethod
    def convert(value: Any) -> int:
        return operator.index(value)

    @classmethod
    def parse_value(cls, parser: AttrParser) -> int:
        return parser.parse_integer(allow_boolean=False)


@irdl_attr_definition
class Ints(Parameter[tuple[int, ...]]):
    name = "nn.ints"
    expected = "a list of whole numbers"

    @staticmethod
    def convert(value: Any) -> tuple[int, ...]:
        return tuple(map(operator.index, value))

    @classmethod
    def parse_value(cls, parser: AttrParser) -> tuple[int, ...]:
        return syntax.parse_list(parser, lambda: Int.parse_value(parser))

    @property
    def text(self) -> str:
        return syntax.listed(self.data)


@irdl_attr_definition
class Dim(Parameter[Index]):
    name = "nn.dim"
    expected = "a size"

    @staticmethod
    def convert(value: Any) -> Index:
        return value if isinstance(value, Expr) else operator.index(value)

    @classmethod
    def parse_value(cls, parser: AttrParser) -> Index:
        return syntax.parse_index(parser)


@irdl_attr_definition
class Dims(Parameter[Shape]):
    name = "nn.dim_list"
    expected = "a list of sizes"

    @staticmethod
    def convert(value: Any) -> Shape:
        return tuple(map(Dim.convert, value))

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
    expected = "a number"

    @staticmethod
    def convert(value: Any) -> Any:
        return _one_of(int | float, value)

    def __eq__(self, other: object) -> bool:
        """The two zeros differ, or -0.0 would be dropped as a default and merged with 0.0."""
        return isinstance(other, Real) and self._signed == other._signed

    def __hash__(self) -> int:
        return hash(self._signed)

    @property
    def _signed(self) -> tuple[Number, bool]:
        return self.data, self.data == 0 and math.copysign(1, self.data) < 0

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
    expected = "True or False"

    @staticmethod
    def convert(value: Any) -> bool:
        return bool(_one_of(int, value))

    @classmethod
    def parse_value(cls, parser: AttrParser) -> bool:
        return parser.parse_boolean()

    @property
    def text(self) -> str:
        return str(self.data).lower()


@irdl_attr_definition
class Word(Parameter[str]):
    name = "nn.word"
    expected = "a string"

    @staticmethod
    def convert(value: Any) -> Any:
        return _one_of(str, value)

    @classmethod
    def parse_value(cls, parser: AttrParser) -> str:
        return parser.parse_identifier()


@irdl_attr_definition
class ElementType(Parameter[DType]):
    name = "nn.element_type"
    expected = "an element type, such as 'float32'"

    @staticmethod
    def convert(value: Any) -> DType:
        dtype: DType = np.dtype(value)
        if value is None or dtype not in NAMES:
            raise TypeError
        return dtype

    @classmethod
    def parse_value(cls, parser: AttrParser) -> DType:
        return syntax.parse_dtype(parser)

    @property
    def text(self) -> str:
        return NAMES[self.data]


PARAMETERS = (Int, Ints, Dim, Dims, Real, Flag, Word, ElementType)
