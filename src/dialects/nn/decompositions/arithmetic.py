"""Elementwise functions that take several ops."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.builder import Tensor, build, equal, exp, full, maximum, where
from nnopt.dialects.nn.control_builder import repeat


def sign(x: Tensor) -> Tensor:
    return where(equal(x, x), (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype), x)


def softplus(x: Tensor) -> Tensor:
    # log(1 + exp(x)) overflows for large x; this form does not.
    return maximum(x, 0) + build(nn.Log1pOp, exp(-abs(x)))


def floor_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Divide, rounding towards minus infinity."""
    if a.dtype.kind == "f":
        return build(nn.FloorOp, a / b)
    return a / b if a.dtype.kind == "u" else a / b - _have_opposite_signs(a % b, b).cast(a.dtype)


def floor_remainder(a: Tensor, b: Tensor) -> Tensor:
    """The remainder has the sign of the divisor, even if it is zero."""
    remainder = a % b
    if a.dtype.kind == "u":
        return remainder
    remainder = where(_have_opposite_signs(remainder, b), remainder + b, remainder)
    return where(b < 0, -abs(remainder), abs(remainder)) if a.dtype.kind == "f" else remainder


def _have_opposite_signs(remainder: Tensor, divisor: Tensor) -> Tensor:
    return where(divisor < 0, remainder > 0, remainder < 0)


def round_half_away(x: Tensor) -> Tensor:
    """C's `round`. Adding a half first would round up the last number below one."""
    whole = build(nn.FloorOp, abs(x))
    rounded = where(abs(x) - whole >= 0.5, whole + 1, whole)
    return where(x < 0, -rounded, rounded)


def integer_power(base: Tensor, exponent: Tensor, known: Array | None = None) -> Tensor:
    """Squares repeatedly, because float64 is not exact above 2^53. Overflow wraps.

    `known` is the exponent's value, if it is a constant.
    """

    def step(_: Tensor, product: Tensor, square: Tensor, bits: Tensor) -> list[Tensor]:
        return [where(equal(bits & 1, 1), product * square, product), square * square, bits >> 1]

    rounds = 8 * exponent.dtype.itemsize
    if known is not None and known.min(initial=0) == 0:
        rounds = int(known.max(initial=1)).bit_length()
    shape = (base + exponent.cast(base.dtype)).shape
    product, *_ = repeat(rounds, [full(shape, 1, base.dtype), base, exponent], step)
    # A negative power rounds to zero unless the base is 1 or -1, where only its parity matters.
    return where((exponent >= 0) | equal(abs(base), 1), product, 0)
