"""Functions of fixed-point numbers, with the roundings of gemmlowp, which TFLite's kernels use.

A number in Qn has a sign, n whole bits, and the rest of its 16 or 32 bits as fraction. Each
function is one op, so its hundred or so steps stay in registers. Formulas compute in i32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.irdl import irdl_op_definition, prop_def

from nnopt.dialects.dtypes import I32, I64
from nnopt.dialects.formula import Scalar, apply
from nnopt.dialects.nn.base import Requirements, TensorType
from nnopt.dialects.nn.elementwise import UnaryOp
from nnopt.dialects.parameters import Int, Word

_MAX_WHOLE_BITS = 12
_RECIPROCAL_STEPS, _ROOT_STEPS = 3, 5
"""Newton's method takes this many steps."""

_LOG_BITS = 5


@irdl_op_definition
class FixedPointOp(UnaryOp):
    """A function of i16 or i32 numbers that have `whole_bits`, whose result has the same type.

    `sigmoid`, `tanh`, and `exp` of x <= 0 give Q0, and `log` of x >= 1 gives Q5. `reciprocal` is
    1 / (1 + x), for x >= 0 in Q0. `rsqrt` is 1 / sqrt(2x), for x from 1/4 to 1 in Q3. `headroom`
    is how far x can be shifted left with no loss. Only the first three take i16.
    """

    name = "nn.fixed_point"
    function = prop_def(Word)
    whole_bits = prop_def(Int, default_value=Int(0))

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        name, dtype = self.function.data, operands[0].dtype
        require.that(name in _FUNCTIONS, f"the function is one of {', '.join(_FUNCTIONS)}")
        is_short = dtype.kind == "i" and dtype.itemsize == 2 and name in ("sigmoid", "tanh", "exp")
        require.that(is_short or dtype == I32, f"{name} does not take this type")
        fits = 0 <= self.whole_bits.data <= _MAX_WHOLE_BITS
        require.that(fits, f"a number has from 0 to {_MAX_WHOLE_BITS} whole bits")
        return super().infer(require, operands)

    def scalar(self, *args: Scalar) -> Scalar:
        (x,), function = args, _FUNCTIONS[self.function.data]
        word = _Word(8 * x.dtype.itemsize - 1)
        return function(word, x.cast(I32), self.whole_bits.data).cast(x.dtype)


@dataclass(frozen=True)
class _Word:
    """The arithmetic of numbers that have `bits` besides their sign."""

    bits: int

    @property
    def one(self) -> int:
        """The largest number in Q0, which stands in for 1."""
        return (1 << self.bits) - 1

    def fixed(self, number: float, whole_bits: int = 0) -> int:
        return round(math.ldexp(number, self.bits - whole_bits))

    def times(self, a: Scalar, b: Scalar | int) -> Scalar:
        """Qm times Qn gives Q(m + n)."""
        wide = I32 if self.bits < 16 else I64
        product = a.cast(wide) * (b.cast(wide) if isinstance(b, Scalar) else b)
        return apply("shr", product + (1 << self.bits - 1), self.bits).cast(I32)

    def doubled(self, x: Scalar, times: int) -> Scalar:
        """Shift left, and saturate at the top."""
        return apply("select", x > self.one >> times, self.one, apply("shl", x, times))


def _halved(x: Scalar, times: int) -> Scalar:
    """Shift right, rounding halves away from zero. `x` is far from the largest i32."""
    return apply("shr", x + apply("shr", x, 31) + (1 << times - 1), times)


def _decay(word: _Word, x: Scalar, whole_bits: int) -> Scalar:
    """Compute exp(x), x < 0: a series for the last quarter, and a factor for each higher bit."""
    times, quarter = word.times, word.fixed(1 / 4, whole_bits)
    part = apply("and", x, quarter - 1) - quarter
    t = apply("shl", part, whole_bits) + word.fixed(1 / 8)
    square = times(t, t)
    higher = apply("shr", times(square, square) + 2, 2) + times(square, t)
    series = t + apply("shr", times(higher, word.fixed(1 / 3)) + square + 1, 1)
    centre = word.fixed(math.exp(-1 / 8))
    result, rest = apply("min", times(series, centre), word.one - centre) + centre, part - x
    for bit in range(whole_bits + 2):
        scaled = times(result, word.fixed(math.exp(-(2.0 ** (bit - 2)))))
        result = apply("select", apply("eq", apply("and", rest, quarter << bit), 0), result, scaled)
    return result


