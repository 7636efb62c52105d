"""The float64 primitives that a CPU takes from the C library, as formulas.

PTX has only rough approximations of them, and NVIDIA's own library comes with the CUDA toolkit,
which compiling does not need. Each formula is within a few units in the last place, and none has a
branch. float32 has shorter ones, in `lowering/math/`, which a CPU's vectors use too.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence

from nnopt.dialects.dtypes import F32, F64, I64
from nnopt.dialects.formula import Literal, Operand, Scalar, apply, polynomial
from nnopt.lowering.math import functions
from nnopt.lowering.math.trigonometry import two_over_pi

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
"""The first has so few bits that its product with any exponent is exact."""

_HALF_PI_LOW = 6.123233995736766e-17
_LARGE = 2.0**28
"""Beyond it, 1 is lost beside a square."""

REMAINDER_BITS = 48
"""How far one step of a remainder lowers the exponent, at least."""


def _select(condition: Scalar, a: Operand, b: Operand) -> Scalar:
    a, b = (x if isinstance(x, Scalar) else Literal(F64, x) for x in (a, b))
    return apply("select", condition, a, b)


def _equal(a: Scalar, b: Operand) -> Scalar:
    return apply("eq", a, b)


def _exact_sum(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _exact_product(a: Scalar, b: Operand) -> tuple[Scalar, Scalar]:
    product = a * b
    return product, apply("fma", a, b, -product)


def _scaled(x: Scalar, exponent: Scalar) -> Scalar:
    """x 2^exponent. Three multiplications reach from the least subnormal to infinity."""
    third = exponent / 3
    for part in (third, third, exponent - 2 * third):
        x = x * apply("bitcast", apply("shl", part + 1023, 52), dtype=F64)
    return x


def _exponent(size: Scalar) -> Scalar:
    """The floor of the binary logarithm, for subnormal numbers too."""
    small = size < 2.0**-1022
    bits = apply("bitcast", _select(small, size * 2.0**64, size), dtype=I64)
    return apply("shr", bits, 52) - 1023 - 64 * small.cast(I64)


# Exponentials and logarithms


def _exp_parts(x: Scalar, low: Operand = 0.0) -> tuple[Scalar, Scalar, Scalar]:
    """n, r and a small t, such that exp(x + low) = 2^n (1 + r + t)."""
    x = apply("min", apply("max", x, -800.0), 800.0)
    n = apply("round", x * math.log2(math.e))
    r, lost = _exact_sum(apply("fma", n, -_LN2_HIGH, x), apply("fma", n, -_LN2_LOW, low))
    series = polynomial(r, [1 / math.factorial(k) for k in range(2, 15)])
    return n.cast(I64), r, apply("fma", r * r, series, apply("fma", r, lost, lost))


def _exp(x: Scalar, low: Operand = 0.0) -> Scalar:
    n, r, tail = _exp_parts(x, low)
    high, lost = _exact_sum(Literal(F64, 1.0), r)
    return _scaled(high + (lost + tail), n)


def _expm1(x: Scalar) -> Scalar:
    n, r, tail = _exp_parts(x)
    power = _scaled(Literal(F64, 1.0), n)
    near = apply("fma", power, r + tail, power - 1)
    return apply("copysign", _select(x > 40, _scaled(1 + (r + tail), n), near), x)


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """The logarithm of a positive number as the sum of two, from x = 2^e (1 + s) / (1 - s)."""
    e = _exponent(x)
    m = _scaled(x, -e)
    high = m > math.sqrt(2)
    m, e = _select(high, m / 2, m), e.cast(F64) + high.cast(F64)
    below, lost = _exact_sum(m, Literal(F64, 1.0))
    s = (m - 1) / below
    s_low = (apply("fma", -s, below, m - 1) - s * lost) / below
    square = s * s
    series = s * square * polynomial(square, [2 / k for k in range(3, 27, 2)])
    total, lost = _exact_sum(e * _LN2_HIGH, 2 * s)
    return _exact_sum(total, series + (lost + apply("fma", e, _LN2_LOW, 2 * s_low * (1 + square))))


def _log(x: Scalar) -> Scalar:
    finite = _select(x < math.inf, _log_parts(x)[0], x)
    return _select(x < 0, math.nan, _select(_equal(x, 0), -math.inf, finite))


def _log1p(x: Scalar) -> Scalar:
    rounded = 1 + x
    correction = _select(apply("and", rounded > 0, x < _LARGE**2), (x - (rounded - 1)) / rounded, 0)
    return apply("copysign", _log(rounded) + correction, x)


def _pow(x: Scalar, y: Scalar) -> Scalar:
    size = abs(x)
    high, low = _log_parts(size)
    ordinary = apply("and", size > 0, size < math.inf)
    high = _select(ordinary, high, _select(_equal(size, 0), -math.inf, size))
    product, lost = _exact_product(high, y)
    power = _exp(product, _select(abs(product) < 800, apply("fma", low, y, lost), 0))
    whole = _equal(apply("floor", y), y)
    power = _select(apply("and", _equal(size, 1), whole), 1, power)
    odd = apply("and", whole, apply("floor", y / 2) < y / 2)
    power = _select(odd, apply("copysign", power, x), power)
    power = _select(apply("and", ordinary, x < 0), _select(whole, power, math.nan), power)
    return _select(apply("or", _equal(x, 1), _equal(y, 0)), 1, power)


# Hyperbolic functions, and the error function


def _half_exp(size: Scalar) -> Scalar:
    """exp(size) / 2, which is finite a little further than exp is."""
    n, r, tail = _exp_parts(size)
    return _scaled(1 + (r + tail), n - 1)


def _sinh(x: Scalar) -> Scalar:
    t = _expm1(abs(x))
    return apply("copysign", _select(abs(x) > 40, _half_exp(abs(x)), (t + t / (t + 1)) / 2), x)


def _cosh(x: Scalar) -> Scalar:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _tanh(x: Scalar) -> Scalar:
    t = _expm1(2 * apply("min", abs(x), 20.0))
    return apply("copysign", t / (t + 2), x)


def _asinh(x: Scalar) -> Scalar:
    size, square = abs(x), x * x
    near = _log1p(size + square / (1 + apply("sqrt", 1 + square)))
    return apply("copysign", _select(size > _LARGE, _log(size) + math.log(2), near), x)


def _acosh(x: Scalar) -> Scalar:
    t = x - 1
    near = _log1p(t + apply("sqrt", t * (t + 2)))
    return _select(x < 1, math.nan, _select(x > _LARGE, _log(x) + math.log(2), near))


def _atanh(x: Scalar) -> Scalar:
    size = abs(x)
    return apply("copysign", _select(size > 1, math.nan, _log1p(2 * size / (1 - size)) / 2), x)


def _erf(x: Scalar) -> Scalar:
    """The series in exp(-x^2) has no negative term, so nothing cancels."""
    square = x * x
    terms = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(100)]
    size = 2 / math.sqrt(math.pi) * abs(x) * _exp(-square) * polynomial(square, terms)
    return apply("copysign", _select(abs(x) > 5.9, 1, apply("min", size, 1)), x)


# Trigonometry


def _modulo_four(x: Scalar) -> Scalar:
    return apply("fma", apply("round", x * 0.25), -4.0, x)


def _quarter_turns(x: Scalar) -> tuple[Scalar, Scalar]:
    """n and r, such that x = n pi / 2 + r up to whole turns, and r is at most pi / 4.

    Each 52 bits of 2 / pi give an exact product with x, from which whole turns drop out exactly.
    """
    pieces = sys.float_info.max_exp // 52 + 3
    digits = two_over_pi(52 * pieces)
    high: Scalar = Literal(F64, 0.0)
    low = high
    for piece in range(1, pieces + 1):
        shift = 512 if piece > 10 else 0  # The last pieces are too small for a float64.
        factor = math.ldexp((digits >> 52 * (pieces - piece)) % 2**52, shift - 52 * piece)
        for part in _exact_product(x * 2.0**-shift if shift else x, factor):
            high, lost = _exact_sum(_modulo_four(high), _modulo_four(part))
            low = low + lost
    n = apply("round", high)
    rest, lost = _exact_sum(high - n, low)
    r = apply("fma", rest, math.pi / 2, apply("fma", rest, _HALF_PI_LOW, lost * (math.pi / 2)))
    return n.cast(I64), _select(abs(x) < 0.75, x, r)


def _sine(n: Scalar, r: Scalar) -> Scalar:
    """sin(n pi / 2 + r)"""
    square = r * r
    terms = [(-1) ** (k // 2) / math.factorial(k) for k in range(20)]
    sine = apply("copysign", apply("fma", r * square, polynomial(square, terms[3::2]), r), r)
    value = _select(apply("and", n, 1) > 0, polynomial(square, terms[::2]), sine)
    return _select(apply("and", n, 2) > 0, -value, value)


def _trigonometric(name: str, x: Scalar) -> Scalar:
    n, r = _quarter_turns(x)
    sine, cosine = _sine(n, r), _sine(n + 1, r)
    return {"sin": sine, "cos": cosine, "tan": sine / cosine}[name]


def _atan(x: Scalar) -> Scalar:
    """The tangent of what is left after 0, 1 or 2 eighths of a turn is at most 0.42."""
    size = abs(x)
    first, second = size > math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    t = _select(second, -1 / size, _select(first, (size - 1) / (size + 1), size))
    square, eighths = t * t, first.cast(F64) + second.cast(F64)
    series = polynomial(square, [(-1) ** (k // 2) / k for k in range(3, 47, 2)])
    rest = t + apply("fma", t * square, series, eighths * (_HALF_PI_LOW / 2))
    return apply("copysign", apply("fma", eighths, math.pi / 4, rest), x)


_FORMULAS: dict[str, Callable[..., Scalar]] = {
    "acos": lambda x: 2 * _atan(apply("sqrt", (1 - x) / (1 + x))),
    "acosh": _acosh,
    "asin": lambda x: _atan(x / apply("sqrt", (1 - x) * (1 + x))),
    "asinh": _asinh,
    "atan": _atan,
    "atanh": _atanh,
    "cosh": _cosh,
    "erf": _erf,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "pow": _pow,
    "sinh": _sinh,
    "tanh": _tanh,
}

FUNCTIONS = (*_FORMULAS, "sin", "cos", "tan")


def library_formula(name: str, args: Sequence[Scalar]) -> Scalar:
    if args[0].dtype == F32:
        return functions.FUNCTIONS[name](*args)
    return _FORMULAS[name](*args) if name in _FORMULAS else _trigonometric(name, *args)


# The remainder, which alone needs a loop. All its steps are exact.


def remainder_steps(x: Scalar, y: Scalar) -> Scalar:
    return (_exponent(abs(x)) - _exponent(abs(y))) / REMAINDER_BITS + 2


def remainder_step(rest: Scalar, y: Scalar) -> Scalar:
    """Take a multiple of y from a `rest` that is not negative."""
    gap = apply("max", _exponent(rest) - _exponent(abs(y)) - REMAINDER_BITS - 1, 0)
    divisor = _scaled(abs(y), gap)
    left = apply("fma", -apply("floor", rest / divisor), divisor, rest)
    return _select(left < 0, left + divisor, left)


def remainder_result(rest: Scalar, x: Scalar, y: Scalar) -> Scalar:
    defined = apply("and", abs(x) < math.inf, abs(y) > 0)
    return _select(defined, _select(abs(x) < abs(y), x, apply("copysign", rest, x)), math.nan)
