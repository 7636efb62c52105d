"""float32 trigonometric functions and their inverses, with no table, for any argument.

Up to some thousands, an angle is reduced in float32. A larger one needs float64 and four times the
work, so that code is a `loop.iterate` of one step, which is skipped unless a lane needs it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from nnopt.dialects.dtypes import F32, F64
from nnopt.dialects.formula import Scalar, apply, iterate, polynomial
from nnopt.lowering.math.bits import ROUNDER, bits_of, from_bits, select

_SINE = (-0.166666538, 0.00833210628, -0.000195078464)
_COSINE = (1.0, -0.5, 0.0416666456, -0.00138873083, 2.44321072e-05)
_ARCSINE = (0.166667521, 0.0749530941, 0.0454691499, 0.0241847783, 0.0421583056)
_ARCTANGENT = (
    *(-0.333331525, 0.199937686, -0.142110243, 0.106658928),
    *(-0.0755199343, 0.0432094261, -0.0163665209, 0.00292035984),
)

_HALF_PI = (3217 / 2**11, -2391 / 2**29, -3829 / 2**42, 6.22337197e-14)
"""All but the last part have 12 bits, so their products with a count of 12 bits are exact."""

_MODERATE = 6400.0
"""Up to here, the count of quarter turns has 12 bits."""

_PIECE_BITS = 28
"""The product of so many bits and a float32 is exact in float64."""

_PIECES = 5
"""What these leave of 1 / (2 pi) turns even the largest float32 by only a small angle."""

_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]


def sin(x: Scalar) -> Scalar:
    quarters, sine, cosine = _reduce(abs(x))
    return _by_size(x, _negated(_turned(quarters, sine, cosine), bits_of(x)), _far_sin)


def cos(x: Scalar) -> Scalar:
    quarters, sine, cosine = _reduce(x)
    return _by_size(x, _turned(quarters + 1, sine, cosine), _far_cos)


def tan(x: Scalar) -> Scalar:
    quarters, sine, cosine = _reduce(abs(x))
    is_odd = _is_odd(quarters)
    ratio = select(is_odd, -cosine, sine) / select(is_odd, sine, cosine)
    return _by_size(x, _negated(ratio, bits_of(x)), _far_tan)


def asin(x: Scalar) -> Scalar:
    is_near, angle = _arcsine(abs(x))
    return apply("copysign", select(is_near, angle, apply("fma", angle, -2.0, math.pi / 2)), x)


def acos(x: Scalar) -> Scalar:
    is_near, angle = _arcsine(abs(x))
    far = select(x < 0, apply("fma", angle, -2.0, math.pi), angle + angle)
    return select(is_near, math.pi / 2 - apply("copysign", angle, x), far)


def atan(x: Scalar) -> Scalar:
    size = abs(x)
    is_steep = size > 1
    t = select(is_steep, 1 / size, size)
    angle = _odd_series(t, t * t, _ARCTANGENT)
    return apply("copysign", select(is_steep, math.pi / 2 - angle, angle), x)


def _odd_series(x: Scalar, square: Scalar, coefficients: tuple[float, ...]) -> Scalar:
    """x + x^3 p(x^2)"""
    return apply("fma", x * square, polynomial(square, coefficients), x)


def _arcsine(size: Scalar) -> tuple[Scalar, Scalar]:
    """Up to a half this is asin(size), and beyond that acos(size) / 2. A flag tells which."""
    is_near = size <= 0.5
    square = select(is_near, size * size, apply("fma", size, -0.5, 0.5))
    return is_near, _odd_series(select(is_near, size, apply("sqrt", square)), square, _ARCSINE)


# Moderate angles


def _reduce(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """Splits x into n pi / 2 + r. Returns an integer with n's lowest bits, sin r and cos r."""
    rounded = apply("fma", x, 2 / math.pi, ROUNDER)
    n, r = rounded - ROUNDER, x
    for part in _HALF_PI:
        r = apply("fma", n, -part, r)
    square = r * r
    return bits_of(rounded), _odd_series(r, square, _SINE), polynomial(square, _COSINE)


def _is_odd(count: Scalar) -> Scalar:
    return apply("shl", count, 31) < 0


def _negated(x: Scalar, bits: Scalar) -> Scalar:
    """Flips the sign of x where the highest of the bits is set."""
    return from_bits(apply("xor", bits_of(x), apply("and", bits, -(2**31))))


def _turned(quarters: Scalar, sine: Scalar, cosine: Scalar) -> Scalar:
    """The sine of an angle that is so many quarter turns further on."""
    return _negated(select(_is_odd(quarters), cosine, sine), apply("shl", quarters, 30))


# Large angles


def _by_size(x: Scalar, moderate: Scalar, far: Callable[[Scalar], Scalar]) -> Scalar:
    is_far = abs(x) > _MODERATE
    start = select(is_far, x, moderate)
    return iterate(1, start, lambda value: (select(is_far, far(value), value), is_far))


def _far_sin(x: Scalar) -> Scalar:
    return _negated(_sine_of_turns(_turns(x)).cast(F32), bits_of(x))


def _far_cos(x: Scalar) -> Scalar:
    return _cosine_of_turns(_turns(x)).cast(F32)


def _far_tan(x: Scalar) -> Scalar:
    turns = _turns(x)
    return _negated((_sine_of_turns(turns) / _cosine_of_turns(turns)).cast(F32), bits_of(x))


def _sine_of_turns(turns: Scalar) -> Scalar:
    return _near_sine(select(abs(turns) > 0.25, apply("copysign", 0.5, turns) - turns, turns))


def _cosine_of_turns(turns: Scalar) -> Scalar:
    return _near_sine(0.25 - abs(turns))


def _turns(x: Scalar) -> Scalar:
    """Returns |x| / (2 pi) less the nearest integer. Whole turns drop out piece by piece."""
    bits = _PIECE_BITS * _PIECES + 64
    rest, size = two_over_pi(bits) >> 2, abs(x).cast(F64)
    turns = None
    for number in range(1, _PIECES + 1):
        low = rest % 2 ** (bits - number * _PIECE_BITS)
        piece, rest = (rest - low) / 2**bits, low
        turns = size * piece if turns is None else apply("fma", size, piece, turns)
        turns = turns - apply("round", turns)
    assert turns is not None
    return apply("fma", size, rest / 2**bits, turns)


def _near_sine(turns: Scalar) -> Scalar:
    """Returns the sine of up to a quarter of a turn, either way."""
    angle = turns * math.tau
    return angle * polynomial(angle * angle, _SERIES)


@cache
def two_over_pi(bits: int) -> int:
    """2^bits times 2 / pi, by Machin's formula."""
    one = 1 << (bits + 64)

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    return (one << (bits + 1)) // (16 * arccot(5) - 4 * arccot(239))
