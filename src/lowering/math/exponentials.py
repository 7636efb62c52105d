"""float32 exp, expm1, sinh, cosh, tanh and erf.

exp underflows gradually. Subnormal numbers are up to 100 times slower on some processors, so
`flushing_exp` gives zero in their place, for the cases where that cannot be seen or is allowed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnopt.dialects.formula import Scalar, apply, polynomial
from nnopt.lowering.math.bits import (
    BIAS,
    LN2_HIGH,
    ROUNDER,
    bits_of,
    clamp,
    exponent_field,
    from_bits,
    select,
)

_EXP = (1.0, 1.00000003, 0.499999942, 0.166664307, 0.0416680056, 0.00837420809, 0.00138435924)
_SHORT_EXP = (1.0, 0.999999705, 0.499991461, 0.1666764, 0.0418983901, 0.00829023079)
_EXPM1 = (0.49999997, 0.166665465, 0.0416674353, 0.00836625881, 0.00138706458)
_SINH = (0.166667163, 0.00833027437, 0.000203728327)

_OVERFLOWS = 89.0

_HEADROOM = 24
"""With this shift, the power of two is a normal number for every subnormal result."""

_VANISHES = -(BIAS + _HEADROOM) * math.log(2)
"""Here the power of two is exactly zero, so a masked score costs no slow underflow."""


def _reduce(x: Scalar, shift: int) -> tuple[Scalar, Scalar]:
    """Splits x into n ln 2 + r.

    Returns a float that has the biased exponent of 2^(n + shift) in its lowest bits, and r.
    """
    offset = ROUNDER + BIAS + shift
    biased = apply("fma", x, math.log2(math.e), offset)
    n = biased - offset
    return biased, apply("fma", n, LN2_HIGH - math.log(2), apply("fma", n, -LN2_HIGH, x))


def _factors(x: Scalar, shift: int) -> tuple[Scalar, Scalar]:
    """Splits exp(x) into 2^(n + shift), in the form that `_reduce` gives, and 2^-shift exp(r)."""
    biased, r = _reduce(x, shift)
    return biased, polynomial(r, [coefficient * 2.0**-shift for coefficient in _EXP])


def exp(x: Scalar) -> Scalar:
    """Over the whole range, what the power of two cannot hold goes into the other factor."""
    biased, rest = _factors(clamp(x, _VANISHES, _OVERFLOWS), _HEADROOM)
    power = exponent_field(apply("min", biased, ROUNDER + 2 * BIAS))
    excess = exponent_field(biased) - power
    return from_bits(bits_of(rest) + excess) * from_bits(power)


def exp_of_negative(x: Scalar) -> Scalar:
    """For x <= 0, the power of two always fits."""
    biased, rest = _factors(apply("max", x, _VANISHES), _HEADROOM)
    return rest * from_bits(exponent_field(biased))


def flushing_exp(x: Scalar) -> Scalar:
    """A shift of -1 lets n reach 128, and makes the results under 1.7e-38 exactly zero."""
    biased, rest = _factors(clamp(x, -87.3, _OVERFLOWS), -1)
    return rest * from_bits(exponent_field(biased))


def attention_weight(x: Scalar) -> Scalar:
    """This is `flushing_exp` for x <= 0, with a polynomial that is one term shorter."""
    biased, r = _reduce(apply("max", x, -87.3), -1)
    return polynomial(r, [2 * term for term in _SHORT_EXP]) * from_bits(exponent_field(biased))


def _small_expm1(r: Scalar) -> Scalar:
    return apply("fma", r * r, polynomial(r, _EXPM1), r)


def expm1(x: Scalar) -> Scalar:
    """2^n expm1(r) + (2^n - 1). Where n is 128, the result for 127 is doubled."""
    biased, r = _reduce(clamp(x, -20.0, _OVERFLOWS), 0)
    highest = ROUNDER + 2 * BIAS
    power = from_bits(exponent_field(apply("min", biased, highest)))
    result = apply("fma", power, _small_expm1(r), power - 1)
    return apply("copysign", select(biased > highest, result + result, result), x)


def _half_exp(size: Scalar) -> Scalar:
    """exp(size) / 2, which is finite a little further than exp is."""
    biased, r = _reduce(apply("min", size, 90.0), -3)
    return apply("fma", _small_expm1(r), 4.0, 4.0) * from_bits(exponent_field(biased))


def sinh(x: Scalar) -> Scalar:
    size, square = abs(x), x * x
    near, half = apply("fma", size * square, polynomial(square, _SINH), size), _half_exp(size)
    return apply("copysign", select(size < 1, near, half - 0.25 / half), x)


def cosh(x: Scalar) -> Scalar:
    half = _half_exp(abs(x))
    return apply("max", half + 0.25 / half, 1.0)


def _saturating_odd(
    x: Scalar, limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Scalar:
    """x p(x^2) / q(x^2), for an odd function that rounds to 1 beyond `limit`."""
    size = abs(x)
    square = size * size
    ratio = size * polynomial(square, numerator) / polynomial(square, denominator)
    return apply("copysign", select(size > limit, 1, apply("min", ratio, 1)), x)


def erf(x: Scalar) -> Scalar:
    return _saturating_odd(
        x,
        3.9,
        (1.12837915, 0.189667844, 0.0526682203, 0.00373839071, 0.00028506336, 2.06646741e-06),
        (1.0, 0.501421532, 0.113819382, 0.0149143661, 0.0011573873, 3.8270021e-05),
    )


def tanh(x: Scalar) -> Scalar:
    return _saturating_odd(
        x,
        9.0,
        (0.999999979, 0.133810252, 0.0034955876, 2.06090747e-05, 1.33546526e-08),
        (1.0, 0.467143408, 0.0258769801, 0.000328563401, 7.77655433e-07),
    )
