"""Packs buffers of known sizes and lifetimes into as few bytes as possible.

The problem is NP-hard, but the largest live set is a lower bound that a network can usually reach.
Greedy orders come first, and the search stops as soon as one is close to that bound. Otherwise a
backtracking search tries smaller and smaller arenas. It places the buffers in the program's order,
each at one end of a gap, and remembers the arrangements of live buffers that led nowhere.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

from nnopt.lowering.analysis.overlap import Overlap

MAX_RIVALS = 50_000
"""With more pairs of buffers that live together, packing would slow compilation down."""


@dataclass(eq=False)
class Region:
    """Memory that must be placed."""

    size: int
    life: range
    ceiling: float = math.inf
    """It must end at or below this offset."""
    trails: dict[Region, Overlap] = field(default_factory=dict)
    """It may overlap these regions, which die in the step that first writes it."""


Offsets: TypeAlias = dict[Region, int]


@dataclass(frozen=True)
class Effort:
    tolerance: float
    """A plan within this share of the lower bound is good enough."""
    attempts: int
    """The search tries this many sizes of arena."""
    backtracks: int
    """Each attempt gives up after this many."""


QUICK, THOROUGH = Effort(0.01, 3, 100), Effort(0, 12, 1500)


def extent(offsets: Mapping[Region, int]) -> int:
    return max((at + region.size for region, at in offsets.items()), default=0)


def rivals_of(regions: Iterable[Region]) -> dict[Region, list[Region]] | None:
    """Lists the regions that live at the same time as each, in the order in which they are born."""
    rivals: dict[Region, list[Region]] = {}
    alive, pairs = list[Region](), 0
    for region in sorted(regions, key=lambda x: (x.life.start, x.life.stop)):
        alive = [x for x in alive if x.life.stop > region.life.start]
        if (pairs := pairs + len(alive)) > MAX_RIVALS:
            return None
        rivals[region] = list(alive)
        for other in alive:
            rivals[other].append(region)
        alive.append(region)
    return rivals


def extended(known: Offsets, more: Sequence[Region]) -> Offsets:
    """Adds regions without a ceiling to a plan, each as low as it fits."""
    if (rivals := rivals_of([*known, *more])) is None:
        ends = accumulate((x.size for x in more), initial=extent(known))
        return known | dict(zip(more, ends, strict=False))
    return _Packer(rivals).greedy(sorted(more, key=lambda x: -x.size), known) or {}


def pack(known: Offsets, alignment: int, effort: Effort) -> Offsets:
    """Improves on a plan that is valid already. Sizes, leads and periods must be aligned."""
    if (rivals := rivals_of(known)) is None:
        return known
    packer, best = _Packer(rivals), known
    low = packer.lower_bound()
    good_enough = low * (1 + effort.tolerance)
    for order in packer.greedy_orders():
        if extent(best) <= good_enough:
            return best
        best = min(best, packer.greedy(order, {}) or best, key=extent)
    capacity = low
    for _ in range(effort.attempts):
        if extent(best) <= max(low, good_enough):
            break
        if found := packer.search(capacity, effort.backtracks):
            best = found
        else:
            low = capacity + alignment
        capacity = (low + extent(best)) // 2 // alignment * alignment
    return best


class _Packer:
    def __init__(self, rivals: Mapping[Region, Sequence[Region]]) -> None:
        self._rivals, self._regions = rivals, list(rivals)
        self._older = self._preceding(self._regions)
        self._loads = [*map(self._load, self._regions, self._older)]
        """The least memory that the live regions need, as each one is born."""

    @staticmethod
    def _load(region: Region, older: Sequence[Region]) -> int:
        alive = {region, *older}
        saved = sum(
            min(x.size - min(o.lead for o in trails.values()), sum(y.size for y in trails))
            for x in alive
            if (trails := {y: overlap for y, overlap in x.trails.items() if y in alive})
        )
        return sum(x.size for x in alive) - saved

    def lower_bound(self) -> int:
        return max(self._loads, default=0)

    def greedy_orders(self) -> Iterator[list[Region]]:
        """The largest first, then those of the fullest steps first, then the longest lived."""
        by_size = sorted(self._regions, key=lambda x: -x.size)
        yield by_size
        fullest = dict(zip(self._regions, self._loads, strict=True))
        for older, load in zip(self._older, self._loads, strict=True):
            fullest.update({x: load for x in older if load > fullest[x]})
        yield sorted(by_size, key=lambda x: -fullest[x])
        yield sorted(by_size, key=lambda x: -x.size * len(x.life))

    def greedy(self, order: Iterable[Region], placed: Offsets) -> Offsets | None:
        offsets = dict(placed)
        for region in order:
            if (at := next(self._places(region, offsets, 1 << 62), None)) is None:
                return None
            offsets[region] = at
        return offsets

    @cached_property
    def _search_order(self) -> list[tuple[Region, list[Region]]]:
        """Lists the regions by birth, each with the rivals that precede it.

        The first with a ceiling has the least choice, so it goes before any without one.
        """
        first = next((x for x in self._regions if x.ceiling < math.inf), None)
        order = sorted(self._regions, key=lambda x: x is not first)
        return list(zip(order, self._preceding(order), strict=True))

    def _preceding(self, order: Sequence[Region]) -> list[list[Region]]:
        numbers = {region: number for number, region in enumerate(order)}
        return [[x for x in self._rivals[r] if numbers[x] < n] for r, n in numbers.items()]

    def search(self, capacity: int, backtracks: int) -> Offsets | None:
        offsets: Offsets = {}
        order = self._search_order
        untried: list[list[int]] = []
        seen: set[tuple[int, ...]] = set()
        while (depth := len(offsets)) < len(self._regions):
            region, older = order[depth]
            if len(untried) == depth:
                # Only the regions that are still alive matter to what follows.
                state = (depth, *map(offsets.__getitem__, older))
                places = [] if state in seen else [*self._places(region, offsets, capacity)]
                # The ends of the arena are tried first, as they leave the largest gap.
                places.sort(key=lambda at: (-min(at, capacity - region.size - at), at))
                seen.add(state)
                untried.append(places)
            if untried[-1]:
                offsets[region] = untried[-1].pop()
            elif offsets and (backtracks := backtracks - 1) >= 0:
                untried.pop()
                offsets.popitem()
            else:
                return None
        return offsets

    def _places(self, region: Region, offsets: Offsets, capacity: int) -> Iterator[int]:
        """Yields the lowest and the highest offset in each gap that the region fits, going up."""
        barred, partners = list[tuple[int, int]](), list[Region]()
        for other in self._rivals[region]:
            if (at := offsets.get(other)) is not None:
                below, above = region.trails.get(other), other.trails.get(region)
                low = at - (below.lead if below else region.size)
                barred.append((low, at + (above.lead if above else other.size)))
                partners += [other] if below or above else []
        top, start = int(min(capacity, region.ceiling)) - region.size, 0
        for low, high in (*sorted(barred), (top, top)):
            if start <= (stop := min(low, top)):
                ends = (
                    self._in_step(region, x, offsets, partners, up)
                    for x, up in ((start, True), (stop, False))
                )
                yield from dict.fromkeys(x for x in ends if start <= x <= stop)
            start = max(start, high)

    @staticmethod
    def _in_step(
        region: Region, at: int, offsets: Offsets, partners: Sequence[Region], upwards: bool
    ) -> int:
        """Moves an offset until each overlap with a partner has a whole number of periods."""
        while True:
            before = at
            for other in partners:
                if overlap := region.trails.get(other):
                    at = offsets[other] - _rounded(
                        offsets[other] - at, overlap, region, other, not upwards
                    )
                else:
                    at = offsets[other] + _rounded(
                        at - offsets[other], other.trails[region], other, region, upwards
                    )
            if at == before:
                return at


def _rounded(lead: int, overlap: Overlap, result: Region, operand: Region, upwards: bool) -> int:
    """Gives the nearest lead in one direction at which a result and its operand may lie."""
    if lead >= result.size or lead <= -operand.size:
        return lead
    if lead < overlap.lead:
        return overlap.lead if upwards else -operand.size
    spare = (lead - overlap.lead) % overlap.period
    return min(lead + overlap.period - spare, result.size) if upwards and spare else lead - spare
