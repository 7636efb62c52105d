"""Calibration's statistics of one tensor, and the scale and zero point chosen from them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from nnopt.abi.quantization import QuantParams
from nnopt.dialects.dtypes import F64, I64, Array
from nnopt.quantization.settings import Settings

BINS = 1 << 13

STEPS = 255

SMALLEST_SCALE = 2.0**-60
"""The product of two scales is then still an ordinary float32."""

_CANDIDATES = np.linspace(1, 0, 128, endpoint=False)
"""The search for the least error tries these fractions of each extreme."""


@dataclass
class Histogram:
    """The bins span `-reach` to `reach`, which doubles as needed, so one pass is enough.

    Zero is exact at any scale, and after a ReLU it is half of the data, so it has its own count.
    """

    reach: float = 0.0
    zeros: int = 0
    counts: Array = field(default_factory=lambda: np.zeros(BINS, I64))

    def add(self, values: Array, extreme: float) -> None:
        others = values[values != 0]
        self.zeros += values.size - others.size
        if not others.size:
            return
        self.reach = self.reach or extreme
        while self.reach < extreme:
            self.counts = np.pad(self.counts.reshape(-1, 2).sum(1), BINS // 4)
            self.reach *= 2
        places = ((others.astype(F64) / self.reach + 1) * (BINS // 2)).astype(I64)
        self.counts += np.bincount(np.minimum(places, BINS - 1), minlength=BINS)

    @property
    def edges(self) -> Array:
        return np.linspace(-self.reach, self.reach, BINS + 1)

    def percentiles(self, percent: float) -> tuple[float, float]:
        """Return the two ends beyond each of which `100 - percent` per cent of the values lie."""
        spare = (self.counts.sum() + self.zeros) * (1 - percent / 100)
        below, above = (
            np.searchsorted(x.cumsum(), spare, "right") for x in (self.counts, self.counts[::-1])
        )
        return float(self.edges[min(below, BINS // 2)]), float(
            self.edges[max(BINS - above, BINS // 2)]
        )

    def least_error(self, low: float, high: float) -> tuple[float, float]:
        """Return the range in which rounding and clipping have the least squared error."""
        present = np.flatnonzero(self.counts)
        centres, counts = self.edges[present] + self.reach / BINS, self.counts[present]
        lows, highs = low * _CANDIDATES[:, None], high * _CANDIDATES[:, None]
        under, over = np.maximum(lows - centres, 0), np.maximum(centres - highs, 0)
        clipping = (under**2 @ counts)[:, None] + over**2 @ counts
        inside = counts.sum() - ((under > 0) @ counts)[:, None] - (over > 0) @ counts
        errors = clipping + inside * ((highs.T - lows) / STEPS) ** 2 / 12
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[row, 0]), float(highs[column, 0])


@dataclass
class Observed:
    histogram: Histogram | None
    channel_axes: frozenset[int]
    """Layers need the tensor's means along these axes."""
    balanced_axis: int | None = None
    """This is the channel axis, if channels may be amplified. Their extremes are then kept."""
    headroom: float = 1
    """A min-max range is this many times wider than the extremes."""
    low: float = math.inf
    high: float = -math.inf
    _sums: dict[int, Array] = field(default_factory=dict)
    _elements: int = 0
    _lows: Array = field(default_factory=lambda: np.asarray(np.inf))
    _highs: Array = field(default_factory=lambda: np.asarray(-np.inf))

    def add(self, values: Array) -> bool:
        """Record the values, and tell whether they are finite, as they must be to count."""
        if not values.size:
            return True
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            return False
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self.histogram is not None:
            self.histogram.add(values, max(-low, high))
        self._elements += values.size
        for axis in self.channel_axes:
            others = tuple(other for other in range(values.ndim) if other != axis)
            self._sums[axis] = self._sums.get(axis, 0) + values.sum(others, F64)
        if self.balanced_axis is not None:
            others = tuple(other for other in range(values.ndim) if other != self.balanced_axis)
            self._lows = np.minimum(self._lows, values.min(others))
            self._highs = np.maximum(self._highs, values.max(others))
        return True

    def amplify(self, gains: Array) -> None:
        """Update the statistics as if each channel had been multiplied by its gain."""
        self._lows, self._highs = self._lows * gains, self._highs * gains
        self.low, self.high = float(self._lows.min()), float(self._highs.max())
        self._sums = {axis: sums * gains for axis, sums in self._sums.items()}

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(-self._lows, self._highs))

    @property
    def seen_per_channel(self) -> int:
        return self._elements // self._highs.size

    @property
    def extremes(self) -> tuple[float, float]:
        return (self.low, self.high) if self._elements else (0.0, 0.0)

    def means(self, axis: int) -> Array | None:
        sums = self._sums.get(axis)
        return None if sums is None else sums * (sums.size / self._elements)

    def qparams(self, settings: Settings) -> QuantParams:
        low, high = min(self.low, 0), max(self.high, 0)
        if self.histogram is None or low == high:
            return qparams_spanning(low * self.headroom, high * self.headroom)
        if settings.method == "mse":
            return qparams_spanning(*self.histogram.least_error(low, high))
        first, last = self.histogram.percentiles(settings.percentile)
        # If a tensor is nearly all zeros, its percentiles enclose nothing.
        if first < last:
            low, high = max(first, low), min(last, high)
        return qparams_spanning(low, high)


def qparams_spanning(low: float, high: float) -> QuantParams:
    """Cover a range that holds zero, and keep zero exact. Zero alone gets steps of 1/255."""
    scale = float(np.float32(max((high - low or 1) / STEPS, SMALLEST_SCALE)))
    return QuantParams(scale, min(round(-low / scale), STEPS) - 128)
