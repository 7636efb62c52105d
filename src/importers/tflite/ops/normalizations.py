"""Softmax and the other normalizations of quantized values, in TFLite's fixed point."""

from __future__ import annotations

import math

import numpy as np

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import index, nn
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import F32, F64, I32, I64, U8, DType, highest
from nnopt.dialects.nn.builder import Tensor, maximum, minimum, where
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor
from nnopt.importers.tflite.fixed_point import (
    ONE,
    SUMS,
    fixed_function,
    has_scale,
    multiplied,
    reciprocal,
    reciprocal_root,
    rounded_shift,
    saturated,
    scaled,
    tabulated,
)
from nnopt.importers.tflite.interpolation import interpolated
from nnopt.importers.tflite.registry import TFLiteNode, in_integers

_EXPONENT_BITS, _TOTAL_BITS, _LOG_BITS = 5, 12, 4
"""The whole bits of an exponent, of the sum of the exponentials, and of a `LOG_SOFTMAX`."""

_INT16_EXPONENTS = 10.0
"""The table of an int16 softmax reaches this far below zero."""


def _distances(x: QuantizedTensor) -> QuantizedTensor:
    """Measure how far each byte is below the largest in its row. It wraps to the right bits."""
    distances = (x.tensor.reduce("max", [-1]) - x.tensor).bitcast(U8)
    return QuantizedTensor(distances, QuantParams(x.qparams.scale, 0, U8))


def _exponents(distances: QuantizedTensor, beta: float) -> tuple[Tensor, Tensor]:
    """Scale the negated distances to Q5, and tell which are near enough to count."""
    fraction = 31 - _EXPONENT_BITS
    multiplier = min(beta * distances.qparams.scale * 2.0**fraction, highest(I32))
    reach = math.floor(math.ldexp(2**_EXPONENT_BITS - 1, fraction - math.frexp(multiplier)[1]))
    steps, reach = distances.centred(), min(reach, 0xFF)
    return scaled(-minimum(steps, reach), multiplier), steps <= reach


def _powers(distances: QuantizedTensor, beta: float) -> tuple[Tensor, Tensor]:
    """Return the exponentials in Q0, and their sum in Q12, which saturates."""

    def power(distances: QuantizedTensor) -> Tensor:
        exponents, counts = _exponents(distances, beta)
        return where(counts, fixed_function("exp", exponents, _EXPONENT_BITS), 0)

    powers = tabulated(distances, power, SUMS)
    terms = ((powers >> _TOTAL_BITS - 1) + 1) >> 1
    if _is_short(powers):
        return powers, terms.reduce("sum", [-1])
    return powers, minimum(terms.cast(I64).reduce("sum", [-1]), highest(I32)).cast(I32)


def _is_short(x: Tensor) -> bool:
    return index.at_most(x.shape[-1], (1 << _TOTAL_BITS) - 1)


@in_integers("SOFTMAX")
def softmax(node: TFLiteNode, x: QuantizedTensor, *, beta: float) -> Tensor | None:
    """A sum that saturates leaves every 8-bit result at 0, as it should."""
    qparams, bits = node.qparams, 8 * node.qparams.dtype.itemsize
    if not 0 <= beta < math.inf:
        return None
    if x.tensor.dtype == I16:
        is_usual = qparams.dtype == I16 and has_scale(qparams, 1 / (ONE + 1), 0)
        return _int16_softmax(x, beta, F32 if node.is_micro else F64) if is_usual else None
    is_usual = has_scale(qparams, 2.0**-bits, qparams.limits[0])
    if not is_usual or (bits > 8 and not _is_short(x.tensor)):
        return None
    powers, total = _powers(_distances(x), beta)
    inverse, headroom = reciprocal(total)
    shift = (nn.MAX_SHIFT + _TOTAL_BITS - 1 - bits) - headroom
    if not index.at_most(x.tensor.shape[-1], (2 << bits) - 1):
        inverse, shift = where(shift > nn.MAX_SHIFT, 0, inverse), minimum(shift, nn.MAX_SHIFT)
    return multiplied(powers, inverse, shift, qparams, least_shift=nn.MAX_SHIFT - bits)


def _int16_softmax(x: QuantizedTensor, beta: float, real: DType) -> Tensor | None:
    """One table gives the exponentials, and another the reciprocal of their normalized sum."""
    multiplier = x.qparams.scale * beta / (_INT16_EXPONENTS / 0xFFFF)
    if multiplier >= ONE or not index.at_most(x.tensor.shape[-1], 1 << 16):
        return None
    distances = x.tensor.cast(I32) - x.tensor.reduce("max", [-1]).cast(I32)
    exponents = saturated(scaled(distances, multiplier) + ONE)
    powers = interpolated(exponents, lambda x: np.exp(x.astype(F64)), -_INT16_EXPONENTS, 0, real)
    total = powers.reduce("sum", [-1])
    headroom = fixed_function("headroom", total)
    normalized = (((total << headroom) >> 13) + 1) >> 1
    inverse = interpolated(saturated(normalized - (3 << 15)), lambda x: 1 / (1 + x), 0, 1, real)
    shares = (((powers * inverse) >> 29 - headroom) + 1) >> 1
    return minimum(maximum(shares, 0), ONE).cast(I16)


@in_integers("LOG_SOFTMAX")
def log_softmax(node: TFLiteNode, x: QuantizedTensor) -> Tensor | None:
    qparams = node.qparams
    is_usual = x.tensor.dtype == qparams.dtype and qparams.dtype.itemsize == 1
    is_usual &= has_scale(qparams, 2.0**-_LOG_BITS, qparams.limits[1])
    if not (is_usual and _is_short(x.tensor)):
        return None
    distances, bits = _distances(x), 31 - _EXPONENT_BITS - _LOG_BITS

    def exponent(distances: QuantizedTensor) -> Tensor:
        """Results saturate from -16 down, so stopping there keeps the difference in range."""
        exponents, counts = _exponents(distances, 1)
        return where(counts, maximum(exponents, -(1 << 30)), -(1 << 30))

    logarithm = fixed_function("log", _powers(distances, 1)[1], _TOTAL_BITS)
    steps = rounded_shift(tabulated(distances, exponent, SUMS) - logarithm, bits)
    return saturated(steps + qparams.zero_point, qparams.dtype).cast(qparams.dtype)


@in_integers("L2_NORMALIZATION")
def l2_normalization(node: TFLiteNode, x: QuantizedTensor) -> Tensor | None:
    is_usual = x.tensor.dtype == node.qparams.dtype == I8 and has_scale(node.qparams, 2.0**-7, 0)
    if not is_usual or node.activation != "NONE" or not index.at_most(x.tensor.shape[-1], ONE):
        return None
    steps = x.centred()
    multiplier, shift = reciprocal_root((steps * steps).reduce("sum", [-1]))
    return multiplied(x.centred(), multiplier, shift - 7, node.qparams)
