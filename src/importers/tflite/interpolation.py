"""Functions of int16 values that TFLite interpolates from tables. All values are held in i32."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from nnopt.dialects.dots import I16
from nnopt.dialects.dtypes import I32, U8, Array, DType
from nnopt.dialects.nn.builder import Tensor, constant, minimum, where
from nnopt.dialects.nn.decompositions.requantization import lookup
from nnopt.importers.tflite.fixed_point import ONE, SUMS, nearest

SIGMOID_STEPS = 3 << 12
"""The arguments of `sigmoid` and `tanh` count in steps of which this many make 1."""

_KNOTS, _KNOTS_PER_UNIT = 256, 24
_SEGMENTS, _SEGMENT_BITS = 512, 7


def sigmoid(x: Tensor) -> Tensor:
    """The result has 15 bits of fraction."""
    above_half = minimum((_rising(abs(x), 9) + (1 << 9)) >> 10, ONE)
    return where(x < 0, (ONE + 1) - above_half, above_half)


def tanh(x: Tensor) -> Tensor:
    """It is 2 * sigmoid(2x) - 1, with 15 bits of fraction."""
    size = (_rising(abs(x), 8) + ((1 << 7) - (1 << 23))) >> 8
    return where(x < 0, -size, size)


def _rising(x: Tensor, bits: int) -> Tensor:
    """Interpolate the sigmoid between knots that are 2**bits apart, to 16 + `bits` bits."""
    x = minimum(x, _KNOTS - 1 << bits)
    entry = lookup((x >> bits).cast(U8), _sigmoid_table(), SUMS)
    return ((entry & 0xFFFF) << bits) + (entry >> 16) * (x & (1 << bits) - 1)


@cache
def _sigmoid_table() -> Array:
    """Each entry holds a knot in its low half, and the rise to the next in its high half.

    A knot is moved by half the error that a straight line would have midway to the next.
    """
    knots = np.arange(_KNOTS)
    here, midway, after = (
        2**16 / (1 + np.exp(-(knots + n) / _KNOTS_PER_UNIT)) for n in (0, 0.5, 1)
    )
    values = np.rint(here + (midway - (here + after) / 2) / 2).astype(I32)
    values[-1] = 0xFFFF
    return np.asarray(values | np.diff(values, append=values[-1]) << 16)


def interpolated(
    x: Tensor, function: Callable[[Array], Array], low: float, high: float, real: DType
) -> Tensor:
    """Apply a function whose results have 15 bits of fraction. The range of int16 spans its domain.

    The table is worked out in the type `real`, step by step as TFLite does it.
    """
    unit = real.type((high - low) / 0xFFFF)
    step = unit * real.type(0xFFFF) / real.type(_SEGMENTS)
    knots = real.type(low) + np.arange(_SEGMENTS + 1, dtype=real) * step
    here, midway = (function(at).astype(real) * (ONE + 1) for at in (knots, knots + step / 2))
    rounded = nearest(here).astype(real)
    errors = nearest((here[1:] + rounded[:-1]) / 2) - nearest(midway[:-1])
    table = np.clip(rounded - np.append(nearest(errors / 2), 0), -ONE - 1, ONE)
    entries, at = constant(table, I16, "table"), (x >> _SEGMENT_BITS) + _SEGMENTS // 2
    base, after = (entries.take(n).cast(I32) for n in (at, at + 1))
    rise = (after - base) * (x & (1 << _SEGMENT_BITS) - 1)
    return base + ((rise + (1 << _SEGMENT_BITS - 1)) >> _SEGMENT_BITS)
