"""The grammar of index expressions, for the IR's text and for the sizes in a manifest.

It does not import xDSL, which a report on a compiled model does without.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from functools import reduce
from typing import NoReturn

from nnopt.dialects import index
from nnopt.dialects.index import Index
from nnopt.errors import ModelError

_TOKEN = re.compile(r'@"[^"]*"|@?\w+|\S')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2})")


class IndexParser(ABC):
    """A recursive-descent parser. A subclass supplies the tokens."""

    @abstractmethod
    def take(self, *spellings: str) -> str | None:
        """Consumes the next token if it is one of these."""

    @abstractmethod
    def leaf(self) -> Index:
        """Consumes a number, a symbol or a variable."""

    @abstractmethod
    def fail(self, message: str) -> NoReturn: ...

    def sum(self) -> Index:
        value = self._product()
        while sign := self.take("+", "-"):
            value += self._product() * (1 if sign == "+" else -1)
        return value

    def _product(self) -> Index:
        value = self._factor()
        while operator := self.take("*", "floordiv", "ceildiv", "mod"):
            other = self._factor()
            if operator == "*":
                value *= other
            elif index.bounds(other).high <= 0:
                self.fail("a divisor must be positive")
            elif operator == "ceildiv":
                value = index.ceil_div(value, other)
            else:
                value = value // other if operator == "floordiv" else value % other
        return value

    def _factor(self) -> Index:
        token = self.take("-", "(", "min", "max")
        if token is None:
            return self.leaf()
        if token == "-":
            return -self._factor()
        if token != "(" and not self.take("("):
            self.fail(f"{token} needs arguments")
        args = [self.sum()]
        while token != "(" and self.take(","):
            args.append(self.sum())
        if not self.take(")"):
            self.fail("expected ')'")
        return reduce(index.minimum if token == "min" else index.maximum, args)


class SizeParser(IndexParser):
    """Reads the text that `str` gives for a size, which has symbols but no variables."""

    def __init__(self, text: str) -> None:
        self._text, self._tokens = text, ["", *reversed(_TOKEN.findall(text))]

    def take(self, *spellings: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in spellings else None

    def leaf(self) -> Index:
        if (token := self._tokens.pop()).startswith("@"):
            spelled = token[1:].strip('"').encode()
            return index.symbol(_ESCAPE.sub(lambda x: bytes([int(x[1], 16)]), spelled).decode())
        return int(token) if token.isdigit() else self.fail("expected a number or a symbol")

    def fail(self, message: str) -> NoReturn:
        raise ModelError(f"'{self._text}' is not a size: {message}")
