"""The tiles of a product whose rows or columns are dynamic.

No one tile suits both a single token and a long batch. So such a product gets a few versions, each
for a range of sizes. The grids of all but one are empty in any call, and are not launched.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, combinations, pairwise

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.schedules.gpu.tile_costs import Problem, TileChoice, choices_for, cycles

MOST_VERSIONS = 4
"""Each is a kernel to compile."""

WORTHWHILE_GAIN = 1.05
"""A further version must speed up the geometric mean over all sizes by this much."""

LARGE_SIZE = 1 << 14
"""With this many rows or columns, any product fills the device."""

FEW_PIXELS = 64
"""Three symbols are an image's batch, height and width, and seldom give fewer rows than this."""

LEAST_SAMPLES = 7
"""A convolution starts with many rows, and is still priced up to a batch of 64."""


def choose_versions(
    problem: Problem, extent: Index, are_rows: bool, machine: loop.GpuMachine
) -> tuple[list[TileChoice], list[int]]:
    """Gives the tile of each version, and the largest extent of each but the last."""
    sizes = _sample_sizes(extent)
    # Only the last version has no bound on its partial results.
    *bounded, last = (
        replace(problem, rows=size) if are_rows else replace(problem, columns=size)
        for size in sizes
    )
    spans = _best_spans((*(replace(x, shortest_slice=0) for x in bounded), last), machine)
    return [choice for _, choice in spans], [sizes[end - 1] for end, _ in spans[:-1]]


def _sample_sizes(extent: Index) -> list[int]:
    """Starts from the extent when all symbols are 1, and doubles it."""
    least = index.static_size(extent, dict.fromkeys(index.symbols(extent), 1))
    if len(index.symbols(extent)) > 2:
        least = max(least, FEW_PIXELS)
    sizes, most = [min(max(least, 1), LARGE_SIZE)], index.bounds(extent).high
    while sizes[-1] < most and (sizes[-1] < LARGE_SIZE or len(sizes) < LEAST_SAMPLES):
        sizes.append(2 * sizes[-1])
    return sizes


@lru_cache(maxsize=256)
def _best_spans(
    problems: tuple[Problem, ...], machine: loop.GpuMachine
) -> list[tuple[int, TileChoice]]:
    """Cuts problems of rising size into runs that share a tile. Gives each run's end and tile."""
    allowed, count = [choices_for(problem, machine) for problem in problems], len(problems)
    totals = {
        choice: [*accumulate((math.log(cycles(x, choice, machine)) for x in problems), initial=0)]
        for choice in allowed[0]
    }

    def best_for(start: int, end: int) -> tuple[float, TileChoice]:
        options = ((totals[x][end] - totals[x][start], x) for x in allowed[end - 1])
        return min(options, key=lambda option: option[0])

    best = {span: best_for(*span) for span in combinations(range(count + 1), 2)}
    plans = (
        [*pairwise((0, *cuts, count))]
        for number in range(MOST_VERSIONS)
        for cuts in combinations(range(1, count), number)
    )
    price = count * math.log(WORTHWHILE_GAIN)
    spans = min(plans, key=lambda plan: sum(best[span][0] + price for span in plan))
    return [(end, best[start, end][1]) for start, end in spans]
