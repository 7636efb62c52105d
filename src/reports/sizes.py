"""Reading the sizes in a manifest, which are numbers or the text of index expressions.

The IR's own parser needs xDSL, which a report on a compiled model does without.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, TypeAlias

from nnopt.abi import dtype_named
from nnopt.dialects import index
from nnopt.dialects.index import Index

Size: TypeAlias = int | str
"""As reports give it: text if it depends on a symbol whose value is open."""

_TOKEN = re.compile(r'@"[^"]*"|@?\w+|\S')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2})")


class Sizes:
    """Gives symbols their `values`. With `guess`, the others get a typical one."""

    def __init__(self, values: Mapping[str, int] | None = None, guess: bool = False) -> None:
        self._values, self._guess = values or {}, guess
        self._known: dict[str, Index] = {}

    def __getitem__(self, size: Size) -> Index:
        if isinstance(size, int):
            return size
        if size not in self._known:
            value = index.bind_symbols(_Reader(size).sum(), self._values)
            self._known[size] = index.size_hint(value) if self._guess else value
        return self._known[size]

    def shape(self, sizes: Iterable[Size]) -> list[Size]:
        return [plain(self[size]) for size in sizes]

    def bytes(self, tensor: Mapping[str, Any]) -> Index:
        count = index.product(self[size] for size in tensor["shape"])
        return count * int(dtype_named(tensor["dtype"]).itemsize)


def plain(size: Index) -> Size:
    return size if isinstance(size, int) else str(size)


class _Reader:
    def __init__(self, text: str) -> None:
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]

    def _take(self, *wanted: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in wanted else None

    def sum(self) -> Index:
        terms = [self._product()]
        while sign := self._take("+", "-"):
            terms.append(self._product() * (1 if sign == "+" else -1))
        return index.total(terms)

    def _product(self) -> Index:
        value = self._factor()
        while operator := self._take("*", "floordiv", "mod"):
            other = self._factor()
            if operator == "*":
                value *= other
            else:
                value = value // other if operator == "floordiv" else value % other
        return value

    def _factor(self) -> Index:
        token = self._tokens.pop()
        if token == "-":
            return -self._factor()
        if token.startswith("@"):
            spelled = token[1:].strip('"').encode()
            return index.symbol(_ESCAPE.sub(lambda x: bytes([int(x[1], 16)]), spelled).decode())
        if token.isdigit():
            return int(token)
        if token in ("min", "max"):
            self._take("(")
        args = [self.sum()]
        while self._take(","):
            args.append(self.sum())
        self._take(")")
        return reduce(index.minimum if token == "min" else index.maximum, args)
