"""Winograd's transforms, which turn a convolution with a window of 3 into matrix products.

A tile of m results along one axis is a product of polynomials, so it follows from their values
at m + 2 points: m + 2 multiplications in place of 3 m. The points are 0, pairs +p and -p, and
infinity. Each pair shares its even and odd parts. Images are channels-last.
"""

from __future__ import annotations

import math
from abc import ABC
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from nnopt.dialects import index
from nnopt.dialects.dtypes import Array
from nnopt.dialects.formula import Padding, Scalar, Source, apply, choose
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.parameters import Dims, Int
from nnopt.dialects.syntax import listed

WINOGRAD_PAIRS = {2: (1.0,), 4: (0.625, 1.5)}
"""For each tile size. Pairs this near to 1 round a quarter as much as the usual 1 and 2."""


def winograd_filter_matrix(tile: int) -> Array:
    """Takes three weights to their polynomial's value at each point, scaled for interpolation."""
    points = [0.0, *(sign * p for p in WINOGRAD_PAIRS[tile] for sign in (1, -1))]
    finite = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    return np.array([*finite, [0, 0, 1]])


def _weighted(*terms: tuple[float, Scalar]) -> Scalar:
    """A sum of multiples, in as few instructions as possible."""
    (scale, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * scale
    for scale, x in rest:
        if abs(scale) == 1:
            total = total + x if scale > 0 else total - x
        else:
            total = apply("fma", x, scale, total)
    return total


def _spread(cells: Sequence[Scalar]) -> list[Scalar]:
    """The input transform. A point's row is the polynomial that vanishes at all the others."""
    pairs = WINOGRAD_PAIRS[len(cells) - 2]

    def vanishing(at: Sequence[float], start: int) -> Scalar:
        in_squares = np.atleast_1d(np.poly([p * p for p in at]))[::-1].tolist()
        return _weighted(*zip(in_squares, cells[start::2], strict=False))

    values = [vanishing(pairs, 0)]
    for p in pairs:
        others = [q for q in pairs if q != p]
        even, odd = vanishing(others, 2), vanishing(others, 1)
        values += [_weighted((1, even), (p, odd)), _weighted((1, even), (-p, odd))]
    return [*values, vanishing(pairs, 1)]


def _collect(values: Sequence[Scalar]) -> list[Scalar]:
    """The output transform. Result i is the sum over the points p of p^i times the value at p."""
    tile = len(values) - 2
    signed = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    parts = [plus + minus for plus, minus in signed], [plus - minus for plus, minus in signed]
    ends = {0: [(1.0, values[0])], tile - 1: [(1.0, values[-1])]}
    return [
        _weighted(
            *zip((p**i for p in WINOGRAD_PAIRS[tile]), parts[i % 2], strict=True), *ends.get(i, [])
        )
        for i in range(tile)
    ]


class WinogradOp(TensorOp, ABC):
    input = operand_def(TensorType)
    tile = prop_def(Int)

    def check_tile(self, require: Requirements, x: TensorType, rank: int) -> None:
        require.that(self.tile.data in WINOGRAD_PAIRS, "the tile is 2 or 4")
        require.that(rank in (1, 2), "the transform covers one or two axes")
        require.same_dtype(x, kinds="f")

    def on_each_axis(
        self,
        transform: Callable[[Sequence[Scalar]], list[Scalar]],
        wanted: Shape,
        read: Callable[[tuple[int, ...]], Scalar],
    ) -> Scalar:
        """One element of the transformed tile. The first axis is transformed first."""

        def along(axes: int, rest: tuple[int, ...]) -> Scalar:
            if axes == 0:
                return read(rest)
            line = [along(axes - 1, (cell, *rest)) for cell in range(self.tile.data + 2)]
            return choose(wanted[axes - 1], transform(line))

        return along(len(wanted), ())


@irdl_op_definition
class WinogradInputOp(WinogradOp):
    """From batch, space, channels to batch, tiles, points, channels. `pads` are a convolution's."""

    name = "nn.winograd_input"
    pads = prop_def(Dims)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,), pads, tile = operands, self.pads.data, self.tile.data
        rank = len(x.shape) - 2
        self.check_tile(require, x, rank)
        require.that(len(pads) == 2 * rank, f"{rank} spatial axes need {2 * rank} pads")
        tiles: list[Index] = []
        for axis, size in enumerate(x.shape[1:-1]):
            results = pads[axis] + size + pads[rank + axis] - 2
            message = f"the window is larger than the padded input {listed(x.shape)}"
            require.at_most(1, results, message)
            tiles.append(index.ceil_div(results, tile))
        return TensorType.of(x.dtype, [x.shape[0], *tiles, *[tile + 2] * rank, x.shape[-1]])

    def axis_names(self) -> list[str]:
        space = "hw"[-len(self.pads.data) // 2 :]
        return ["n", *(f"t{name}" for name in space), *(f"p{name}" for name in space), "c"]

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        rank = len(self.pads.data) // 2
        corner = [at[1 + axis] * self.tile.data - self.pads.data[axis] for axis in range(rank)]
        padding = Padding(tuple(range(1, 1 + rank)), 0)

        def read(cell: tuple[int, ...]) -> Scalar:
            space = (start + step for start, step in zip(corner, cell, strict=True))
            return operands[0].read([at[0], *space, at[-1]], padding)

        return self.on_each_axis(_spread, at[1 + rank : -1], read)


@irdl_op_definition
class WinogradOutputOp(WinogradOp):
    """From batch, tiles, points, channels to an image whose spatial axes have these `sizes`."""

    name = "nn.winograd_output"
    sizes = prop_def(Dims)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,), sizes, tile = operands, self.sizes.data, self.tile.data
        self.check_tile(require, x, len(sizes))
        wanted = [*(index.ceil_div(size, tile) for size in sizes), *[tile + 2] * len(sizes)]
        message = f"{listed(x.shape)} does not hold the tiles of an image of {listed(sizes)}"
        require.that(len(x.shape) == len(wanted) + 2, message)
        for size, expected in zip(x.shape[1:-1], wanted, strict=True):
            require.equal(size, expected, message)
        return TensorType.of(x.dtype, [x.shape[0], *sizes, x.shape[-1]])

    def axis_names(self) -> list[str]:
        return ["n", *"hw"[-len(self.sizes.data) :], "c"]

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        tiles = [position // self.tile.data for position in at[1:-1]]
        within = tuple(position % self.tile.data for position in at[1:-1])
        return self.on_each_axis(
            _collect, within, lambda point: operands[0][(at[0], *tiles, *point, at[-1])]
        )