def _twice_reciprocal(word: _Word, x: Scalar) -> Scalar:
    """Compute 2 / (1 + x) in Q2, for x from 0 to 1, by Newton's method."""
    half = apply("shr", x, 1) + word.fixed(1 / 2)
    guess = word.times(half, word.fixed(-32 / 17, 2)) + word.fixed(48 / 17, 2)
    for _ in range(_RECIPROCAL_STEPS):
        guess += word.times(guess, word.fixed(1, 2) - word.times(half, guess)) * 4
    return guess


def _exp(word: _Word, x: Scalar, whole_bits: int) -> Scalar:
    return apply("select", x < 0, _decay(word, x, whole_bits), word.one)


def _reciprocal(word: _Word, x: Scalar, whole_bits: int = 0) -> Scalar:
    return word.doubled(_twice_reciprocal(word, x), 1)


def _sigmoid(word: _Word, x: Scalar, whole_bits: int) -> Scalar:
    above = _reciprocal(word, _decay(word, -abs(x), whole_bits))
    return apply("select", x > 0, above, apply("select", x < 0, word.one - above, word.fixed(0.5)))


def _tanh(word: _Word, x: Scalar, whole_bits: int) -> Scalar:
    """With e = exp(-2|x|), its size is 2 / (1 + e) - 1."""
    twice = _twice_reciprocal(word, _decay(word, -abs(x), whole_bits + 1))
    size = word.doubled(twice - word.fixed(1, 2), 2)
    return apply("select", x > 0, size, apply("select", x < 0, -size, 0))


def _headroom(word: _Word, x: Scalar, whole_bits: int = 0) -> Scalar:
    """Count the bits after the sign that equal it, by a binary search."""
    rest, shifts = apply("xor", x, apply("shr", x, 31)), list[Scalar]()
    for step in (16, 8, 4, 2, 1):
        shifts.append((rest < 1 << 31 - step).cast(I32) * step)
        rest = apply("shl", rest, shifts[-1])
    return sum(shifts[1:], shifts[0])


def _rsqrt(word: _Word, x: Scalar, whole_bits: int) -> Scalar:
    """Use Newton's method from 1. Each product has more whole bits, which a shift takes away."""
    times, half = word.times, _halved(x, 1)
    root = word.doubled(word.fixed(3 / 2, 6) - times(half, word.fixed(1, 3)), 3)
    for _ in range(_ROOT_STEPS - 1):
        cube = word.doubled(times(times(root, root), root), 6)
        root = word.doubled(times(root, word.fixed(3 / 2, 3)) - times(half, cube), 3)
    return times(root, word.fixed(math.sqrt(1 / 2)))


def _log(word: _Word, x: Scalar, whole_bits: int) -> Scalar:
    """Write x as r * 2**power, with r near 2**-0.25, and take a rational function of r."""
    times, fixed, root = word.times, word.fixed, 2**0.25
    room, other_room = _headroom(word, x), _headroom(word, times(x, fixed(root**-2)))
    lowered = word.doubled(times(apply("shl", x, room), fixed(root**-2)), 1)
    r = apply("select", other_room > room, lowered, apply("min", lowered, apply("shl", x, room)))
    unit, quarter = fixed(1, _LOG_BITS + 1), fixed(1 / 4, _LOG_BITS + 1)
    power = apply(
        "max",
        (whole_bits - 1 - room) * unit + quarter,
        (whole_bits - other_room) * unit - quarter,
    )
    mean = apply("shr", r.cast(I64) + fixed(1 / root) + 1, 1).cast(I32)
    q = (r - fixed(1 / root)) * 2
    square = times(q, q)
    numerator = times(q, r) + times(times(q, square), fixed(11 / 240 * root))
    series = q + fixed(2 / root - root) + times(square, fixed(root / 20))
    inverse = _reciprocal(word, times(mean, series) + times(q, fixed(root / 4)))
    rest = times(_halved(numerator, _LOG_BITS + 1), inverse)
    return word.doubled(times(power, fixed(math.log(2))) + rest, 1)


_FUNCTIONS: dict[str, Callable[[_Word, Scalar, int], Scalar]] = {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "exp": _exp,
    "log": _log,
    "reciprocal": _reciprocal,
    "rsqrt": _rsqrt,
    "headroom": _headroom,
}
