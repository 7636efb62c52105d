"""float32 log, log1p, pow and the inverse hyperbolic functions."""

from __future__ import annotations

import math

from nnopt.dialects.dtypes import F32, F64, I64
from nnopt.dialects.formula import Scalar, apply, polynomial
from nnopt.lowering.math.bits import (
    FRACTION_BITS,
    LN2_HIGH,
    bits_of,
    clamp,
    constant_bits,
    from_bits,
    select,
)

_LOG1P = (
    *(-0.499999881, 0.333333254, -0.250016004, 0.20002, -0.166087627),
    *(0.14181219, -0.132446885, 0.129084989, -0.0762286186),
)
_LOG2 = (
    *(2.88539008179016, 0.961796673257098, 0.577083599931113),
    *(0.411671873247384, 0.340745025722599),
)
_EXP2 = (
    *(1.0, 0.693147202855971, 0.240226479137197, 0.0555033246990285),
    *(0.00961843734545774, 0.00133988747736106, 0.000153533654805982),
)

_LARGE = 2.0**13
"""Beyond it, 1 is lost beside a square."""


def _exponent(x: Scalar) -> Scalar:
    """The integer e for which x / 2^e lies between the roots of 1/2 and 2, for a normal x."""
    return apply("shr", bits_of(x) - constant_bits(math.sqrt(0.5)), FRACTION_BITS)


def _scaled_down(x: Scalar, exponent: Scalar) -> Scalar:
    return from_bits(bits_of(x) - apply("shl", exponent, FRACTION_BITS))


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns e and m, both as floats, such that a positive x is 2^e m and m is near 1."""
    is_subnormal = x < 2.0**-126
    normal = select(is_subnormal, x * 2.0**FRACTION_BITS, x)
    exponent = _exponent(normal)
    e = exponent.cast(F32)
    return select(is_subnormal, e - FRACTION_BITS, e), _scaled_down(normal, exponent)


def _joined(e: Scalar, f: Scalar) -> Scalar:
    """log(2^e (1 + f)), with the small terms added first."""
    small = apply("fma", f * f, polynomial(f, _LOG1P), e * (math.log(2) - LN2_HIGH))
    return apply("fma", e, LN2_HIGH, f + small)


def _with_special_values(x: Scalar, pole: float, result: Scalar) -> Scalar:
    """A logarithm is minus infinity at its pole and NaN below, and keeps infinity and NaN."""
    below = select(apply("eq", x, pole), -math.inf, math.nan)
    return select(x > pole, select(x < math.inf, result, x), below)


def log(x: Scalar) -> Scalar:
    e, m = _split(x)
    return _with_special_values(x, 0.0, _joined(e, m - 1))


def _finite_log1p(x: Scalar, doubled: Scalar | None = None) -> Scalar:
    """Only the exponent is taken from 1 + x, since that sum has lost the last digits of x.

    Where `doubled` holds, this is log(2 (1 + x)).
    """
    exponent = _exponent(1 + x)
    # 2^-e itself may be subnormal, so four times it is made from the bits.
    power = from_bits(constant_bits(4.0) - apply("shl", exponent, FRACTION_BITS))
    f, e = _scaled_down(x, exponent) + apply("fma", power, 0.25, -1.0), exponent.cast(F32)
    return _joined(e if doubled is None else select(doubled, e + 1, e), f)


def log1p(x: Scalar) -> Scalar:
    return _with_special_values(x, -1.0, apply("copysign", _finite_log1p(x), x))


def _area(size: Scalar, near: Scalar) -> Scalar:
    """log(1 + near), or log(2 size) where the squares in `near` might overflow."""
    is_large = size > _LARGE
    return select(size < math.inf, _finite_log1p(select(is_large, size - 1, near), is_large), size)


def asinh(x: Scalar) -> Scalar:
    size, square = abs(x), x * x
    return apply("copysign", _area(size, size + square / (1 + apply("sqrt", 1 + square))), x)


def acosh(x: Scalar) -> Scalar:
    t = x - 1
    return select(x < 1, math.nan, _area(x, t + apply("sqrt", apply("fma", t, t, t + t))))


def atanh(x: Scalar) -> Scalar:
    size = abs(x)
    edge = select(apply("eq", size, 1), math.inf, math.nan)
    inside = 0.5 * _finite_log1p((size + size) / (1 - size))
    return apply("copysign", select(size < 1, inside, edge), x)


def power(x: Scalar, y: Scalar) -> Scalar:
    """C's `pow`. The cases that depend on `y` alone cost nothing where it is a constant."""
    size = abs(x)
    is_whole = apply("eq", apply("floor", y), y)
    is_odd = apply("and", is_whole, apply("floor", y * 0.5) < y * 0.5)
    # A finite y keeps 0 times infinity out of the product, and is still large enough to saturate.
    result = _positive_power(size, clamp(y, -1e30, 1e30))

    is_ordinary = apply("and", size > 0, size < math.inf)
    limit = select(y < 0, select(size > 0, 0.0, math.inf), size)
    is_number = apply("and", apply("eq", x, x), apply("eq", y, y))
    signed = select(is_whole, result, select(x < 0, math.nan, result))
    result = select(is_ordinary, signed, select(is_number, limit, math.nan))
    result = select(is_odd, apply("copysign", result, x), result)
    return select(apply("or", apply("eq", x, 1), apply("eq", y, 0)), 1, result)


def _positive_power(x: Scalar, y: Scalar) -> Scalar:
    """2^(y log2 x) in float64, since y magnifies the error of the logarithm.

    The error is a thirtieth of a float32's last place, so a power that a float32 holds is exact.
    """
    e, m = (part.cast(F64) for part in _split(x))
    s = (m - 1) / (m + 1)
    exponent = clamp(apply("fma", s, polynomial(s * s, _LOG2), e) * y.cast(F64), -200.0, 200.0)
    offset = 1.5 * 2**52 + 1023  # Adding it leaves a biased exponent in the lowest bits.
    biased = exponent + offset
    scale = apply("bitcast", apply("shl", apply("bitcast", biased, dtype=I64), 52), dtype=F64)
    return (polynomial(exponent - (biased - offset), _EXP2) * scale).cast(F32)
