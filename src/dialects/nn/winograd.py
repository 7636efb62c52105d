"""Winograd's transforms, which turn a convolution with a window of 3 into matrix products.

A tile of m results along one axis is a product of polynomials, so it follows from their values
at m + 2 points: m + 2 multiplications in place of 3 m. The points are 0, pairs +p and -p, and
infinity. Each pair shares its even and odd parts. Images are channels-last.

Bytes take whole points, and their transforms fit in i16. The sums may wrap, and still give the
exact convolution wherever that stays within `winograd_integer_limit`.
"""

from __future__ import annotations

import math
from abc import ABC
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from nnopt.dialects import index
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32, U8, Array, DType, highest, lowest
from nnopt.dialects.formula import Padding, Scalar, Source, apply, choose
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.parameters import Dims, Int
from nnopt.dialects.syntax import listed

WINOGRAD_PAIRS = {2: (1.0,), 4: (0.625, 1.5)}
"""Each tile size has its points. These, near to 1, round a quarter as much as the usual 1 and 2."""


_WHOLE_PAIRS = {2: (1,), 4: (1, 2)}

_WHOLE_SCALES = {2: (2, 1), 4: (8, 3)}
"""A power of two and an odd number, whose product clears the filter matrix of fractions."""


def winograd_points(tile: int, whole: bool = False) -> list[float]:
    """The finite ones."""
    pairs = (_WHOLE_PAIRS if whole else WINOGRAD_PAIRS)[tile]
    return [0, *(sign * p for p in pairs for sign in (1, -1))]


def winograd_filter_matrix(tile: int, whole: bool = False) -> Array:
    """Takes three weights to their polynomial's value at each point, scaled for interpolation.

    The `whole` one's last row lacks the odd scale, which would overflow. The output adds it.
    """
    points = winograd_points(tile, whole)
    finite = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    if not whole:
        return np.array([*finite, [0, 0, 1]])
    power, odd = _WHOLE_SCALES[tile]
    return np.rint([*(power * odd * row for row in finite), [0, 0, power]]).astype(I16)


def winograd_integer_scales(tile: int) -> tuple[int, int]:
    """Along each axis, the transforms of integers multiply by this power of two and odd number."""
    return _WHOLE_SCALES[tile]


