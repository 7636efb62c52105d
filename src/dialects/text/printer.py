"""Printing a module so that upstream's tools can read it."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from typing import IO

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

from nnopt.dialects import syntax
from nnopt.dialects.text.host_part import host_part_quoted

_NEEDS_NO_ESCAPE = re.compile(r"[ !#-\[\]-~]*")


class TextPrinter(Printer):
    def print_string_literal(self, string: str) -> None:
        """xDSL prints one character at a time, and the names of nodes are most of a module."""
        if _NEEDS_NO_ESCAPE.fullmatch(string):
            self.print_string(f'"{string}"')
        else:
            super().print_string_literal(string)

    def print_op_with_default_format(self, op: Operation) -> None:
        super().print_op_with_default_format(op)
        if not isinstance(op, ModuleOp):  # Its location is its history.
            syntax.print_location(self, op)


def print_module(
    module: ModuleOp, stream: IO[str], header: Mapping[str, Attribute], generic: bool = False
) -> None:
    """The attributes in `header` come before the module's own."""
    with host_part_quoted(module):
        own = module.attributes
        module.attributes = {**header, **own}
        try:
            text = io.StringIO()  # The printer writes a few characters at a time.
            TextPrinter(text, print_generic_format=generic).print_op(module)
        finally:
            module.attributes = own
    stream.write(text.getvalue() + "\n")
