"""Parses MLIR's types and attributes. An attribute that no converter reads is kept as text."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, BY_NAME, F64, I64, U8, Array
from nnopt.dialects.index import Index
from nnopt.dialects.index.parser import IndexParser
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.linalg import elements
from nnopt.importers.linalg.advice import advice_on
from nnopt.importers.linalg.scanner import INTEGER, WORD, Scanner
from nnopt.importers.linalg.tree import AffineMap, Constant, Type

ALIAS = re.compile(r"[#!][\w$.-]+")
SYMBOL = re.compile(r"[\w$.-]+")

_SIZE = re.compile(r"(\d{1,18}|\?)\s*x")
_NUMBER = re.compile(r"0x[0-9A-Fa-f]+|-?\d+(?:\.\d*(?:[eE][-+]?\d+)?)?|true\b|false\b")
_TYPE = re.compile(r"(tensor|vector)\s*<|(index|[su]?i\d+|b?f\d\w*)\b")
_ELEMENT_TYPES = BY_NAME | {"index": I64} | {f"s{x}": t for x, t in BY_NAME.items() if x[0] == "i"}


@dataclass(frozen=True)
class Signature:
    inputs: list[Type]
    results: list[Type]


class AttributeParser(Scanner):
    def __init__(self, text: str, name: str, first_line: int) -> None:
        super().__init__(text, name, first_line)
        self.aliases: dict[str, Any] = {}

    # Types

    def type(self) -> Type:
        if alias := self.match(ALIAS):
            found = self.aliases.get(alias)
            return found if isinstance(found, Type) else self._refuse_type(alias)
        word = self.require(WORD, "a type")
        if word not in ("tensor", "vector"):
            return Type(_ELEMENT_TYPES[word]) if word in _ELEMENT_TYPES else self._refuse_type(word)
        self.expect("<")
        if self.sees("*"):
            self.fail("a tensor of unknown rank is not supported", UnsupportedError)
        shape = []
        while size := self.match(_SIZE):
            shape.append(None if size[0] == "?" else int(size[:-1]))
        element = self.type()
        if self.sees(","):
            self.fail("a tensor with an encoding is not supported", UnsupportedError)
        self.expect(">")
        return Type(element.dtype, tuple(shape))

    def types(self) -> list[Type]:
        """Read one type, or any number in parentheses."""
        return self.items("()", self.type) if self.sees("(") else [self.type()]

    def signature(self) -> Signature:
        inputs = self.items("()", self.type)
        self.expect("->")
        return Signature(inputs, self.types())

    def _refuse_type(self, name: str) -> NoReturn:
        self.fail(f"the type {name} is not supported; {advice_on(name)}", UnsupportedError)

    # Attributes

    def dictionary(self) -> dict[str, Any]:
        """Read `{name = value, flag}`, if it is there."""

        def entry() -> tuple[str, Any]:
            name = self.string() if self.sees('"') else self.require(WORD, "an attribute's name")
            return name, self.attribute() if self.take("=") else True

        return dict(self.items("{}", entry)) if self.sees("{") else {}

    def symbol(self) -> str:
        self.expect("@")
        return self.string() if self.sees('"') else self.require(SYMBOL, "a name")

    def attribute(self) -> Any:
        if self.sees('"'):
            return self.string()
        if self.sees("@"):
            return self.symbol()
        if self.sees("["):
            return self.items("[]", self.attribute)
        if self.sees("{"):
            return self.dictionary()
        if self.sees("("):
            return self.signature()
        if self.sees(_TYPE):
            return self.type()
        if number := self.match(_NUMBER):
            return self._number(number)
        word = self.match(ALIAS) or self.require(WORD, "an attribute")
        match word:
            case "affine_map":
                return self._affine_map()
            case "dense" | "dense_resource":
                return self._elements(is_resource=word != "dense")
            case "sparse":
                self.fail("a sparse constant is not supported; write it dense", UnsupportedError)
            case "array":
                return [*map(int, re.findall(r"(?<![\w.])-?\d{1,30}\b", self.skip_brackets()))]
        if self.sees("<") or (word == "loc" and self.sees("(")):
            return self.skip_brackets()[1:-1].strip()  # For an enumeration, this is the case.
        return self.aliases.get(word, word)

    def _number(self, text: str) -> Constant:
        default = BOOL if text.isalpha() else F64 if "." in text else I64
        kind = self.type() if self.take(":") else Type(default)
        return Constant(kind, self._decoded([text], kind, ()))

    def _elements(self, is_resource: bool) -> Constant:
        self.expect("<")
        found: str | bytes | list[str]
        is_list = self.sees("[") or self.sees(">")
        if is_resource:
            found = self.string() if self.sees('"') else self.require(SYMBOL, "a resource's name")
        elif self.sees('"'):
            found = self.hexadecimal()
        else:
            end = max(self.text.find(">", self.position), self.position)
            found = re.findall(r"[^\s,\[\]]+", self.text[self.position : end])
            self.move_to(end)
        self.expect(">")
        self.expect(":")
        kind = self.type()
        shape = tuple(size for size in kind.shape or () if size is not None)
        if shape != kind.shape:
            self.fail("a constant needs a tensor type with fixed sizes")
        if isinstance(found, str):
            return Constant(kind, found)
        is_splat = isinstance(found, list) and not is_list
        return Constant(kind, self._decoded(found, kind, () if is_splat else shape))

    def _decoded(self, found: bytes | list[str], kind: Type, shape: tuple[int, ...]) -> Array:
        try:
            if isinstance(found, bytes):
                return elements.from_bytes(np.frombuffer(found, U8), kind.dtype, shape)
            if len(found) != math.prod(shape):
                raise ModelError(f"a constant has {len(found)} elements, not {math.prod(shape)}")
            return elements.from_text(found, kind.dtype).reshape(shape)
        except ModelError as error:
            self.fail(str(error))

    def _affine_map(self) -> AffineMap:
        def name() -> str:
            return self.require(WORD, "a name")

        self.expect("<")
        names = self.items("()", name) + (self.items("[]", name) if self.sees("[") else [])
        self.expect("->")
        results = self.items("()", _AffineParser(self, names).sum)
        self.expect(">")
        return AffineMap(len(names), tuple(results))


@dataclass
class _AffineParser(IndexParser):
    scanner: Scanner
    names: list[str]

    def take(self, *spellings: str) -> str | None:
        return next(filter(self.scanner.take, spellings), None)

    def leaf(self) -> Index:
        if number := self.scanner.match(INTEGER):
            return int(number)
        if (name := self.scanner.match(WORD)) not in self.names:
            self.fail("expected a dimension, a symbol or a number")
        return index.variable(f"d{self.names.index(name)}")

    def fail(self, message: str) -> NoReturn:
        self.scanner.fail(message)
