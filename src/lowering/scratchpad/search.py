"""Choosing the tile sizes of a nest for a budget of L1.

A walk starts from the whole nest and shrinks one axis at each step: the one that frees the most
memory for the least added time. The walk does not depend on the budget. So the smallest tiling on
it is exactly the smallest budget that works, and any larger one works too. The first tiling that
fits is then improved, by trading size between axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

from nnopt.dialects import index
from nnopt.lowering.scratchpad.nest import Nest, Tiling

# Rough counts of instructions on a small core.
PER_TILE = 100
PER_COPY = 80
PER_RUN = 20
PER_BYTE = 1
PER_PARTIAL_SUM = 6

REGISTER_TILE = 4
"""With fewer rows or columns than this, a tile's loads serve fewer products."""

MIN_POINTS = 64
"""A tile with less work would spend nearly all its time in the copy hooks."""

SMALL_TILE = 512
"""Above this many bytes a tile is cut further, however little work it has."""

Steps = tuple[int, ...]
"""Steps say how far down each axis's ladder of sizes the tile is."""


@cache
def _ladder(length: int) -> list[int]:
    """Tile sizes, each at least half of the one before. Divisors leave no short tile."""
    sizes = [length]
    while (last := sizes[-1]) > 1:
        half = -(-last // 2)
        counts = range(-(-length // max(3 * last // 4, 1)), length // half + 1)
        sizes.append(next((length // n for n in counts if length % n == 0), half))
    return sizes


class Search:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.names = [name for name in (*nest.axes, *nest.sum_axes) if name in nest.fixed]
        self.ladders = [_ladder(nest.extents[name]) for name in self.names]
        self._tilings: dict[Steps, list[Tiling]] = {}
        self._cost = cache(_instructions)

    def best(self, budget: int) -> Tiling | int | None:
        """Returns a tiling that fits, or else the bytes of the smallest, if there is any."""
        sizes = []
        for steps in self._walk():
            if self._fitting(steps, budget) is not None:
                return self._improved(steps, budget)
            sizes += [tiling.bytes for tiling in self._orders(steps) if tiling.is_possible]
        return min(sizes, default=None)

    def _walk(self) -> Iterator[Steps]:
        steps = (0,) * len(self.names)
        while True:
            yield steps
            now = self._quickest(steps)
            options = [x for x in self._moved(steps, 1) if self._is_worthwhile(x, now)]
            if not options:
                return
            steps = min(options, key=lambda x: self._price(now, self._quickest(x)))

    def _is_worthwhile(self, steps: Steps, larger: Tiling) -> bool:
        return self._quickest(steps).points >= MIN_POINTS or larger.bytes > SMALL_TILE

    def _price(self, before: Tiling, after: Tiling) -> tuple[bool, float]:
        """Prices a move in time per byte freed, ignoring the double buffer that a cut adds."""
        freed = _footprint(before) - _footprint(after)
        added = self._cost(after) - self._cost(before)
        return freed <= 0, added / max(freed, 1)

    def _improved(self, steps: Steps, budget: int) -> Tiling:
        best = self._fitting(steps, budget)
        assert best is not None
        grown = list(self._moved(steps, -1))
        traded = [x for larger in grown for x in self._moved(larger, 1)]
        for nearby in (*grown, *traded):
            other = self._fitting(nearby, budget)
            if other is not None and self._cost(other) < self._cost(best):
                return self._improved(nearby, budget)
        return best

    def _moved(self, steps: Steps, by: int) -> Iterator[Steps]:
        for axis, ladder in enumerate(self.ladders):
            moved = (*steps[:axis], steps[axis] + by, *steps[axis + 1 :])
            if 0 <= moved[axis] < len(ladder) and self._is_legal(moved):
                yield moved

    def _is_legal(self, steps: Steps) -> bool:
        """Ordered iterations keep their order only if all the axes before a cut one are single."""
        if not self.nest.is_ordered:
            return True
        sizes = self.nest.extents | self._sizes(steps)
        names = [*self.nest.axes, *self.nest.sum_axes]
        cut = (n for n, name in enumerate(names) if sizes[name] != self.nest.extents[name])
        return all(sizes[name] == 1 for name in names[: max(cut, default=0)])

    def _sizes(self, steps: Steps) -> dict[str, int]:
        return {x: sizes[n] for x, sizes, n in zip(self.names, self.ladders, steps, strict=True)}

    def _orders(self, steps: Steps) -> list[Tiling]:
        """Lists the loop orders worth trying, which keep either the weights or the inputs put."""
        if steps not in self._tilings:
            nest, sizes = self.nest, self._sizes(steps)
            cuts = [nest.cut(name, n) for name, n in sizes.items() if n != nest.extents[name]]
            count = sum(cut.axis in nest.axes for cut in cuts)
            own, sums = cuts[:count], cuts[count:]
            orders = [own, [own[-1], *own[:-1]]] if count > 1 and not nest.is_ordered else [own]
            self._tilings[steps] = [Tiling(nest, (*order, *sums)) for order in orders]
        return self._tilings[steps]

    def _quickest(self, steps: Steps) -> Tiling:
        return min(self._orders(steps), key=self._cost)

    def _fitting(self, steps: Steps, budget: int) -> Tiling | None:
        fitting = (x for x in self._orders(steps) if x.is_possible and x.bytes <= budget)
        return min(fitting, key=self._cost, default=None)


def _footprint(tiling: Tiling) -> int:
    partial = index.static_size(tiling.partial_sums.bytes) if tiling.partial_sums else 0
    return partial // 2 + sum(stream.box.bytes for stream in tiling.streams)


def _instructions(tiling: Tiling) -> float:
    *rows, columns = [1, *(tiling.extents[name] for name in tiling.nest.axes)]
    loads = sum(1 / min(size, REGISTER_TILE) for size in (math.prod(rows), columns))
    tile = PER_TILE + tiling.points * (2 + loads)
    if tiling.sum_cuts:
        tile += PER_PARTIAL_SUM * math.prod(rows) * columns
    total = tile * math.prod(cut.count for cut in tiling.cuts)
    for stream in tiling.streams:
        runs = 1 if tiling.nest.packable.issuperset(stream.box.accesses) else stream.box.runs
        copy = PER_COPY + PER_RUN * runs + PER_BYTE * stream.box.bytes
        total += stream.count * (stream.fetches + stream.puts) * copy
    return total
