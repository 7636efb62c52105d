"""The steps that TFLite's integer kernels are made of, rounded as they are there."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.dots import I16
from nnopt.dialects.dtypes import F64, I32, I64, Array, DType, highest, lowest
from nnopt.dialects.nn.builder import Tensor, build, constant, maximum, minimum, where
from nnopt.dialects.nn.decompositions.requantization import (
    QuantizedTensor,
    Rounding,
    build_requantize,
    every_byte,
    fixed_point,
    lookup,
    requantize,
)
from nnopt.dialects.nn.known_values import KnownValues
from nnopt.errors import UnsupportedError
from nnopt.importers.tflite.registry import BOUNDS, TFLiteNode

SUMS = QuantParams(1.0, 0, I32)

ONE = (1 << 15) - 1
"""The largest int16, which stands in for 1 where there are 15 bits of fraction."""

_SCALE_TOLERANCE = 1e-3

_ROOT_SHIFT = 42
"""This is the shift of a reciprocal root whose argument needed no normalizing."""


def has_scale(qparams: QuantParams, scale: float, zero_point: int) -> bool:
    """Some kernels give their results one scale, whatever the file states."""
    is_near = math.isclose(qparams.scale, scale, rel_tol=_SCALE_TOLERANCE)
    return is_near and qparams.zero_point == zero_point


def limits(qparams: QuantParams, activation: str) -> tuple[int, int]:
    """Return the range of quantized values that an activation allows."""
    low, high = qparams.limits
    if activation == "NONE":
        return low, high
    if activation not in BOUNDS:
        raise UnsupportedError(f"the activation {activation} cannot be fused when quantized")

    def quantize(bound: float) -> int:
        steps = min(abs(single(bound / qparams.scale)), high - low)
        return min(max(qparams.zero_point + int(math.copysign(steps + 0.5, bound)), low), high)

    return quantize(BOUNDS[activation][0]), quantize(BOUNDS[activation][1])


def single(number: float) -> float:
    """Round to float32, in which some kernels work out their multipliers."""
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def nearest(reals: Array) -> Array:
    """Round halves away from zero."""
    return np.asarray(np.copysign(np.floor(np.abs(reals.astype(F64)) + 0.5), reals))


def scaled(sums: Tensor, multiplier: npt.ArrayLike) -> Tensor:
    return requantize(sums, multiplier, SUMS, Rounding.LITERT)


def requantized(
    node: TFLiteNode, sums: Tensor, multiplier: npt.ArrayLike, rounding: Rounding = Rounding.LITERT
) -> Tensor:
    """Requantize sums to the node's result, and apply its fused activation."""
    return requantize(
        sums, multiplier, node.qparams, rounding, limits(node.qparams, node.activation)
    )


def clamped(node: TFLiteNode, x: Tensor) -> Tensor:
    """Apply the node's activation to values that are already quantized like its result."""
    (low, high), (least, most) = limits(node.qparams, node.activation), node.qparams.limits
    x = maximum(x, low) if low > least else x
    return minimum(x, high) if high < most else x


def rescaled(node: TFLiteNode, x: QuantizedTensor) -> Tensor:
    """Requantize `x` to the scale and zero point of the node's result."""
    if x.qparams == node.qparams:
        return clamped(node, x.tensor)
    return requantized(node, x.centred(), x.qparams.scale / node.qparams.scale)


def multiplied(
    x: Tensor,
    multiplier: Tensor,
    shift: Tensor,
    qparams: QuantParams = SUMS,
    bounds: tuple[int, int] | None = None,
    least_shift: int = 1,
) -> Tensor:
    """Requantize by `multiplier / 2**shift`, which may be found at run time."""
    return build_requantize(
        x, (multiplier, shift), qparams, bounds, least_shift, double_rounding=True
    )


def shortened(multiplier: npt.ArrayLike) -> Array:
    """Keep 15 bits of a multiplier, as the kernels with sums of 64 bits do."""
    integer, shift = fixed_point(multiplier)
    return np.asarray(
        np.ldexp(np.minimum((integer.astype(I64) + (1 << 15)) >> 16, ONE), 16 - shift)
    )


def requantized_once(
    sums: Tensor, multiplier: npt.ArrayLike, qparams: QuantParams, bounds: tuple[int, int]
) -> Tensor:
    """Requantize with one rounding, in which halves go up. The sums may be i64 of up to 47 bits."""
    if sums.dtype == I32:
        return requantize(sums, multiplier, qparams, Rounding.FIXED_POINT, bounds)
    integer, shift = (x.astype(I64) for x in fixed_point(np.minimum(multiplier, 2.0**13)))
    product = sums * constant(integer >> 16, name="multiplier")
    if (low := integer & 0xFFFF).any():
        product += sums * constant(low, name="multiplier") >> 16
    steps = ((product >> constant(shift - 17, name="shift")) + 1) >> 1
    return minimum(maximum(steps + qparams.zero_point, bounds[0]), bounds[1]).cast(qparams.dtype)


def saturated(x: Tensor, dtype: DType = I16) -> Tensor:
    """Clamp to the range of a narrower type."""
    return minimum(maximum(x, lowest(dtype)), highest(dtype))


def rounded_shift(x: Tensor, bits: int) -> Tensor:
    """Shift right, rounding halves away from zero."""
    return (x + (x >> 8 * x.dtype.itemsize - 1) + (1 << bits - 1)) >> bits


def fixed_function(name: str, x: Tensor, whole_bits: int = 0) -> Tensor:
    return build(nn.FixedPointOp, x, function=name, whole_bits=whole_bits)


def reciprocal(x: Tensor) -> tuple[Tensor, Tensor]:
    """For positive i32, return `inverse` and `headroom`: 1 / x is inverse / 2**(61 - headroom)."""
    headroom = fixed_function("headroom", x)
    return fixed_function("reciprocal", ((x << headroom) - (1 << 30)) * 2), headroom


def reciprocal_root(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the multiplier and shift that stand for 1 / sqrt(x). Below 1, `x` counts as 1."""
    pairs = (fixed_function("headroom", x) >> 1) - 1
    normalized = where(pairs < 0, x >> 2, x << 2 * pairs)
    root, shift = fixed_function("rsqrt", normalized >> 1, 3), _ROOT_SHIFT - pairs
    multiplier = root << maximum(31 - shift, 0)
    return where(x > 1, multiplier, highest(I32)), maximum(shift, 31)


def tabulated(
    x: QuantizedTensor, function: Callable[[QuantizedTensor], Tensor], qparams: QuantParams
) -> Tensor:
    """Apply a function to every byte now, and look `x` up in the results."""
    results = function(QuantizedTensor(constant(every_byte(x.tensor.dtype)), x.qparams))
    table = KnownValues()[results.value]
    assert table is not None
    return lookup(x.tensor, table, qparams)
