"""Finding the operands with which `nn.rescale` gives exactly the results of a requantization.

Requantizing to a byte is a staircase of at most 255 steps, and so is `nn.rescale`. Neither ever
falls, so the two are equal if each step stands between the same two sums. For a given multiplier,
a step bounds the offset from both sides, and the search is for a multiplier at which all these
intervals meet. Such a line is seldom unique: it passes through 255 whole numbers with about 1/255
of a unit to spare, which is why the sums are shifted left to give the offset a fraction.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnopt.dialects.dtypes import I32, I64, Array, highest, lowest

MAX_LEFT = 12
"""A finer offset solves hardly any more staircases."""

MAX_RIGHT = 22
"""A byte shifted this far can be added to a product's high word with no overflow."""

_FAR = 1 << 45
"""This stands for a sum that does not exist. It can be shifted by `MAX_LEFT` in 64 bits."""

_NUDGES = [0, *(sign * n for n in sorted({int(1.3**k) for k in range(48)}) for sign in (1, -1))]
"""The multipliers that are tried lie this far from the nearest to the real one."""


@dataclass(frozen=True, eq=False)
class Staircases:
    """A rising function of sums for each channel. The arrays are i64, with a row for a channel."""

    levels: Array
    """Each step leads up to one of these results."""
    below: Array
    """The greatest sum whose result is lower than each level."""
    above: Array
    """The least sum whose result reaches each level."""
    least: Array
    most: Array
    slope: Array
    """About how much a result grows for a unit of the sum."""
    origin: Array
    """About the sum that stands for a real zero."""
    zero_point: int
    is_symmetric: bool
    """Whether halves round away from zero, so that each sign has a line of its own."""

    @staticmethod
    def of_fixed_point(
        multiplier: Array,
        shift: Array,
        sums: tuple[Array, Array],
        zero_point: int,
        limits: tuple[int, int],
        double_rounding: bool,
    ) -> Staircases:
        """Describes `nn.requantize`. A multiplier is positive, and a shift is at least 31."""
        multiplier, shift, least, most = (
            x.astype(I64)[:, None] for x in (multiplier, shift, *sums)
        )
        levels = np.arange(limits[0] + 1, limits[1] + 1, dtype=I64)
        halves = 2 * (levels - zero_point) - 1
        # The first of two roundings moves the product away from zero by up to 2^30.
        nudge = np.sign(halves) * (1 << 30) * (double_rounding & (shift > 31))
        whole, rest = np.divmod(1 << (shift - 1), multiplier)
        starts = halves * np.minimum(whole, 1 << 33) - (nudge - halves * rest) // multiplier
        return Staircases(
            levels,
            below=np.where(starts > least, np.minimum(starts - 1, most), -_FAR),
            above=np.where(starts <= most, np.maximum(starts, least), _FAR),
            least=least[:, 0],
            most=most[:, 0],
            slope=np.ldexp(multiplier[:, 0], -shift[:, 0]),
            origin=np.zeros(len(least)),
            zero_point=zero_point,
            is_symmetric=double_rounding and limits[0] < zero_point,
        )

    @staticmethod
    def of_table(
        sums: Array,
        results: Array,
        slope: float,
        origin: float,
        zero_point: int,
        limits: tuple[int, int],
    ) -> Staircases | None:
        """Describes a list of every case, unless the results fall somewhere as the sums rise."""
        order = np.lexsort((results.ravel(), sums.ravel()))
        sums, results = (x.ravel()[order].astype(I64) for x in (sums, results))
        if (np.diff(results) < 0).any():
            return None
        levels = np.arange(limits[0] + 1, limits[1] + 1, dtype=I64)
        firsts = np.searchsorted(results, levels)[None]
        below, above = np.append(-_FAR, sums)[firsts], np.append(sums, _FAR)[firsts]
        ends, line = (sums[:1], sums[-1:]), (np.array([slope]), np.array([origin]))
        return Staircases(levels, below, above, *ends, *line, zero_point, limits[0] < zero_point)

    @property
    def is_flat(self) -> Array:
        """Marks the channels that have the same result for all their sums."""
        return np.asarray(((self.below == -_FAR) | (self.above == _FAR)).all(1))

    def with_one_sum_where_flat(self) -> Staircases:
        """Gives each flat channel an ordinary slope, and the one sum that has its result there.

        The slope and the bias of such a channel are often extreme, and would suit no shared shift.
        """
        flat, reached = self.is_flat, self.above < _FAR
        slope = np.where(flat, self.slope.max(where=~flat, initial=2.0**-10), self.slope)
        results = self.levels[0] - 1 + reached.sum(1)
        sums = np.rint((results - self.zero_point) / slope).astype(I64)
        return replace(
            self,
            below=np.where(flat[:, None] & ~reached, sums[:, None], self.below),
            above=np.where(flat[:, None] & reached, sums[:, None], self.above),
            least=np.where(flat, sums, self.least),
            most=np.where(flat, sums, self.most),
            slope=slope,
        )


