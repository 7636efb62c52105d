"""An attribute for descriptive data: nested lists and records of strings and numbers."""

from __future__ import annotations

import json
from typing import Any, Self

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from nnopt.dialects import syntax
from nnopt.dialects.parameters import Real


@irdl_attr_definition
class RecordAttr(Data[str]):
    """`{op = "conv", strides = [2, 2]}`. It is held as JSON, which makes it immutable."""

    name = "loop.record"

    @classmethod
    def of(cls, value: object) -> Self:
        return cls(json.dumps(value, default=str))

    @property
    def value(self) -> Any:
        return json.loads(self.data)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return json.dumps(parse_record(parser))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_record(printer, self.value)


def print_record(printer: Printer, value: Any) -> None:
    def print_field(name: str) -> None:
        printer.print_string(f"{name} = ")
        print_record(printer, value[name])

    if isinstance(value, dict):
        with printer.in_braces():
            printer.print_list(value, print_field)
    elif isinstance(value, list):
        with printer.in_square_brackets():
            printer.print_list(value, lambda item: print_record(printer, item))
    elif isinstance(value, str):
        printer.print_string_literal(value)
    else:
        printer.print_string(Real(value).text)


def parse_record(parser: AttrParser) -> Any:
    def parse_field() -> tuple[str, Any]:
        name = parser.parse_identifier()
        parser.parse_punctuation("=")
        return name, parse_record(parser)

    delimiters = parser.Delimiter
    fields = parser.parse_optional_comma_separated_list(delimiters.BRACES, parse_field)
    if fields is not None:
        return dict(fields)
    items = parser.parse_optional_comma_separated_list(
        delimiters.SQUARE, lambda: parse_record(parser)
    )
    if items is not None:
        return items
    text = parser.parse_optional_str_literal()
    return syntax.parse_number(parser) if text is None else text
