"""The sigmoid and tanh of LiteRT's integer LSTM, in its 16-bit fixed point.

Numbers are held in i32. One in Qn has n whole bits and 15 - n bits of fraction. Results are in Q0.
A recurrent layer magnifies an error of one step, so every rounding here is LiteRT's.
"""

from __future__ import annotations

import math

from nnopt.dialects.nn.builder import Tensor, equal, maximum, minimum, where

ONE = (1 << 15) - 1
"""The largest number in Q0, which stands in for 1."""

_ONE_IN_Q2 = 1 << 13

_NEWTON_STEPS = 3


def saturated(x: Tensor) -> Tensor:
    return minimum(maximum(x, -ONE - 1), ONE)


def rounded_shift(x: Tensor, bits: int) -> Tensor:
    """Shift right, rounding halves away from zero."""
    return (x + (x >> 31) + (1 << bits - 1)) >> bits


def sigmoid(x: Tensor, whole_bits: int) -> Tensor:
    above_half = minimum(_twice_reciprocal(_exp(-abs(x), whole_bits)) << 1, ONE)
    return where(x > 0, above_half, where(x < 0, ONE - above_half, 1 << 14))


def tanh(x: Tensor, whole_bits: int) -> Tensor:
    """With e = exp(-2|x|), its size is 2 / (1 + e) - 1."""
    size = saturated((_twice_reciprocal(_exp(-abs(x), whole_bits + 1)) - _ONE_IN_Q2) << 2)
    return where(x > 0, size, where(x < 0, -size, 0))


def _fixed(number: float, whole_bits: int = 0) -> int:
    return round(math.ldexp(number, 15 - whole_bits))


def _times(a: Tensor, b: Tensor | int) -> Tensor:
    """Multiply in fixed point: Qm times Qn gives Q(m + n)."""
    return (a * b + (1 << 14)) >> 15


def _exp(x: Tensor, whole_bits: int) -> Tensor:
    """Compute exp(x), x < 0: a series for the last quarter, and a factor for each higher bit."""
    quarter = 1 << 13 - whole_bits
    part = (x & quarter - 1) - quarter
    t = (part << whole_bits) + _fixed(1 / 8)
    square = _times(t, t)
    higher = rounded_shift(_times(square, square), 2) + _times(square, t)
    series = t + rounded_shift(_times(higher, _fixed(1 / 3)) + square, 1)
    centre = _fixed(math.exp(-1 / 8))
    result, rest = minimum(_times(series, centre) + centre, ONE), part - x
    for bit in range(whole_bits + 2):
        scaled = _times(result, _fixed(math.exp(-(2.0 ** (bit - 2)))))
        result = where(equal(rest & quarter << bit, 0), result, scaled)
    return result


def _twice_reciprocal(x: Tensor) -> Tensor:
    """2 / (1 + x) in Q2, for x from 0 to 1, by Newton's method."""
    half = (x + ONE + 1) >> 1
    guess = _times(half, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(_NEWTON_STEPS):
        guess += _times(guess, _ONE_IN_Q2 - _times(half, guess)) << 2
    return guess