@dataclass(frozen=True)
class Shifts:
    """The parameters of `nn.rescale` that all its channels share."""

    left: int
    right: int
    addend: int


@dataclass(frozen=True, eq=False)
class Lines:
    """The operands of `nn.rescale`, in i64."""

    stairs: Staircases
    shifts: Shifts
    offset: Array
    multiplier: Array
    gap: Array


def fit(group: Sequence[Staircases]) -> list[Lines] | None:
    """Fits staircases of one zero point with the same shifts, so that they can share a kernel."""
    for folds_zero_point in (True, False)[group[0].is_symmetric :]:
        if (shifts := _shifts(group, folds_zero_point)) is not None:
            found = [lines for stairs in group if (lines := _search(stairs, shifts))]
            if len(found) == len(group):
                return found
    return None


def _shifts(group: Sequence[Staircases], folds_zero_point: bool) -> Shifts | None:
    """Shifts the sums as far as fits in 32 bits. An offset that holds the zero point takes more."""
    level, reach = group[0].zero_point + 0.5, 1.0
    for stairs in group:
        start = stairs.origin - folds_zero_point * level / stairs.slope
        reach = max(reach, abs(stairs.least - start).max(), abs(stairs.most - start).max())
    leading_zeros = -math.frexp(1.001 * max(x.slope.max() for x in group))[1]
    left = min(31 - math.frexp(1.001 * reach + 4)[1], MAX_LEFT)
    right = min(left + leading_zeros - 1, MAX_RIGHT)
    if left < 0 or right < 1:
        return None
    return Shifts(left, right, 0 if folds_zero_point else int(level * 2**right))


def _search(stairs: Staircases, shifts: Shifts) -> Lines | None:
    nearest = np.rint(np.ldexp(stairs.slope, 32 + shifts.right - shifts.left)).astype(I64)
    found = Lines(stairs, shifts, *np.zeros((3, len(nearest)), I64))
    rows = np.arange(len(nearest))
    for nudge in _NUDGES:
        multiplier = np.clip(nearest[rows] + nudge, 1, highest(I32))
        offset, gap, fits = _offsets(stairs, rows, shifts, multiplier)
        found.offset[rows], found.multiplier[rows], found.gap[rows] = offset, multiplier, gap
        if not len(rows := rows[~fits]):
            return found
    return None


def _offsets(
    stairs: Staircases, rows: Array, shifts: Shifts, multiplier: Array
) -> tuple[Array, Array, Array]:
    """Returns an offset and a gap for each of some channels, and whether those are exact."""

    def needed(levels: Array) -> Array:
        """The least value before the multiplication that reaches each level."""
        words = (levels << shifts.right) - shifts.addend
        return np.asarray(-((-words << 32) // multiplier[:, None]))

    steps = needed(stairs.levels)
    floors = steps - (stairs.above[rows] << shifts.left)
    ceilings = steps - (stairs.below[rows] << shifts.left) - 1
    # A step that no sum reaches, or that all have passed, bounds the offset from one side only.
    floors[stairs.above[rows] == _FAR], ceilings[stairs.below[rows] == -_FAR] = -_FAR, _FAR
    floor = int(lowest(I32)) - (stairs.least[rows] << shifts.left)
    ceiling = int(highest(I32)) - (stairs.most[rows] << shifts.left)

    def interval(among: Array) -> tuple[Array, Array]:
        low = floors.max(1, where=among, initial=-_FAR)
        high = ceilings.min(1, where=among, initial=_FAR)
        return np.maximum(low, floor), np.minimum(high, ceiling)

    is_lower = (stairs.levels <= stairs.zero_point) & stairs.is_symmetric
    low, high = interval(~is_lower)
    if not stairs.is_symmetric:
        return low, np.zeros_like(low), low <= high
    lower_low, lower_high = interval(is_lower)
    offset = np.clip(lower_low, low, high)
    gap = offset - np.clip(offset, lower_low, lower_high)
    # The lines must meet within the zero point's own step.
    room = np.minimum(-needed(np.array([stairs.zero_point]))[:, 0], highest(I32))
    return offset, gap, (low <= high) & (lower_low <= lower_high) & (gap >= 0) & (gap <= room)
