"""Index expressions as plain data, which the runtime evaluates without the compiler's algebra."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

Size: TypeAlias = "int | str | tuple[Size, ...]"
"""A number, a symbol's name, or an operation and its operands: `("*", 4, "batch")`."""

_OPERATIONS: Mapping[Size, Callable[[Sequence[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    # Only the shape of an empty tensor leads to a divisor of zero.
    "floordiv": lambda x: x[0] // x[1] if x[1] else 0,
    "mod": lambda x: x[0] % x[1] if x[1] else 0,
}


def symbols_of(size: Size) -> Iterator[str]:
    if isinstance(size, str):
        yield size
    elif isinstance(size, tuple):
        for operand in size[1:]:
            yield from symbols_of(operand)


class SizeEvaluator:
    """The values of the symbols, and of the expressions that have been asked for."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = dict(symbols)
        self._known: dict[Size, int] = {}

    def bind(self, symbol: str, value: int) -> None:
        self.symbols[symbol] = value
        self._known.clear()

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if isinstance(size, str):
            return self.symbols[size]
        if (value := self._known.get(size)) is None:
            value = self._known[size] = _OPERATIONS[size[0]]([self(x) for x in size[1:]])
        return value