def winograd_integer_limit(tile: int, rank: int) -> int:
    """The power of two pushes the top bits out of an i32, so results must be smaller than this."""
    return int(2**31 // _WHOLE_SCALES[tile][0] ** rank)


def _pairs(tile: int, dtype: DType) -> Sequence[float]:
    return (WINOGRAD_PAIRS if dtype.kind == "f" else _WHOLE_PAIRS)[tile]


def _weighted(*terms: tuple[float, Scalar]) -> Scalar:
    """A sum of multiples, in as few instructions as possible."""
    (scale, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    is_float = total.dtype.kind == "f"
    total = total if scale == 1 else total * (scale if is_float else int(scale))
    for scale, x in rest:
        if abs(scale) == 1:
            total = total + x if scale > 0 else total - x
        elif is_float:
            total = apply("fma", x, scale, total)
        else:
            total = total + x * int(scale) if scale > 0 else total - x * int(-scale)
    return total


def winograd_filter_line(cells: Sequence[Scalar], tile: int) -> list[Scalar]:
    """The transform of a filter of integers."""
    rows = winograd_filter_matrix(tile, whole=True).tolist()
    values = [cells[0] * rows[0][0]]
    for a, b, c in rows[1:-1:2]:
        even, odd = _weighted((a, cells[0]), (c, cells[2])), _weighted((b, cells[1]))
        values += [even + odd, even - odd]
    return [*values, cells[2] * rows[-1][2]]


def winograd_input_line(cells: Sequence[Scalar]) -> list[Scalar]:
    """The input transform. A point's row is the polynomial that vanishes at all the others."""
    pairs = _pairs(len(cells) - 2, cells[0].dtype)

    def vanishing(at: Sequence[float], start: int) -> Scalar:
        in_squares = np.atleast_1d(np.poly([p * p for p in at]))[::-1].tolist()
        return _weighted(*zip(in_squares, cells[start::2], strict=False))

    values = [vanishing(pairs, 0)]
    for p in pairs:
        others = [q for q in pairs if q != p]
        even, odd = vanishing(others, 2), vanishing(others, 1)
        values += [_weighted((1, even), (p, odd)), _weighted((1, even), (-p, odd))]
    return [*values, vanishing(pairs, 1)]


def winograd_output_line(values: Sequence[Scalar]) -> list[Scalar]:
    """The output transform. Result i is the sum over the points p of p^i times the value at p."""
    tile, dtype = len(values) - 2, values[0].dtype
    signed = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    parts = [plus + minus for plus, minus in signed], [plus - minus for plus, minus in signed]
    last = 1 if dtype.kind == "f" else _WHOLE_SCALES[tile][1]
    ends = {0: [(1, values[0])], tile - 1: [(last, values[-1])]}
    return [
        _weighted(
            *zip((p**i for p in _pairs(tile, dtype)), parts[i % 2], strict=True), *ends.get(i, [])
        )
        for i in range(tile)
    ]


def _is_byte(dtype: DType) -> bool:
    return dtype in (I8, U8)


class WinogradOp(TensorOp, ABC):
    input = operand_def(TensorType)
    tile = prop_def(Int)

    def check_tile(self, require: Requirements, rank: int) -> None:
        require.that(self.tile.data in WINOGRAD_PAIRS, "the tile is 2 or 4")
        require.that(rank in (1, 2), "the transform covers one or two axes")

    def on_each_axis(
        self,
        transform: Callable[[Sequence[Scalar]], list[Scalar]],
        wanted: Shape,
        read: Callable[[tuple[int, ...]], Scalar],
        cells: int | None = None,
    ) -> Scalar:
        """One element of the transformed tile. The first axis is transformed first."""

        def along(axes: int, rest: tuple[int, ...]) -> Scalar:
            if axes == 0:
                return read(rest)
            line = [along(axes - 1, (cell, *rest)) for cell in range(cells or self.tile.data + 2)]
            return choose(wanted[axes - 1], transform(line))

        return along(len(wanted), ())


@irdl_op_definition
class WinogradInputOp(WinogradOp):
    """Maps [batch, space, channels] to [batch, tiles, points, channels]. It pads as a conv does.

    Bytes become i16.
    """

    name = "nn.winograd_input"
    pads = prop_def(Dims)
    fill = prop_def(Int, default_value=Int(0))

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,), pads, tile = operands, self.pads.data, self.tile.data
        rank = len(x.shape) - 2
        self.check_tile(require, rank)
        require.that(x.dtype.kind == "f" or _is_byte(x.dtype), "it takes floats or bytes")
        fill, is_byte = self.fill.data, _is_byte(x.dtype)
        fits = lowest(x.dtype) <= fill <= highest(x.dtype) if is_byte else fill == 0
        require.that(fits, f"the padding cannot hold {fill}")
        require.that(len(pads) == 2 * rank, f"{rank} spatial axes need {2 * rank} pads")
        tiles: list[Index] = []
        for axis, size in enumerate(x.shape[1:-1]):
            results = pads[axis] + size + pads[rank + axis] - 2
            message = f"the window is larger than the padded input {listed(x.shape)}"
            require.at_most(1, results, message)
            tiles.append(index.ceil_div(results, tile))
        shape = [x.shape[0], *tiles, *[tile + 2] * rank, x.shape[-1]]
        return TensorType.of(I16 if is_byte else x.dtype, shape)

    def axis_names(self) -> list[str]:
        space = "hw"[-len(self.pads.data) // 2 :]
        return ["n", *(f"t{name}" for name in space), *(f"p{name}" for name in space), "c"]

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        rank = len(self.pads.data) // 2
        corner = [at[1 + axis] * self.tile.data - self.pads.data[axis] for axis in range(rank)]
        padding = Padding(tuple(range(1, 1 + rank)), self.fill.data)

        def read(cell: tuple[int, ...]) -> Scalar:
            space = (start + step for start, step in zip(corner, cell, strict=True))
            return operands[0].read([at[0], *space, at[-1]], padding).cast(self.type.dtype)

        return self.on_each_axis(winograd_input_line, at[1 + rank : -1], read)


@irdl_op_definition
class WinogradFilterOp(WinogradOp):
    """Maps i8 weights [..., 3, 3, filters] to i16 weights [..., points, points, filters]."""

    name = "nn.winograd_filter"

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (w,), points = operands, self.tile.data + 2
        self.check_tile(require, 2)
        require.that(w.dtype == I8, "the weights must be i8")
        require.that(w.shape[-3:-1] == (3, 3), f"{listed(w.shape)} does not end in 3, 3, filters")
        return TensorType.of(I16, [*w.shape[:-3], points, points, w.shape[-1]])

    def axis_names(self) -> list[str]:
        return [*super().axis_names()[:-3], "ph", "pw", "c"]

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        def read(cell: tuple[int, ...]) -> Scalar:
            return operands[0][(*at[:-3], *cell, at[-1])].cast(I16)

        return self.on_each_axis(
            partial(winograd_filter_line, tile=self.tile.data), at[-3:-1], read, cells=3
        )


@irdl_op_definition
class WinogradOutputOp(WinogradOp):
    """Maps [batch, tiles, points, channels] to an image whose spatial axes have these `sizes`."""

    name = "nn.winograd_output"
    sizes = prop_def(Dims)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,), sizes, tile = operands, self.sizes.data, self.tile.data
        self.check_tile(require, len(sizes))
        require.that(x.dtype.kind == "f" or x.dtype == I32, "it takes floats or i32")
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
        value = self.on_each_axis(
            winograd_output_line, within, lambda point: operands[0][(at[0], *tiles, *point, at[-1])]
        )
        if value.dtype != I32:
            return value
        inverse, power = self.integer_divisors()
        return apply("shr", _weighted((inverse, value)), power.bit_length() - 1)

    def integer_divisors(self) -> tuple[int, int]:
        """An odd divisor, as the inverse that does the same where sums wrap, and a power of two."""
        power, odd = (scale ** len(self.sizes.data) for scale in _WHOLE_SCALES[self.tile.data])
        return (pow(odd, -1, 2**32) + 2**31) % 2**32 - 2**31, power
