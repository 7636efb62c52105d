"""Resizing, one axis at a time.

Positions and weights depend only on sizes, so with static shapes they fold into small tables.
"""

from __future__ import annotations

import functools
import operator

from nnopt.dialects import nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, equal, size_value, where
from nnopt.dialects.nn.decompositions.interpolation import Taps
from nnopt.dialects.nn.decompositions.padding import bring_inside

_FEW_TAPS = 4
"""Up to this many are written out as a sum, which keeps the image's rank and so its layout."""


def pick_along(x: Tensor, axis: int, whole_coordinates: Tensor) -> Tensor:
    """The cells at these coordinates. Those beyond an end give the cell at that end."""
    return x.take(bring_inside(whole_coordinates.cast(I64), x.shape[axis], "edge"), axis)


def blend_along(x: Tensor, axis: int, taps: Taps) -> Tensor:
    """A weighted sum of cells for each row of `taps`. Cells beyond an end repeat that end."""
    positions = bring_inside(taps.positions, x.shape[axis], "edge")
    weights = taps.weights.cast(x.dtype)
    size, count = positions.shape
    if not isinstance(count, int) or count > _FEW_TAPS:
        weights = weights.reshape(nn.replaced((1,) * x.rank, axis, size, count))
        return (x.take(positions, axis) * weights).reduce("sum", [axis + 1]).squeeze([axis + 1])
    terms = (
        x.take(positions.narrow(1, tap, 1).reshape([size]), axis)
        * weights.narrow(1, tap, 1).along(axis, x.rank)
        for tap in range(count)
    )
    return functools.reduce(operator.add, terms)


def blend_evenly(x: Tensor, axis: int, count: Index, first: float, step: int) -> Tensor:
    """Linear interpolation at `first`, `first + step` and so on, all before the last cell.

    Slices need no table and no gather, and the blends along several axes fuse into one pass.
    """
    below, above = (x.narrow(axis, int(first) + tap, count, step) for tap in (0, 1))
    return below * (1 - first % 1) + above * (first % 1)


def only_inside(taps: Taps, length: Index) -> Taps:
    """Take all weight from the cells beyond the ends."""
    inside = (taps.positions >= 0) & (taps.positions < size_value(length))
    return Taps(taps.positions, where(inside, taps.weights, 0))


def normalized(taps: Taps) -> Taps:
    total = taps.weights.reduce("sum", [-1])
    return Taps(taps.positions, taps.weights / where(equal(total, 0), 1, total))
