"""Discrete Fourier transforms, as products with small matrices.

A signal is float64 of shape [..., length, parts]. A real one has one part and a complex one two.

A short transform is one matrix product. A long one is split into transforms of the rows and
columns of a rectangle (Cooley and Tukey). A length that has no factors, or is not known until the
model runs, becomes a convolution of a square length (Bluestein). Memory is linear in the length.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    equal,
    iota,
    maximum,
    minimum,
    size_value,
    sqrt,
    where,
)
from nnopt.dialects.nn.control_builder import as_size
from nnopt.dialects.nn.decompositions.padding import pad_axis

FORWARD, INVERSE = -1, 1
"""The signs of the exponent."""

_SHORT = 128
"""The longest transform that is one product. Its matrix is small enough to fold to a constant."""

_LARGEST_FACTOR = 1 << 16
"""The search for a factor of the length stops here."""


def resized(x: Tensor, length: Index) -> Tensor:
    """The signal, cut short or followed by zeros."""
    axis, kept = x.rank - 2, index.minimum(x.shape[-2], length)
    x = x if kept == x.shape[axis] else x.narrow(axis, 0, kept)
    return pad_axis(x, axis, 0, length - kept)


def transform(x: Tensor, sign: int = FORWARD) -> Tensor:
    """The complex sums over the axis before the last, not normalised."""
    length = x.shape[-2]
    if not isinstance(length, int):
        return _by_convolution(x, sign)
    if length <= _SHORT:
        return _by_matrix(x, sign)
    rows = next(n for n in range(min(math.isqrt(length), _LARGEST_FACTOR), 0, -1) if not length % n)
    if rows == 1:
        return _by_convolution(x, sign)
    return _by_rectangle(x, sign, rows, length // rows, transform)


def inverse_of_half(spectrum: Tensor, length: Index) -> Tensor:
    """The real signal whose spectrum starts like this, not normalised."""
    frequency = iota(length).unsqueeze([1])
    # A bin stands for its mirror image too, unless it is its own.
    alone = equal(frequency, 0) | equal(frequency * 2, size_value(length))
    half = resized(resized(spectrum, length // 2 + 1), length)
    signal = transform(where(alone, half, half * 2), INVERSE)
    return signal.narrow(signal.rank - 1, 0, 1)


def _angles(steps: Tensor, period: Index, sign: int) -> Tensor:
    """Convert steps to radians. Whole turns are removed in integers, which is exact."""
    return (steps % size_value(period)).cast(F64) * (sign * math.tau) / size_value(period, F64)


def _roots(steps: Tensor, period: Index, sign: int) -> Tensor:
    """exp(sign * 2 pi i * steps / period)."""
    angles = _angles(steps, period, sign).unsqueeze([-1])
    return build(nn.CosOp, angles - constant([0, math.pi / 2], F64))


def _times(a: Tensor, b: Tensor) -> Tensor:
    """The product of a real or complex `a` and a complex `b`."""
    if a.shape[-1] == 1:
        return a * b
    real, imaginary = (a.narrow(a.rank - 1, part, 1) for part in (0, 1))
    return real * b + imaginary * (b.flip(b.rank - 1) * constant([-1, 1], F64))


def _by_matrix(x: Tensor, sign: int) -> Tensor:
    *batch, length, parts = x.shape
    time, part = iota(length).along(0, 4), iota(parts).along(1, 4)
    # An imaginary part is a real one a quarter turn on, so the matrix is made of roots too.
    steps = time * iota(length).along(2, 4) * 4 + part * size_value(sign * length)
    matrix = _roots(steps.squeeze([3]), 4 * length, sign).reshape([length * parts, length * 2])
    return (x.reshape([index.product(batch), length * parts]) @ matrix).reshape([*batch, length, 2])


def _by_rectangle(
    x: Tensor, sign: int, rows: Index, columns: Index, inner: Callable[[Tensor, int], Tensor]
) -> Tensor:
    *batch, length, parts = x.shape
    rectangle = x.reshape([index.product(batch), rows, columns, parts])
    twiddles = _roots(iota(columns).unsqueeze([1]) * iota(rows), length, sign)
    halfway = _times(inner(rectangle.move_axis(1, 2), sign), twiddles)
    return inner(halfway.move_axis(1, 2), sign).move_axis(1, 2).reshape([*batch, length, 2])


def _by_convolution(x: Tensor, sign: int) -> Tensor:
    """As 2nk = n^2 + k^2 - (k - n)^2, the transform is a convolution between two chirps."""
    length = x.shape[-2]
    side = _side_of_square(2 * length)
    period = side * side

    def square_transform(signal: Tensor, direction: int) -> Tensor:
        return _by_rectangle(signal, direction, side, side, _by_matrix)

    def chirp(time: Tensor, direction: int) -> Tensor:
        return _roots(time * time, 2 * length, direction)

    lag = minimum(iota(period), size_value(period) - iota(period))
    response = square_transform(chirp(lag, -sign), FORWARD) / size_value(period, F64)
    twist = chirp(iota(length), sign)
    spectrum = square_transform(resized(_times(x, twist), period), FORWARD)
    return _times(resized(square_transform(_times(spectrum, response), INVERSE), length), twist)


def _side_of_square(area: Index) -> Index:
    if isinstance(area, int):
        return math.isqrt(area - 1) + 1
    return as_size(maximum(build(nn.CeilOp, sqrt(size_value(area, F64))), 1), "side")
