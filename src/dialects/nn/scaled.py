"""Float products in int16: each row is scaled by its Euclidean norm, and rounded.

By Cauchy-Schwarz, a sum of products is at most the product of the operands' norms, and so is
every partial sum. A scaled row's norm is under `ROW_NORM`. If no column of the weights has a norm
over `COLUMN_NORM`, no sum can overflow 32 bits, whatever the input is.

A row's step, the float that one unit stands for, is stored in two more elements at the row's end.
So one kernel makes both, and it can be tiled and fused like any other.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def

from nnopt.dialects.dtypes import BY_NAME, F32, I32
from nnopt.dialects.formula import (
    Literal,
    Scalar,
    Source,
    apply,
    broadcast_indices,
    index_value,
    padded_row,
    reduce,
)
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.nn.quantized import ROUNDER, ROUNDER_BITS
from nnopt.dialects.nn.windows import WindowOp
from nnopt.dialects.parameters import Flag
from nnopt.dialects.syntax import listed

_I16, _U16 = BY_NAME["i16"], BY_NAME["ui16"]

ROW_NORM = 2**15 - 1
"""With this norm, no element can exceed an i16 either, so the largest one need not be found."""
COLUMN_NORM = 2**16

LONGEST_ROW = 2**14
_UNROUNDED_NORM = 32_650
"""A row is scaled to this norm, which leaves room for every rounding.

