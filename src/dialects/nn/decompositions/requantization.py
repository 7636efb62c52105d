"""Building integer layers: from real scales to multipliers, shifts and tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import numpy.typing as npt

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, F64, I32, I64, U8, Array, DType, highest
from nnopt.dialects.nn.builder import Tensor, build, constant, maximum, minimum


class Rounding(Enum):
    """Says how sums are scaled and rounded to quantized values. See `nn.requantize`."""

    FLOAT = auto()
    FIXED_POINT = auto()
    LITERT = auto()


@dataclass(frozen=True, eq=False)
class PerAxisQuantParams:
    """Vectors of scales and zero points: one entry, or one for each position on `axis`."""

    scale: Array
    zero_point: Array
    axis: int


@dataclass(frozen=True)
class QuantizedTensor:
    """A tensor of quantized values that all have one scale and zero point."""

    tensor: Tensor
    qparams: QuantParams

    def centred(self, factor: int = 1) -> Tensor:
        return build(nn.CentreOp, self.tensor, zero_point=self.qparams.zero_point, factor=factor)


def quantize(x: Tensor, qparams: QuantParams) -> Tensor:
    return build(nn.QuantizeOp, x, *_operands(qparams))


def dequantize(x: Tensor, qparams: QuantParams) -> Tensor:
    return build(nn.DequantizeOp, x, *_operands(qparams))


def _operands(qparams: QuantParams) -> tuple[Tensor, Tensor]:
    return constant(qparams.scale, F32), constant(qparams.zero_point, qparams.dtype)


def fixed_point(multiplier: npt.ArrayLike) -> tuple[Array, Array]:
    """Integers of 31 bits and shifts, such that `multiplier` is about `integer / 2**shift`."""
    real = np.clip(np.asarray(multiplier, F64), -(2.0**29), 2.0**29)
    shift = np.where(real == 0, nn.MAX_SHIFT, np.minimum(31 - np.frexp(real)[1], nn.MAX_SHIFT))
    integer = np.floor(np.ldexp(real, shift) + 0.5)
    carried = integer == 2.0**31
    return np.where(carried, 2.0**30, integer).astype(I32), np.asarray(shift - carried, I32)


def requantize(
    sums: Tensor,
    multiplier: npt.ArrayLike,
    qparams: QuantParams,
    rounding: Rounding = Rounding.FLOAT,
    limits: tuple[int, int] | None = None,
) -> Tensor:
    """Round `sums * multiplier` steps to quantized values. The multiplier broadcasts."""
    least_shift = 1
    if rounding == Rounding.FLOAT:
        operands = [constant(multiplier, F32, "multiplier")]
    else:
        integer, shift = fixed_point(multiplier)
        operands = [constant(integer, name="multiplier"), constant(shift, name="shift")]
        if (shift >= nn.HIGH_WORD_SHIFT).all():
            least_shift = nn.HIGH_WORD_SHIFT
    return build_requantize(
        sums, operands, qparams, limits, least_shift, rounding == Rounding.LITERT
    )


def build_requantize(
    sums: Tensor,
    operands: Sequence[Tensor],
    qparams: QuantParams,
    limits: tuple[int, int] | None,
    least_shift: int,
    double_rounding: bool,
) -> Tensor:
    """`operands` are a float multiplier, or an integer one and its shift."""
    low, high = limits or qparams.limits
    return build(
        nn.RequantizeOp,
        sums,
        *operands,
        to=qparams.dtype,
        scale=qparams.scale,
        zero_point=qparams.zero_point,
        low=low,
        high=high,
        least_shift=least_shift,
        double_rounding=double_rounding,
    )


def every_byte(dtype: DType) -> Array:
    """List the values of an 8-bit type, in the order of a lookup table's entries."""
    return np.arange(256, dtype=U8).view(dtype)


def lookup(x: Tensor, table: Array, qparams: QuantParams) -> Tensor:
    """Look bytes up in `table`, which holds the quantized result for `every_byte`."""
    entries = constant(table, qparams.dtype, "table")
    return build(nn.LookupOp, x, entries, scale=qparams.scale, zero_point=qparams.zero_point)


LONG_SOFTMAX = 1 << 14
"""The sum of this many exponentials leaves 16 bits for each in 32."""


def integer_softmax(x: Tensor, scale: float, axis: int) -> tuple[Tensor, float]:
    """Return the softmax of 8-bit quantized values as integers, and the scale of those.

    A table gives the exponential of each value's distance from the largest. All stays in 32 bits,
    except the sum along an axis of dynamic length.
    """
    length = x.shape[axis]
    terms, sum_dtype = (length, I32) if isinstance(length, int) else (LONG_SOFTMAX, I64)
    bits = 30 - math.ceil(math.log2(max(terms, 2)))
    distances = x.reduce("max", [axis]) - x  # It wraps to the right bits.
    table = np.rint(np.exp(-scale * np.arange(256)) * 2.0**bits)
    powers = lookup(distances, table, QuantParams(2.0**-bits, 0, I32))
    total = powers.cast(sum_dtype).reduce("sum", [axis])
    # Half of the bits go to the quotient, and half stay in the divisor.
    spare = 30 - bits
    dropped = max(bits - 15, 0)
    divisor = maximum(total >> dropped, 1)
    if sum_dtype != I32:
        divisor = minimum(divisor, highest(I32)).cast(I32)
    return (powers << spare) / divisor, 2.0 ** -(spare + dropped)
