"""float32 sine and cosine with no branch and no table, for any argument."""

from __future__ import annotations

import math
from functools import cache

from nnopt.dialects.dtypes import F32, F64
from nnopt.dialects.formula import Scalar, apply, polynomial

_PIECE_BITS = 28
"""The product of so many bits and a float32 is exact in float64."""

_PIECES = 5
"""What these leave of 1 / (2 pi) turns even the largest float32 by only a small angle."""

_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]


def sin(x: Scalar) -> Scalar:
    turns = _turns(x)
    folded = apply("select", abs(turns) > 0.25, apply("copysign", 0.5, turns) - turns, turns)
    return _near_sine(folded) * apply("copysign", 1.0, x)


def cos(x: Scalar) -> Scalar:
    return _near_sine(0.25 - abs(_turns(x)))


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
    return (angle * polynomial(angle * angle, _SERIES)).cast(F32)


@cache
def two_over_pi(bits: int) -> int:
    """2^bits times 2 / pi, by Machin's formula."""
    one = 1 << (bits + 64)

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    return (one << (bits + 1)) // (16 * arccot(5) - 4 * arccot(239))