For n <= 2^14 elements, the float32 sum of squares is too small by a factor of at most n / 2^24 in
any order, and the norm by half that. With the few other float operations, that adds under 17.
Rounding moves each element by at most 1/2, and so the norm by at most sqrt(n) / 2 = 64.
"""

CROSSED_LIMIT = 2**14 - 1
"""Two elements of this size still sum to an i16."""
RUN = 16
"""`crossed_matmul` takes a row in blocks of four runs, each of this many elements."""

_INFINITE = 2.0**40
"""An infinity counts as this in the sum of squares, where every finite element is under 4."""


@irdl_op_definition
class ScaleRowsOp(TensorOp):
    """Rounds each row along the last axis to i16, pads it to an even length, and appends its step.

    A row with one infinity keeps only that element's sign, and its step is infinite. With several
    infinities or any NaN, the step is NaN.

    A `crossed` row also suits `crossed_matmul`: no element exceeds `CROSSED_LIMIT`, and the row's
    correction comes before its step.
    """

    name = "nn.scale_rows"
    input = operand_def(TensorType)
    crossed = prop_def(Flag, default_value=Flag(False))

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require.that(x.dtype == F32 and len(x.shape) > 0, "it takes rows of f32")
        length = x.shape[-1]
        fits = isinstance(length, int) and 1 <= length <= LONGEST_ROW
        require.that(fits, f"a row has from 1 to {LONGEST_ROW} elements, not {length}")
        require.that(not self.crossed.data or length % (4 * RUN) == 0, "it must be whole blocks")
        return TensorType.of(_I16, (*x.shape[:-1], length + length % 2 + 2 + 2 * self.crossed.data))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        length, end = x.shape[-1], x.shape[-1] + x.shape[-1] % 2
        row, padded = padded_row(length, lambda j: x[(*at[:-1], j)])

        def over_row(function: str, term: Callable[[Scalar], Scalar]) -> Scalar:
            return reduce(function, ["k"], (length,), lambda k: term(row(k[0])))

        # A power of two brings the largest element near 1, so no square overflows or vanishes.
        largest = over_row("max", lambda value: _bits(abs(value)))
        exponent = _clamped(apply("shr", largest, 23), 1, 253)
        exponent = apply("select", apply("eq", largest, 0), 127, exponent)
        down, up = (_real(apply("shl", power, 23)) for power in (254 - exponent, exponent))

        def normalized(value: Scalar) -> Scalar:
            return _clamped(value * down, -_INFINITE, _INFINITE)

        squares = over_row("add", lambda value: normalized(value) ** 2)
        unit = apply("sqrt", apply("max", squares, 2.0**-48)) * (1 / _UNROUNDED_NORM)
        if self.crossed.data:  # The margin is for the roundings of `factor`.
            unit = apply("max", normalized(_real(largest)) * (1 / (CROSSED_LIMIT - 1)), unit)
        # A subnormal step has few digits. So it is rounded up, and the row is divided by just that.
        step = _real(_bits(unit * up) + 1)
        is_finite = squares < _INFINITE
        factor = 1 / apply("select", is_finite, step * down, unit)
        special = apply("select", squares < 1.5 * _INFINITE**2, Literal(F32, np.inf), np.nan)
        word = _bits(apply("select", is_finite, step, special))

        def rounded(value: Scalar) -> Scalar:
            return _bits(apply("fma", normalized(value), factor, ROUNDER)) - ROUNDER_BITS

        def crossing(k: Shape) -> Scalar:
            third, fourth = (rounded(row((4 * k[0] + run) * RUN + k[1])) for run in (2, 3))
            return third * fourth

        if self.crossed.data:
            correction = reduce("add", ["block", "k"], (length // (4 * RUN), RUN), crossing)
            word = apply("select", index_value(at[-1] % 4) < 2, correction, word)
        half = apply("shr", word, index_value(at[-1] % 2 * 16, I32))
        is_tail = index_value(at[-1] // end) > 0
        return apply("select", is_tail, half, rounded(padded(at[-1]))).cast(_I16)


class ScaledProductOp(TensorOp, ABC):
    """Multiplies scaled rows by i16 weights, and gives floats."""

    input = operand_def(TensorType)
    weights = operand_def(TensorType)


@irdl_op_definition
class ScaledMatmulOp(ScaledProductOp):
    """Multiplies scaled rows by i16 weights, and then by the columns' steps and by the row's.

    The weights end in pairs along the sum, columns, and the two of a pair. The axes before those
    broadcast, as in `matmul`, and `steps` broadcasts to the result.
    """

    name = "nn.scaled_matmul"
    input = operand_def(TensorType)
    weights = operand_def(TensorType)
    steps = operand_def(TensorType)
    bias = opt_operand_def(TensorType)

    def axis_names(self) -> list[str]:
        return [*super().axis_names()[:-2], "m", "n"]

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, weights, steps, *_ = operands
        require.that(len(x.shape) >= 2, "the input must have rows")
        _check_operands(require, *operands)
        batch = require.broadcast(x.shape[:-2], weights.shape[:-3])
        shape = (*batch, x.shape[-2], weights.shape[-2])
        require.broadcasts_to(steps.shape, shape)
        return TensorType.of(F32, shape)

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        x, weights, steps, *bias = operands

        def batch(shape: Shape) -> Shape:
            axes = slice(len(at) - 2 - len(shape), -2)
            return broadcast_indices(at[axes], shape, self.type.shape[axes])

        row, matrix = (*batch(x.shape[:-2]), at[-2]), batch(weights.shape[:-3])
        total = _integer_sum(lambda k: x[(*row, k)], weights, matrix, at[-1])
        # With the row's step last, only the result itself can overflow or underflow.
        total = total * steps.broadcast(at, self.type.shape)
        step = _real(_word(lambda k: x[(*row, k)], x.shape[-1] - 2))
        return apply("fma", total, step, bias[0][at[-1:]]) if bias else total * step


@irdl_op_definition
class ScaledConvOp(WindowOp, ScaledProductOp):
    """Convolves a channels-last image whose pixels are scaled rows.

    Each cell of the window is a `scaled_matmul` of its own, and these are added as floats. So a
    pixel reaches only the results that see it. The window's axes lead both weights and steps.
    """

    name = "nn.scaled_conv"
    input = operand_def(TensorType)
    weights = operand_def(TensorType)
    steps = operand_def(TensorType)
    bias = opt_operand_def(TensorType)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, weights, steps, *_ = operands
        require.that(self.channels_last.data, "the image must be channels-last")
        space = self.output_space(require, x.shape, weights.shape[:-3])
        _check_operands(require, *operands)
        wanted = (*weights.shape[:-3], weights.shape[-2])
        require.that(steps.shape == wanted, f"the steps must have the shape {listed(wanted)}")
        return TensorType.of(F32, (x.shape[0], *space, weights.shape[-2]))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        x, weights, steps, *bias = operands

        def cell(offsets: Shape) -> Scalar:
            def pixel(k: Index) -> Scalar:
                return self.tap(x, at, k, offsets, 0)

            total = _integer_sum(pixel, weights, offsets, at[-1]) * steps[(*offsets, at[-1])]
            return total * _real(_word(pixel, x.shape[-1] - 2))

        total = reduce("add", [f"k{name}" for name in self.space_names()], weights.shape[:-3], cell)
        return total + bias[0][at[-1:]] if bias else total


@irdl_op_definition
class CrossedMatmulOp(ScaledProductOp):
    """A `scaled_matmul` with three quarters of the multiplications, by Winograd's inner product:

        x0 * w0 + x1 * w1  =  (x0 + w1) * (w0 + x1) - x0 * x1 - w0 * w1

    This is exact in integers, and the last two terms are summed once for each row and column, as
    their corrections. It pays where additions have ports of their own, and most if half of the
    products stay plain. So in each block, only the third run is crossed with the fourth.

    The weights are blocks, pairs within a run, the first three runs, columns and 2. `partners` is
    the fourth run.
    """

    name = "nn.crossed_matmul"
    input = operand_def(TensorType)
    weights = operand_def(TensorType)
    partners = operand_def(TensorType)
    corrections = operand_def(TensorType)
    steps = operand_def(TensorType)
    bias = opt_operand_def(TensorType)

    def axis_names(self) -> list[str]:
        return [*super().axis_names()[:-1], "n"]

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, _, _, corrections, *floats = operands
        require.that(len(x.shape) > 0 and len(corrections.shape) == 1, "it takes rows and columns")
        blocks, (columns,) = (x.shape[-1] - 4) // (4 * RUN), corrections.shape
        wanted = [
            TensorType.of(_I16, (*x.shape[:-1], 4 * RUN * blocks + 4)),
            TensorType.of(_I16, (blocks, RUN // 2, 3, columns, 2)),
            TensorType.of(_I16, (blocks, RUN // 2, columns, 2)),
            TensorType.of(I32, (columns,)),
            *(TensorType.of(F32, (columns,)) for _ in floats),
        ]
        for given, expected in zip(operands, wanted, strict=True):
            require.that(given == expected, f"expected {expected.data}, not {given.data}")
        return TensorType.of(F32, (*x.shape[:-1], columns))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        x, weights, partners, corrections, steps, *bias = operands
        *row, column = at

        def term(k: Shape) -> Scalar:
            block, pair, run, within = k
            x0, x1 = (x[(*row, (4 * block + n) * RUN + 2 * pair + within)] for n in (run, 3))
            w0, w1 = (
                weights[block, pair, run, column, within],
                partners[block, pair, column, within],
            )
            is_crossed = index_value(run // 2, _I16)
            return (x0 + w1 * is_crossed).cast(I32) * (w0 + x1 * is_crossed).cast(I32)

        total = reduce("add", ["block", "k", "run", "pair"], (*weights.shape[:3], 2), term)
        correction, step = (_word(lambda k: x[(*row, k)], x.shape[-1] - n) for n in (4, 2))
        total = (total - correction - corrections[(column,)]).cast(F32) * steps[(column,)]
        return apply("fma", total, _real(step), bias[0][(column,)]) if bias else total * _real(step)


def _check_operands(
    require: Requirements, x: TensorType, weights: TensorType, steps: TensorType, *bias: TensorType
) -> None:
    require.that(x.dtype == weights.dtype == _I16, "the input and the weights must be i16")
    require.that({y.dtype for y in (steps, *bias)} == {F32}, "the steps and the bias must be f32")
    message = f"the weights {listed(weights.shape)} do not suit the rows of {listed(x.shape)}"
    require.that(len(weights.shape) >= 3 and weights.shape[-1] == 2, message)
    require.that(x.shape[-1] - 2 * weights.shape[-3] in (2, 4), message)
    require.that(all(y.shape == weights.shape[-2:-1] for y in bias), "each column needs one bias")


def _integer_sum(
    row: Callable[[Index], Scalar], weights: Source, matrix: Shape, column: Index
) -> Scalar:
    def term(k: Shape) -> Scalar:
        pair, within = k
        return row(2 * pair + within).cast(I32) * weights[(*matrix, pair, column, within)].cast(I32)

    return reduce("add", ["k", "pair"], (weights.shape[-3], 2), term).cast(F32)


def _word(row: Callable[[Index], Scalar], start: Index) -> Scalar:
    low, high = row(start).cast(_U16).cast(I32), row(start + 1).cast(I32)
    return apply("or", low, apply("shl", high, 16))


def _clamped(x: Scalar, low: float, high: float) -> Scalar:
    return apply("min", apply("max", x, low), high)


def _bits(x: Scalar) -> Scalar:
    return apply("bitcast", x, dtype=I32)


def _real(bits: Scalar) -> Scalar:
    return apply("bitcast", bits, dtype=F32)
