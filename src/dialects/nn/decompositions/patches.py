"""The geometry of a sliding window, the cells that it covers, and adding patches up."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nnopt.dialects import index
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, equal, full, iota, size_value, where
from nnopt.dialects.nn.decompositions.addressing import offsets, scatter
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError

OUTSIDE = -1
"""The offset of a cell beyond the image. As a position, it picks a spare row at the end."""


@dataclass(frozen=True)
class Window:
    """`pads` lists the start of every spatial axis, then the end of every one."""

    shape: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def parameters(self) -> dict[str, Any]:
        """Returns the parameters that every window op takes."""
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}

    def span(self, axis: int) -> Index:
        return (self.shape[axis] - 1) * self.dilations[axis] + 1

    def reach(self, axis: int, count: Index) -> Index:
        """How many cells it takes to hold `count` windows."""
        return (count - 1) * self.strides[axis] + self.span(axis)

    def padding(self, axis: int) -> Index:
        return self.pads[axis] + self.pads[self.rank + axis]

    def padding_to_cover(self, space: Shape) -> Shape:
        """Returns each axis's padding that gives a window for every stride of the image."""
        return tuple(
            index.maximum(self.reach(axis, index.ceil_div(size, self.strides[axis])) - size, 0)
            for axis, size in enumerate(space)
        )

    def counts(self, space: Shape) -> Shape:
        """How many windows fit along each axis of an image."""
        counts = tuple(
            (size + self.padding(axis) - self.span(axis)) // self.strides[axis] + 1
            for axis, size in enumerate(space)
        )
        if any(index.at_most(count, 0) for count in counts):
            raise ModelError(
                f"the window {listed(self.shape)} is larger than the padded image {listed(space)}"
            )
        return counts

    def positions(self, axis: int, count: Index) -> Tensor:
        """Returns the position on one axis of each cell of each window, as [window, cell]."""
        starts = iota(count) * self.strides[axis] - size_value(self.pads[axis])
        return starts.unsqueeze([1]) + iota(self.shape[axis]) * self.dilations[axis]

    def cells(self, counts: Shape, space: Shape) -> Tensor:
        """The offset in the image of each cell of each window, as [*counts, cell]."""
        positions = [
            self.positions(axis, count).unsqueeze(range(1, self.rank - axis))
            for axis, count in enumerate(counts)
        ]
        return cell_offsets(positions, space)


def crossed(lists: Sequence[Tensor]) -> list[Tensor]:
    """Give the last axis of each tensor a place of its own, so that they broadcast to a grid."""
    count = len(lists)
    return [
        x.unsqueeze([other - count for other in range(count) if other != place])
        for place, x in enumerate(lists)
    ]


def merge_last(x: Tensor, count: int) -> Tensor:
    """The last `count` axes as one."""
    kept = x.rank - count
    return x.reshape([*x.shape[:kept], index.product(x.shape[kept:])])


def cell_offsets(positions: Sequence[Tensor], space: Shape) -> Tensor:
    """Turns positions [..., k] on each axis into offsets [..., k0 * k1 ...], one for each mix."""
    return merge_last(offsets_or_outside(crossed(positions), space), len(space))


def offsets_or_outside(grid: Sequence[Tensor], space: Shape) -> Tensor:
    """The row-major offsets of coordinates that may lie outside `space`."""
    within = ((at >= 0) & (at < size_value(size)) for at, size in zip(grid, space, strict=True))
    inside = functools.reduce(operator.and_, within)
    return where(inside, offsets(grid, space), OUTSIDE)


def add_patches(patches: Tensor, window: Window, space: Shape) -> Tensor:
    """Add overlapping patches [*counts, cell, batch, channel] up into a channels-first image."""
    *_, batch, channels = patches.shape
    area, rank = index.product(space), window.rank
    empty = full([area + 1, batch, channels], 0, patches.dtype)
    sums = scatter(empty, window.cells(patches.shape[:rank], space), patches, "add")
    return sums.narrow(0, 0, area).transpose([1, 2, 0]).reshape([batch, channels, *space])


def find_peaks(x: Tensor, peaks: Tensor, window: Window) -> Tensor:
    """The offset in its plane of each window's first peak, or the area if it is all padding."""
    planes = merge_last(x, window.rank)
    cells, area = window.cells(peaks.shape[2:], x.shape[2:]), size_value(planes.shape[2])
    values = planes.take(cells, 2)
    is_peak = equal(values, peaks.unsqueeze([-1])) | ~equal(values, values)
    return where(is_peak & (cells >= 0), cells, area).reduce("min", [-1]).squeeze([-1])
