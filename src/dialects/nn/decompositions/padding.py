"""Extending a tensor beyond its edges, with a value or with its own elements."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BOOL
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, build, full, maximum, minimum, size_value, where
from nnopt.dialects.nn.extension import Border


def bring_inside(positions: Tensor, length: Index, border: Border) -> Tensor:
    """The position on the axis that each position stands for, however far outside it lies."""

    def wrapped(period: Index) -> Tensor:
        divisor = size_value(index.maximum(period, 1))
        return (positions % divisor + divisor) % divisor

    if border == "edge":
        return maximum(minimum(positions, size_value(length - 1)), 0)
    if border == "wrap":
        return wrapped(length)
    last = 2 * length - (2 if border == "reflect" else 1)
    phase = wrapped(last if border == "reflect" else last + 1)
    return minimum(phase, size_value(last) - phase)


def pad_from_border(x: Tensor, pads: Sequence[Index], border: Border) -> Tensor:
    """`pads` is as in `nn.pad`. Negative ones crop before anything is repeated."""
    for axis, (before, after) in enumerate(zip(pads[: x.rank], pads[x.rank :], strict=True)):
        cropped = index.maximum(-before, 0)
        kept = x.shape[axis] - cropped - index.maximum(-after, 0)
        x = x if kept == x.shape[axis] else x.narrow(axis, cropped, kept)
    added = tuple(index.maximum(pad, 0) for pad in pads)
    return x if {*added} <= {0} else build(nn.ExtendOp, x, pads=added, border=border)


def pad_with(x: Tensor, pads: Sequence[Index], fill: Tensor) -> Tensor:
    """`nn.pad` for a fill that is not a constant."""
    inside = build(nn.PadOp, full(x.shape, True, BOOL), pads=tuple(pads))
    return where(inside, build(nn.PadOp, x, pads=tuple(pads)), fill)


def pad_axis(x: Tensor, axis: int, before: Index, after: Index) -> Tensor:
    """Add zeros at the ends of one axis."""
    nothing = (0,) * x.rank
    pads = nn.replaced(nothing, axis, before) + nn.replaced(nothing, axis, after)
    return x if (before, after) == (0, 0) else build(nn.PadOp, x, pads=pads)
