"""What upstream prints of locations, resources and numbers that xDSL's parser does not read."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import (
    AnyFloat,
    ArrayAttr,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    NoneAttr,
    StringAttr,
)
from xdsl.ir import Attribute
from xdsl.parser import AttrParser, Parser
from xdsl.utils.mlir_lexer import MLIRTokenKind

from nnopt.dialects.text.document import ALIGNMENT_BYTES, Document

_LOCATION_ALIAS = re.compile(r"^[ \t]*(#[\w$]+)\s*=\s*(?=loc\b)", re.MULTILINE)


class BuiltinParser(Parser):
    def __init__(self, context: Context, document: Document) -> None:
        super().__init__(context, "", document.name)
        self.document = document
        self.resources: dict[str, memoryview] = {}
        """The bytes behind each `dense_resource`, by its key."""
        self._parsed_ahead: set[str] = set()

    # Locations

    @cached_property
    def _location_aliases(self) -> dict[str, int]:
        return {found[1]: found.end() for found in _LOCATION_ALIAS.finditer(self.document.text)}

    def _parse_location(self) -> LocationAttr:
        word = self._current_token.text
        if self._current_token.kind == MLIRTokenKind.HASH_IDENT:
            if word not in self.attribute_aliases and word in self._location_aliases:
                here = self.pos  # Upstream defines most aliases of locations after the module.
                self._resume_from(self._location_aliases.pop(word))
                self.attribute_aliases[word] = self.parse_attribute()
                self._parsed_ahead.add(word)
                self._resume_from(here)
        elif self.parse_optional_keyword("fused"):
            if self.parse_optional_punctuation("<"):
                self.parse_attribute()
                self.parse_punctuation(">")
            parts = self.parse_comma_separated_list(self.Delimiter.SQUARE, self._parse_location)
            return FusedLoc(ArrayAttr(parts), NoneAttr())
        elif word.startswith('"') and self.document.text.startswith(":", self.pos + len(word)):
            return self._parse_file_location()
        return super()._parse_location()

    def _parse_file_location(self) -> FileLineColLoc:
        """A range, such as `"model.py":3:8 to :20`, gives its start."""

        def number() -> int:
            return self.parse_integer() if self.parse_optional_punctuation(":") else 0

        start = FileLineColLoc(
            StringAttr(self.parse_str_literal()), IntAttr(number()), IntAttr(number())
        )
        if self.parse_optional_keyword("to"):
            self.parse_optional_integer()
            number()
        return start

    def _parse_alias_def(self) -> None:
        if (name := self._current_token.text) in self._parsed_ahead:
            self._parsed_ahead.remove(name)
            del self.attribute_aliases[name]
        super()._parse_alias_def()  # type: ignore[no-untyped-call]

    # Resources

    def _parse_dialect_resource_handle(self, dialect_name: str, interface: object) -> str:
        """xDSL would keep every resource for the life of the process, and rename on a clash."""
        return self.expect(
            self.parse_optional_identifier_or_str_literal, "expected a resource's key"
        )

    def _parse_resource(self, dialect_name: str, interface: object) -> None:
        key = self._parse_dialect_resource_handle(dialect_name, interface)
        self.parse_punctuation(":")
        text = self.parse_str_literal()
        data = self.document.decoded.pop(text, None) or bytearray.fromhex(text.removeprefix("0x"))
        self.resources[key] = memoryview(data)[ALIGNMENT_BYTES:]

    def _parse_external_resources(self) -> None:
        """These are for other tools."""

        def skip(levels: int) -> Sequence[object]:
            def entry() -> object:
                self.parse_optional_identifier_or_str_literal()
                self.parse_punctuation(":")
                return skip(levels - 1) if levels else self.parse_attribute()

            return self.parse_comma_separated_list(self.Delimiter.BRACES, entry)

        skip(1)

    class _TensorLiteralElement(Parser._TensorLiteralElement):
        """A float in a `dense` list may be written as its bits, which xDSL reads as a number."""

        def to_type(self, parser: AttrParser, type: Attribute) -> Any:
            if isinstance(type, AnyFloat) and self.span.text.startswith("0x"):
                bits = self.to_int(parser) % (1 << type.bitwidth)
                return type.unpack(bits.to_bytes(type.size, "little"), 1)[0]
            return super().to_type(parser, type)  # type: ignore[arg-type]
