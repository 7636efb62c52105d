"""Moving between a float32 and its bits, and rounding by addition."""

from __future__ import annotations

import numpy as np

from nnopt.dialects.dtypes import F32, I32
from nnopt.dialects.formula import Literal, Operand, Scalar, apply

ROUNDER = 1.5 * 2**23
"""Adding this to a float32 leaves the nearest integer in the lowest bits."""

BIAS = 127
FRACTION_BITS = 23

LN2_HIGH = 0.693359375
"""This part of ln 2 has so few bits that its product with any exponent is exact."""


def bits_of(x: Scalar) -> Scalar:
    return apply("bitcast", x, dtype=I32)


def constant_bits(number: float) -> int:
    return int(np.float32(number).view(I32))


def from_bits(bits: Scalar) -> Scalar:
    return apply("bitcast", bits, dtype=F32)


def exponent_field(rounded: Scalar) -> Scalar:
    """Moves the integer that `ROUNDER` left in the lowest bits to where a float's exponent is."""
    return apply("shl", bits_of(rounded), FRACTION_BITS)


def select(condition: Scalar, a: Operand, b: Operand) -> Scalar:
    """Like the primitive, but two plain numbers are taken as float32."""
    if not isinstance(a, Scalar) and not isinstance(b, Scalar):
        b = Literal(F32, b)
    return apply("select", condition, a, b)


def clamp(x: Scalar, low: float, high: float) -> Scalar:
    """NaN passes through."""
    return apply("min", apply("max", x, low), high)
