"""Reading the sizes in a manifest, which are numbers or the text of index expressions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from nnopt.dialects import index
from nnopt.dialects.index import Index
from nnopt.dialects.index.parser import SizeParser
from nnopt.support.serialization import dtype_named

Size: TypeAlias = int | str
"""As reports give it: text if it depends on a symbol whose value is not given."""


class Sizes:
    """Gives symbols their `values`. With `guess`, the others get a typical one."""

    def __init__(self, values: Mapping[str, int] | None = None, guess: bool = False) -> None:
        self._values, self._guess = values or {}, guess
        self._known: dict[str, Index] = {}

    def __getitem__(self, size: Size) -> Index:
        if isinstance(size, int):
            return size
        if size not in self._known:
            value = index.bind_symbols(SizeParser(size).sum(), self._values)
            self._known[size] = index.size_hint(value) if self._guess else value
        return self._known[size]

    def shape(self, sizes: Iterable[Size]) -> list[Size]:
        return [plain(self[size]) for size in sizes]

    def bytes(self, tensor: Mapping[str, Any]) -> Index:
        count = index.product(self[size] for size in tensor["shape"])
        return count * int(dtype_named(tensor["dtype"]).itemsize)


def plain(size: Index) -> Size:
    return size if isinstance(size, int) else str(size)
