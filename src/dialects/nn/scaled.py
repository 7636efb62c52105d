"""Float products in int16: each row is scaled by its Euclidean norm, and rounded.

By Cauchy-Schwarz, a sum of products is at most the product of the operands' norms, and so is
every partial sum. A scaled row's norm is under `ROW_NORM`. If no column of the weights has a norm
over `COLUMN_NORM`, no sum can overflow 32 bits, whatever the input is.

A row's step, the float that one unit stands for, is stored in two more elements at the row's end.
So one kernel makes both, and it can be tiled and fused like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def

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
from nnopt.dialects.nn.quantized import ROUNDER
from nnopt.dialects.nn.windows import WindowOp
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

_INFINITE = 2.0**40
"""An infinity counts as this in the sum of squares, where every finite element is under 4."""


@irdl_op_definition
class ScaleRowsOp(TensorOp):
    """Rounds each row along the last axis to i16, pads it to an even length, and appends its step.

    A row with one infinity keeps only that element's sign, and its step is infinite. With several
    infinities or any NaN, the step is NaN.
    """

    name = "nn.scale_rows"
    input = operand_def(TensorType)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require.that(x.dtype == F32 and len(x.shape) > 0, "it takes rows of f32")
        length = x.shape[-1]
        fits = isinstance(length, int) and 1 <= length <= LONGEST_ROW
        require.that(fits, f"a row has from 1 to {LONGEST_ROW} elements, not {length}")
        return TensorType.of(_I16, (*x.shape[:-1], length + length % 2 + 2))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        length, end = x.shape[-1], self.type.shape[-1] - 2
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
        # A subnormal step has few digits. So it is rounded up, and the row is divided by just that.
        step = _real(_bits(unit * up) + 1)
        is_finite = squares < _INFINITE
        factor = 1 / apply("select", is_finite, step * down, unit)
        special = apply("select", squares < 1.5 * _INFINITE**2, Literal(F32, np.inf), np.nan)
        step_bits = _bits(apply("select", is_finite, step, special))

        result = _bits(apply("fma", normalized(padded(at[-1])), factor, ROUNDER))
        half = apply("shr", step_bits, index_value(at[-1] % 2 * 16, I32))
        return apply("select", index_value(at[-1] // end) > 0, half, result).cast(_I16)


@irdl_op_definition
class ScaledMatmulOp(TensorOp):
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
        step = steps.broadcast(at, self.type.shape)
        total, last = _scaled_sum(lambda k: x[(*row, k)], weights, matrix, at[-1], step)
        return apply("fma", total, last, bias[0][at[-1:]]) if bias else total * last


@irdl_op_definition
class ScaledConvOp(WindowOp):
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

            total, last = _scaled_sum(pixel, weights, offsets, at[-1], steps[(*offsets, at[-1])])
            return total * last

        total = reduce("add", [f"k{name}" for name in self.space_names()], weights.shape[:-3], cell)
        return total + bias[0][at[-1:]] if bias else total


def _check_operands(
    require: Requirements, x: TensorType, weights: TensorType, steps: TensorType, *bias: TensorType
) -> None:
    require.that(x.dtype == weights.dtype == _I16, "the input and the weights must be i16")
    require.that({y.dtype for y in (steps, *bias)} == {F32}, "the steps and the bias must be f32")
    message = f"the weights {listed(weights.shape)} do not suit the rows of {listed(x.shape)}"
    require.that(len(weights.shape) >= 3 and weights.shape[-1] == 2, message)
    require.that(x.shape[-1] == 2 * weights.shape[-3] + 2, message)
    require.that(all(y.shape == weights.shape[-2:-1] for y in bias), "each column needs one bias")


def _scaled_sum(
    row: Callable[[Index], Scalar], weights: Source, matrix: Shape, column: Index, step: Scalar
) -> tuple[Scalar, Scalar]:
    """Returns a sum times its column's step, and the row's step.

    In this order of multiplying, only the result itself can overflow or underflow.
    """
    pairs = weights.shape[-3]

    def term(k: Shape) -> Scalar:
        pair, within = k
        weight = weights[(*matrix, pair, column, within)]
        return row(2 * pair + within).cast(I32) * weight.cast(I32)

    total = reduce("add", ["k", "pair"], (pairs, 2), term)
    low, high = row(2 * pairs).cast(_U16).cast(I32), row(2 * pairs + 1).cast(I32)
    return total.cast(F32) * step, _real(apply("or", low, apply("shl", high, 16)))


def _clamped(x: Scalar, low: float, high: float) -> Scalar:
    return apply("min", apply("max", x, low), high)


def _bits(x: Scalar) -> Scalar:
    return apply("bitcast", x, dtype=I32)


def _real(bits: Scalar) -> Scalar:
    return apply("bitcast", bits, dtype=F32)
