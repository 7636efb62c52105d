"""Reading images at fractional coordinates that come from data.

An image is laid out as one row of channels for each cell, so that a read is a run of vectors.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, build, iota, maximum, minimum, size_value, where
from nnopt.dialects.nn.decompositions.interpolation import Filter, Taps, blending_type, taps_at
from nnopt.dialects.nn.decompositions.padding import bring_inside, pad_axis
from nnopt.dialects.nn.decompositions.patches import (
    OUTSIDE,
    cell_offsets,
    crossed,
    merge_last,
    offsets_or_outside,
)
from nnopt.dialects.nn.extension import Border

_FAR = 2.0**48
"""Beyond any image, and yet safe to do integer arithmetic on."""


@dataclass(frozen=True)
class Cells:
    """The cells of a batch of images, followed by a row of zeros for reads outside them."""

    rows: Tensor
    space: Shape

    @staticmethod
    def of(x: Tensor) -> Cells:
        batch, channels, *space = x.shape
        flat = pad_axis(x.move_axis(1, -1).reshape([x.size]), 0, 0, channels)
        return Cells(flat.reshape([batch * index.product(space) + 1, channels]), tuple(space))

    def read(self, images: Tensor, positions: Sequence[Tensor]) -> Tensor:
        """Every combination of positions [..., k] on each axis, as [..., combination, channel]."""
        return self.at(images, cell_offsets(positions, self.space))

    def at(self, images: Tensor, within: Tensor) -> Tensor:
        """The cells at these offsets within their images, as [..., channel]."""
        first = images * size_value(index.product(self.space))
        return self.rows.take(where(within < 0, OUTSIDE, first + within))

    def weighted(self, images: Tensor, taps: Sequence[Taps]) -> Tensor:
        """The terms of an interpolation, as [..., term, channel]."""
        weights = functools.reduce(operator.mul, crossed([axis.weights for axis in taps]))
        weights = merge_last(weights, len(taps)).cast(self.rows.dtype).unsqueeze([-1])
        return self.read(images, [axis.positions for axis in taps]) * weights


def sample(
    x: Tensor, coordinates: Sequence[Tensor], kernel: Filter | None, border: Border | None
) -> Tensor:
    """Each image at its own coordinates, [batch, ...] for each axis, as [batch, ..., channel].

    With no `kernel` the nearest cell is read, and with no `border` zeros surround the image.
    """

    def inside(positions: Tensor, length: Index) -> Tensor:
        return positions if border is None else bring_inside(positions, length, border)

    rank, count = coordinates[0].rank, len(coordinates)
    images = iota(x.shape[0]).along(0, rank)
    axes = [
        (maximum(minimum(at, _FAR), -_FAR), length)
        for at, length in zip(coordinates, x.shape[2:], strict=True)
    ]
    if kernel is None:
        nearest = [inside(build(nn.RoundOp, at).cast(I64), length) for at, length in axes]
        return Cells.of(x).at(images, offsets_or_outside(nearest, x.shape[2:]))

    # The axes of the taps come first, so that neighbouring points fill the vectors.
    steps, positions, weights = iota(2 * kernel.radius) - (kernel.radius - 1), [], []
    for axis, (at, length) in enumerate(axes):
        taps = taps_at(at, steps.along(axis, count + rank), kernel)
        positions.append(inside(taps.positions, length))
        weights.append(taps.weights)
    cells = Cells.of(x.cast(blending_type(x.dtype)))
    terms = cells.at(images, offsets_or_outside(positions, cells.space))
    terms *= functools.reduce(operator.mul, weights).cast(terms.dtype).unsqueeze([-1])
    return terms.reduce("sum", range(count)).squeeze(range(count)).cast(x.dtype)
