"""Discrete Fourier transforms, as products with small matrices.

A signal is floats of shape [..., length, parts]. A real one has one part and a complex one two.

A short transform is one matrix product. A long one is split into transforms of the rows and
columns of a rectangle (Cooley and Tukey). A length that has no factors, or is not known until the
model runs, becomes a convolution whose length is a power of two (Bluestein). Time grows as
n log n and memory as n. The roots of unity are computed in float64, whatever the signal's type.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64, I64, DType
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    equal,
    iota,
    minimum,
    size_value,
    where,
)
from nnopt.dialects.nn.control_builder import as_size, repeat
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.known_values import SMALL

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


def transform(x: Tensor, sign: int = FORWARD, bins: Index | None = None) -> Tensor:
    """The complex sums over the axis before the last, not normalised: all, or the first `bins`."""
    sums = _sums(x, sign, bins)
    if x.shape[-1] != 1:
        return sums
    # These bins of a real signal are real. Noise in their other part would decide their phase.
    is_real = _is_own_mirror(sums.shape[-2], x.shape[-2])
    return where(is_real & constant([False, True]), 0, sums)


def _is_own_mirror(bins: Index, length: Index) -> Tensor:
    frequency = iota(bins).unsqueeze([1])
    return equal(frequency, 0) | equal(frequency * 2, size_value(length))


def _sums(x: Tensor, sign: int, bins: Index | None = None) -> Tensor:
    length = x.shape[-2]
    bins = length if bins is None else bins
    if isinstance(length, int) and isinstance(bins, int):
        if length <= _SHORT:
            return _by_matrix(x, sign, bins)
        if (rows := _middle_factor(length)) > 1:
            return _by_rectangle(x, sign, rows, length // rows, bins)
    return _by_convolution(x, sign, bins)


def first_half(x: Tensor) -> Tensor:
    """The bins up to half the length, which are all that the spectrum of a real signal needs."""
    return transform(x, FORWARD, x.shape[-2] // 2 + 1)


def inverse_of_half(spectrum: Tensor, length: Index) -> Tensor:
    """The real signal whose spectrum starts like this, not normalised."""
    # A bin stands for its mirror image too, unless it is its own.
    alone = _is_own_mirror(length, length)
    half = resized(resized(spectrum, length // 2 + 1), length)
    signal = transform(where(alone, half, half * 2), INVERSE)
    return signal.narrow(signal.rank - 1, 0, 1)


def _middle_factor(length: int) -> int:
    """Find the largest factor that is no more than the square root."""
    return next(n for n in range(min(math.isqrt(length), _LARGEST_FACTOR), 0, -1) if not length % n)


def _angles(steps: Tensor, period: Index, sign: int) -> Tensor:
    """Convert steps to radians. Whole turns are removed in integers, which is exact."""
    return (steps % size_value(period)).cast(F64) * (sign * math.tau) / size_value(period, F64)


def _roots(steps: Tensor, period: Index, sign: int) -> Tensor:
    """exp(sign * 2 pi i * steps / period)."""
    angles = _angles(steps, period, sign).unsqueeze([-1])
    return build(nn.CosOp, angles - constant([0, math.pi / 2], F64))


def _times(a: Tensor, b: Tensor) -> Tensor:
    """The product of a real or complex `a` and a complex `b`, in the type of `a`."""
    b = b.cast(a.dtype)
    if a.shape[-1] == 1:
        return a * b
    real, imaginary = (a.narrow(a.rank - 1, part, 1) for part in (0, 1))
    return real * b + imaginary * (b.flip(b.rank - 1) * constant([-1, 1], a.dtype))


def _by_matrix(x: Tensor, sign: int, bins: int) -> Tensor:
    *batch, length, parts = x.shape
    time, part = iota(length).along(0, 3), iota(parts).along(1, 3)
    # An imaginary part is a real one a quarter turn on, so the matrix is made of roots too.
    steps = time * iota(bins) * 4 + part * size_value(sign * length)
    matrix = _roots(steps, 4 * length, sign).reshape([length * parts, bins * 2]).cast(x.dtype)
    return (x.reshape([index.product(batch), length * parts]) @ matrix).reshape([*batch, bins, 2])


def _twiddles(rows: int, columns: int, sign: int, dtype: DType) -> Tensor:
    """A table too large to fold is the product of two small ones, which saves most cosines."""

    def table(count: int, step: int) -> Tensor:
        return _roots(iota(count).unsqueeze([1]) * step * iota(rows), rows * columns, sign).cast(
            dtype
        )

    if 2 * rows * columns <= SMALL or (fine := _middle_factor(columns)) == 1:
        return table(columns, 1)
    coarse = table(columns // fine, fine).unsqueeze([1])
    return _times(coarse, table(fine, 1)).reshape([columns, rows, 2])


def _by_rectangle(x: Tensor, sign: int, rows: int, columns: int, bins: int) -> Tensor:
    *batch, _, parts = x.shape
    rectangle = x.reshape([index.product(batch), rows, columns, parts])
    twiddles = _twiddles(rows, columns, sign, x.dtype)
    halfway = _times(_sums(rectangle.move_axis(1, 2), sign), twiddles)
    kept = -(-bins // rows)
    spectrum = _sums(halfway.move_axis(1, 2), sign, kept).move_axis(1, 2)
    return resized(spectrum.reshape([*batch, kept * rows, 2]), bins)


def _by_convolution(x: Tensor, sign: int, bins: Index) -> Tensor:
    """As 2nk = n^2 + k^2 - (k - n)^2, the transform is a convolution between two chirps."""
    length = x.shape[-2]
    period, padded = _padded_transform(2 * length)

    def chirp(time: Tensor, direction: int) -> Tensor:
        return _roots(time * time, 2 * length, direction)

    lag = minimum(iota(period), size_value(period) - iota(period))
    response = padded(chirp(lag, -sign), FORWARD) / size_value(period, F64)
    twist = chirp(iota(length), sign)
    spectrum = padded(resized(_times(x, twist), period), FORWARD)
    convolved = padded(_times(spectrum, response), INVERSE)
    return _times(resized(convolved, bins), resized(twist, bins))


def _padded_transform(least: Index) -> tuple[Index, Callable[[Tensor, int], Tensor]]:
    """Return a length of at least `least` that is quick to transform, and its transform."""
    if isinstance(least, int):
        return 1 << (least - 1).bit_length(), _sums
    passes = (constant([1 << n for n in range(48)], I64) < size_value(least)).cast(I64)
    count = as_size(passes.reduce("sum", [0]), "passes")
    period = as_size(constant(1, I64) << size_value(count), "period")
    return period, lambda x, sign: _by_passes(x, sign, count)


def _by_passes(x: Tensor, sign: int, passes: Index) -> Tensor:
    """Stockham's loop for a length of 2^passes. Each pass joins pairs of transforms into one."""
    length, axis = x.shape[-2], x.rank - 2
    place, half = iota(length), size_value(length // 2)
    roots = _roots(place, length, sign).cast(x.dtype)

    def join(step: Tensor, signal: Tensor) -> list[Tensor]:
        span = constant(1, I64) << step
        source = ((place >> (step + 1)) << step) | (place & (span - 1))
        twiddles = roots.take((place & (span * 2 - 1)) * (half >> step))
        return [signal.take(source, axis) + _times(signal.take(source + half, axis), twiddles)]

    return repeat(passes, [x], join)[0]
