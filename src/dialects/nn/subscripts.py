"""Slice bounds as models and NumPy write them, turned into the parameters of `nn.slice`."""

from __future__ import annotations

from numbers import Integral
from typing import NamedTuple

from nnopt.dialects import index
from nnopt.dialects.index import Expr, Index, Shape
from nnopt.dialects.index.cases import simplest
from nnopt.errors import ModelError, UsageError

ENDLESS = 2**31 - 1
"""Exporters write the largest 32-bit or 64-bit integer for a slice that runs to the end."""


class Span(NamedTuple):
    """The elements that a slice takes along one axis."""

    start: Index
    size: Index
    step: int = 1


def span(length: Index, start: Index, end: Index, step: int, lowest_start: int) -> Span:
    """Bounds may count from the end, and are brought into range.

    A backward slice starts no lower than `lowest_start`: 0 in ONNX, and -1 in NumPy.
    """
    if step > 0:
        first = _clamp(start, length, 0, length)
        # A start past the end leaves nothing in any case, and so the size names the length once.
        distance = _clamp(end, length, 0, length) - _clamp(start, length, 0, None)
    else:
        first = _clamp(start, length, lowest_start, length - 1)
        distance = first - _clamp(end, length, -1, length - 1)
    size = index.maximum(index.ceil_div(distance, min(abs(step), ENDLESS)), 0)
    return Span(simplest(first), simplest(size), step if abs(step) < ENDLESS else 1)


def subscripted(shape: Shape, key: object) -> tuple[list[Span], Shape]:
    """Give the span on each axis, and the result's shape, for NumPy's basic indexing."""
    items = list(key) if isinstance(key, tuple) else [key]
    spare = len(shape) - sum(x is not None and x is not ... for x in items)
    gaps = [position for position, x in enumerate(items) if x is ...]
    if spare < 0 or len(gaps) > 1:
        raise ModelError(f"the subscript has too many entries for a tensor of rank {len(shape)}")
    at = gaps[0] if gaps else len(items)
    items[at : at + 1] = [slice(None)] * spare
    spans: list[Span] = []
    result: list[Index] = []
    for item in items:
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            spans.append(_of_slice(shape[len(spans)], item))
            result.append(spans[-1].size)
        else:
            spans.append(Span(_from_start(_position(item), shape[len(spans)]), 1))
    return spans, tuple(result)


def _of_slice(length: Index, item: slice) -> Span:
    step = 1 if item.step is None else _position(item.step)
    if not isinstance(step, int) or step == 0:
        raise UsageError(f"a slice's step is a number other than 0, not {step}")
    first, last = (0, length) if step > 0 else (-1, -length - 1)
    start = first if item.start is None else _position(item.start)
    end = last if item.stop is None else _position(item.stop)
    return span(length, start, end, step, lowest_start=-1)


def _position(item: object) -> Index:
    if isinstance(item, Expr):
        return item
    if isinstance(item, Integral) and not isinstance(item, bool):
        return int(item)
    raise UsageError(
        f"a subscript holds numbers, sizes, slices, None and ..., not a {type(item).__name__}; "
        "`take` gathers by a tensor of positions"
    )


def _from_start(position: Index, length: Index) -> Index:
    if index.at_most(0, position):
        return position
    # Adds the length exactly when the position is negative.
    return position + length * index.minimum(index.maximum(-position, 0), 1)


def _clamp(position: Index, length: Index, low: Index, high: Index | None) -> Index:
    """A slice bound, counted from the start and brought into range."""
    if isinstance(position, int) and abs(position) >= ENDLESS and not isinstance(length, int):
        top = length if high is None else high
        return top if position > 0 else index.minimum(low, top)
    lowest = index.maximum(simplest(_from_start(position, length)), low)
    return lowest if high is None else index.minimum(lowest, high)
