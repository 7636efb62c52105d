"""Pooling regions of interest into grids of bins.

How many cells a bin reads depends on the size of its region, so regions are taken one at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, build, iota, maximum, minimum, size_value, where
from nnopt.dialects.nn.control_builder import as_size, repeat
from nnopt.dialects.nn.decompositions.addressing import checked_from_start
from nnopt.dialects.nn.decompositions.interpolation import Linear, Taps, taps_around
from nnopt.dialects.nn.decompositions.padding import bring_inside
from nnopt.dialects.nn.decompositions.patches import OUTSIDE, merge_last
from nnopt.dialects.nn.decompositions.sampling import Cells


def align_regions(
    x: Tensor,
    images: Tensor,
    starts: Sequence[Tensor],
    extents: Sequence[Tensor],
    bins: Sequence[int],
    samples: int | None,
    kind: str,
) -> Tensor:
    """The "mean" of linear samples in each bin, or the "max" of their terms.

    `starts` and `extents` hold a vector for each axis. A bin has `samples` samples along each
    axis, or by default one for each cell that it spans.
    """

    def pool(cells: Cells, image: Tensor, region: Tensor) -> Tensor:
        taps, counts = [], []
        for axis, length in enumerate(cells.space):
            width = extents[axis].take(region) / bins[axis]
            count = samples or as_size(maximum(build(nn.CeilOp, width), 0), "samples")
            edges = _in_bins(bins, axis).cast(x.dtype) * width + starts[axis].take(region)
            steps = (iota(count).cast(x.dtype) + 0.5) * width / size_value(count, x.dtype)
            taps.append(_sample_taps(edges + steps, length))
            counts.append(count)
        terms, total = cells.weighted(image, taps), size_value(index.product(counts), x.dtype)
        if kind == "max":
            return where(total > 0, terms.reduce("max", [-2]), 0)
        return terms.reduce("sum", [-2]) / maximum(total, 1)

    return _each_region(x, images, pool)


def _sample_taps(at: Tensor, length: Index) -> Taps:
    """A sample up to one cell outside the image moves onto its edge. One further out is zero."""
    size = size_value(length, at.dtype)
    near = ((at >= -1) & (at <= size)).unsqueeze([-1])
    taps = taps_around(maximum(minimum(at, size - 1), 0), Linear())
    positions = where(near, bring_inside(taps.positions, length, "edge"), OUTSIDE)
    return Taps(merge_last(positions, 2), merge_last(taps.weights, 2))


def max_pool_regions(
    x: Tensor,
    images: Tensor,
    starts: Sequence[Tensor],
    extents: Sequence[Tensor],
    bins: Sequence[int],
) -> Tensor:
    """The largest of the whole cells that each bin touches, or zero if there are none."""

    def pool(cells: Cells, image: Tensor, region: Tensor) -> Tensor:
        positions = []
        for axis, length in enumerate(cells.space):
            number = _in_bins(bins, axis).cast(x.dtype)
            width, start = extents[axis].take(region) / bins[axis], starts[axis].take(region)
            edges = build(nn.FloorOp, number * width), build(nn.CeilOp, (number + 1) * width)
            first, end = (
                maximum(minimum((start + edge).cast(I64), size_value(length)), 0) for edge in edges
            )
            widest = as_size(maximum((end - first).reduce("max", range(end.rank)), 1), "cells")
            # A narrower bin reads its last cell again.
            positions.append(where(first < end, minimum(first + iota(widest), end - 1), OUTSIDE))
        return cells.read(image, positions).reduce("max", [-2])

    return _each_region(x, images, pool)


def _in_bins(bins: Sequence[int], axis: int) -> Tensor:
    """Each bin's number on one axis, shaped to broadcast against [*bins, cell]."""
    return iota(bins[axis]).along(axis, len(bins) + 1)


def _each_region(
    x: Tensor, images: Tensor, pool: Callable[[Cells, Tensor, Tensor], Tensor]
) -> Tensor:
    """Stack what `pool` gives, [*bins, 1, channel], into [region, channel, *bins]."""
    cells, images = Cells.of(x), checked_from_start(images, x.shape[0])
    (pooled,) = repeat(images.size, [], lambda region: [pool(cells, images.take(region), region)])
    return pooled.squeeze([-2]).move_axis(-1, 1)
