"""Keeping the expressions for dynamic sizes short, however deep a model is.

A size is an expression in the sizes before it, and one that mentions them twice would double with
every layer. So a node's tensors are given the simplest spelling of their sizes, through a slice
that takes everything, and a size that is still too long becomes a symbol of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from xdsl.ir import Block

from nnopt.dialects import index
from nnopt.dialects.index import Expr, Index
from nnopt.dialects.index.cases import simplest
from nnopt.dialects.nn.builder import Tensor, size_value
from nnopt.dialects.nn.control_builder import as_size
from nnopt.dialects.nn.subscripts import Span

T = TypeVar("T")

MAX_LENGTH = 240
"""A size gets a symbol if it takes more characters than this, beside the names of its symbols."""


class PlainSizes:
    def __init__(self) -> None:
        self._symbols: dict[tuple[Index, Block | None], Index] = {}

    def of_inputs(self, values: Sequence[T]) -> Sequence[T]:
        """Where one tensor has the size `n` and another `max(0, n)`, gives both the size `n`."""
        tensors = [x for x in values if isinstance(x, Tensor)]
        sizes = {size for x in tensors for size in x.shape if isinstance(size, Expr)}
        if len(sizes) < 2:
            return values
        bare = {index.maximum(size, 0): size for size in sizes if not index.at_most(0, size)}
        return [_resized(x, lambda size: bare.get(size, size)) for x in values]

    def of_results(self, values: Sequence[T]) -> Sequence[T]:
        return [_resized(x, self._plain) for x in values]

    def _plain(self, size: Index) -> Index:
        size = simplest(size)
        if len(str(size)) <= MAX_LENGTH or _length(size) <= MAX_LENGTH:
            return size
        value = size_value(size)
        assert not isinstance(value.value.owner, Block)
        if (key := (size, value.value.owner.parent)) not in self._symbols:
            self._symbols[key] = as_size(value, "size")
        return self._symbols[key]


def _length(size: Index) -> int:
    return len(str(size)) - sum(len(x) for x in index.atoms(size) if x.kind == "symbol")


def _resized(value: T, change: Callable[[Index], Index]) -> T:
    # A subclass carries more than a slice would keep.
    if not isinstance(value, Tensor) or type(value) is not Tensor:
        return value
    shape = tuple(size if isinstance(size, int) else change(size) for size in value.shape)
    return value if shape == value.shape else cast(T, value.slice([Span(0, x) for x in shape]))
