"""Evening out the channels of attention's keys or values while the model runs.

All elements of a scaled row get the same absolute error, so a channel that dwarfs the others would
take their digits. Each channel is therefore divided by a power of two first, which is exact.
"""

from __future__ import annotations

import math

import numpy as np

from nnopt.dialects.dtypes import F32, I32
from nnopt.dialects.nn.builder import Tensor, maximum, minimum, where

_LARGEST = float(np.finfo(F32).max)
_FRACTION_BITS = 23
_NOT_FINITE = 255
"""This is the biased exponent of infinity and NaN. That of zero and of subnormals is 0."""

_PEAK_OVER_MEAN = 3
"""A bell curve's largest samples are about so many powers of two over their geometric mean."""
_MAX_SHIFT = 60
"""A scale is at most so many powers of two under its channel's peak, or under the common scale."""


def equalized(rows: Tensor, is_seen: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the rows over their channels' scales, and those scales as one row.

    Only the rows that are seen count. The others may be far larger, so they saturate.
    """
    exponents = _scale_exponents(rows, is_seen)
    scales, inverses = (
        (x << _FRACTION_BITS).bitcast(F32) for x in (exponents, _NOT_FINITE - 1 - exponents)
    )
    quotients = minimum(maximum(rows * inverses, -_LARGEST), _LARGEST)
    return where(abs(rows) < math.inf, quotients, rows), scales


def _scale_exponents(rows: Tensor, is_seen: Tensor | None) -> Tensor:
    """Each scale is the one nearest to the common scale, from its channel's usual size to its peak.

    So a channel shrinks only if it is large in most rows, and grows only if it is small in all.
    A few outliers move no scale, and cost digits only in their own rows.
    """
    exponents = (rows.bitcast(I32) >> _FRACTION_BITS) & _NOT_FINITE
    is_counted = exponents < _NOT_FINITE
    exponents = where(is_counted if is_seen is None else is_counted & is_seen, exponents, 0)
    peaks, usual = exponents.reduce("max", -2), _mean_of_positive(exponents, -2)
    common = _mean_of_positive(usual, -1)
    chosen = minimum(maximum(usual, common) + _PEAK_OVER_MEAN, peaks)
    chosen = maximum(chosen, maximum(peaks, common) - _MAX_SHIFT)
    return minimum(maximum(chosen, 1), _NOT_FINITE - 2)  # Its inverse must be normal too.


def _mean_of_positive(x: Tensor, axis: int) -> Tensor:
    count = maximum(minimum(x, 1).reduce("sum", axis), 1)
    return (x.reduce("sum", axis) + (count >> 1)) / count
