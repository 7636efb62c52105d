"""Recognising a loop that slides a window of fixed weights along a row of integers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from nnopt.dialects import index, loop
from nnopt.lowering.analysis.contractions import integer_loads, sole_contraction

MAX_TAPS = 64


@dataclass(frozen=True, eq=False)
class Tap:
    """One product of the window."""

    point: Mapping[str, int]
    """The values of the reduction's axes."""
    column: int
    """Where it reads in the row, for the first result."""


@dataclass(frozen=True)
class SlidingWindow:
    """`result[j] = sum(image[..., stride * j + tap.column, ...] * weights[tap])`."""

    axis: str
    count: int
    reduction: loop.ReduceOp
    image: loop.LoadOp
    weights: loop.LoadOp
    row_axis: int
    """The window moves along this axis of the image's buffer."""
    stride: int
    taps: tuple[Tap, ...]

    @staticmethod
    def of(nest: loop.LoopOp, axis: str) -> SlidingWindow | None:
        reduction = sole_contraction(nest) if isinstance(nest, loop.ForOp) else None
        if reduction is None or (loads := integer_loads(reduction)) is None:
            return None
        image, weights = sorted(loads, key=lambda x: axis not in index.variables(*x.indices))
        moving = [n for n, x in enumerate(image.indices) if axis in index.variables(x)]
        stored = {op.buffer for op in nest.walk() if isinstance(op, loop.StoreOp)}
        if len(moving) != 1 or axis in index.variables(*weights.indices) or weights.is_padded:
            return None
        count, extents = nest.axes.data[nest.names.index(axis)].extent, reduction.axes.data
        sizes = [x.extent for x in extents if isinstance(x.extent, int)]
        if not isinstance(count, int) or len(sizes) < len(extents) or count == 0:
            return None
        place = image.indices[moving[0]]
        stride = index.stride_along(place, axis)
        if not isinstance(stride, int) or stride < 1 or stored & {image.buffer, weights.buffer}:
            return None
        if not 0 < index.static_size(index.product(sizes)) <= MAX_TAPS:
            return None
        taps = []
        for values in itertools.product(*map(range, sizes)):
            point = dict(zip(reduction.names, values, strict=True))
            column = index.substitute(place, point) - stride * index.variable(axis)
            if not isinstance(column, int):
                return None
            taps.append(Tap(point, column))
        return SlidingWindow(axis, count, reduction, image, weights, moving[0], stride, tuple(taps))

    @property
    def reach(self) -> int:
        """The last column that the first result reads."""
        return max(tap.column for tap in self.taps)

    def lead(self, tap: Tap) -> int:
        """A tap's cell comes into the window this many steps before its result is finished."""
        return (self.reach - tap.column) // self.stride

    @property
    def pending(self) -> int:
        """So many later results have been begun when one is finished."""
        return max(map(self.lead, self.taps))
