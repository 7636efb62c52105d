"""The cost model of tile and fuse, which chooses a chain's tiles by estimating their cycles.

Tiles save the trips of the values between stages to the outer caches and back. They cost reading
the weights again for every tile, computing halos twice, and coarser tasks for the threads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import F32
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.regions import Region, Span, elements
from nnopt.lowering.tile_and_fuse.stages import ChainStage, StageTile

# The cycles that reading one byte adds to a kernel, by where it comes from. Prefetching hides a
# good part of the true time. Writing costs twice as much.
FROM_L2 = 1 / 200
FROM_L3 = 1 / 25
FROM_MEMORY = 1 / 10

STREAMED = 1 / 60
"""L3 costs less for data that each tile reads again, steadily and between much arithmetic."""

SMALL_LOOPS = 1.05
"""Arithmetic takes this much longer in a tile, whose loops have more remainders and cold starts."""

L3_SHARE = 8 << 20
"""A larger buffer is taken to go through main memory."""

MAX_TILES = 64
"""An axis is cut into at most this many tiles, unless they have size 1."""

MAY_GROW = 1.001
"""Of two equal tilings, this prefers the one whose tiles do not grow with a dynamic size."""

SERIAL_CYCLES = 100_000
"""A chain may be left with fewer tiles than threads, at small sizes, if it then takes no longer."""

Counts = dict[int, Index]
"""The number of tiles along each axis of the result that is cut, from the outermost loop in."""


@dataclass(frozen=True)
class Chain:
    stages: Sequence[ChainStage]
    links: Sequence[int]
    """Each stage but the first takes this operand from the stage before it."""

    def tiles(self, result: Region) -> list[StageTile]:
        """Infers the tile that each stage must compute for a region of the last one's result."""
        tiles = [self.stages[-1].restricted(result)]
        for stage, link in zip(self.stages[-2::-1], self.links[::-1], strict=True):
            tiles.append(stage.restricted(tiles[-1].needs(link)))
        return tiles[::-1]


@dataclass(frozen=True)
class ChainTiling:
    axes: tuple[loop.Axis, ...]
    tiles: Sequence[StageTile]
    cycles: float


def cycles_alone(stage: ChainStage, machine: loop.Machine) -> float:
    *operands, result = (index.size_hint(loop.buffer_type(x).bytes) for x in stage.kernel.args)
    moving = sum(_reading(size, machine) for size in (*operands, result, result))
    return _computing(_whole(stage), machine) + moving


def best_tiling(chain: Chain, machine: loop.Machine) -> ChainTiling | None:
    wholes = [_whole(stage) for stage in chain.stages]
    loss = (SMALL_LOOPS - 1) * sum(_computing(tile, machine) for tile in wholes)
    between = (index.size_hint(stage.buffer(-1).bytes) for stage in chain.stages[:-1])
    if loss >= sum(3 * (_reading(size, machine) - FROM_L2 * size) for size in between):
        return None  # No tiling could gain, so the search is spared.
    best, is_short = None, _smallest_run(chain, machine) <= SERIAL_CYCLES
    for sequence in _candidates(chain.stages[-1], machine.threads):
        for counts in sequence:
            has_tasks = is_short or _fewest(counts.values()) >= machine.threads
            if not has_tasks or (tiling := _estimate(chain, counts, machine)) is None:
                continue
            if best is not None and tiling.cycles > 1.2 * best.cycles:
                break  # Smaller tiles still would only repeat more work.
            best = min(best or tiling, tiling, key=lambda option: option.cycles)
    return best


def _candidates(last: ChainStage, threads: int) -> Iterator[Iterable[Counts]]:
    """Yields series of tile counts by axis, in each of which one axis is cut ever finer.

    Some others are cut into single positions. The last axis stays whole, for the vectors.
    """
    shape = last.buffer(-1).shape
    axes = [axis for axis, size in enumerate(shape[:-1]) if size != 1]
    # A batch that is typically 1 may be 32, which must make more tiles and not larger ones.
    batches = [x for x in axes if index.size_hint(shape[x]) == 1 == last.periods[x]]
    axes = [axis for axis in axes if axis not in batches][:3]
    if groups := _groups(last):
        yield [groups]
    for axis in axes:
        others = [other for other in axes if other != axis and last.periods[other] == 1]
        for number in range(len(others) + 1):
            for chosen in itertools.combinations(others, number):
                singles = {x: shape[x] for x in sorted([*batches, *chosen])}
                yield _series(last, singles, axis, threads)


def _series(last: ChainStage, singles: Counts, axis: int, threads: int) -> Iterator[Counts]:
    size, period = last.buffer(-1).shape[axis], last.periods[axis]
    if isinstance(size, int) and size % period:
        return
    all_steps = index.ceil_div(size, period)
    steps = index.size_hint(all_steps)
    tile_sizes = {-(-steps // count) for count in range(2, min(steps, MAX_TILES) + 1)}
    counts = _thinned(sorted({steps, *(-(-steps // each) for each in tile_sizes)}))
    if isinstance(size, int):
        yield from ({**singles, axis: count} for count in counts if count != 1)
        return
    uncut = (n for x, n in enumerate(last.buffer(-1).shape) if x != axis and x not in singles)
    width = index.product(n for n in uncut if not isinstance(n, int))
    for each in (max(-(-steps // count), 1) for count in sorted({1, *counts})):
        # The tiles stay about this high at any size. Where an image is narrower than is typical,
        # they grow to the same area, so that less of each is halo.
        height = index.maximum(each, each * index.size_hint(width) // index.maximum(width, 1))
        number = index.ceil_div(all_steps, height)
        if height != 1 and _fewest(singles.values()) < threads:
            number = index.minimum(threads * index.ceil_div(number, threads), all_steps)
        yield {**singles, axis: number}


def _fewest(counts: Iterable[Index]) -> int:
    """Gives the number of tiles when each dynamic axis has one."""
    return math.prod(count for count in counts if isinstance(count, int))


def _groups(last: ChainStage) -> Counts:
    """Proposes a tile for each group, if the columns come in groups behind three other axes.

    Such a tile has the same loops as the whole, and needs only its own part of the weights.
    """
    *shape, _ = last.buffer(-1).shape
    has_groups = sum(size != 1 for size in shape[:-1]) >= 3 and shape[-1] != 1
    return {len(shape) - 1: shape[-1]} if has_groups and last.periods[-2] == 1 else {}


def _thinned(counts: Sequence[int]) -> list[int]:
    """Keeps the counts that divide well among threads, and few enough to try them all."""
    kept = [1]
    for count in counts:
        if count == counts[-1] or (count % 2 == 0 and count >= 1.2 * kept[-1]):
            kept.append(count)
    return kept[1:]


def _cut(last: ChainStage, counts: Counts) -> tuple[tuple[loop.Axis, ...], Region]:
    """Cuts the result into tiles of one size. The last on an axis moves back to be full.

    Two threads may then store one element. They store the same bits, as the order of a sum does
    not depend on where in a tile it stands.
    """
    axes, region = [], [Span(0, size) for size in last.buffer(-1).shape]
    for axis, count in counts.items():
        name, period = f"{last.result_axes[axis]}_tile", last.periods[axis]
        steps = index.ceil_div(region[axis].size, period)
        each = 1 if count == steps else index.ceil_div(steps, index.maximum(count, 1))
        start = each * index.variable(name)
        start = start if each * count == steps else index.minimum(start, steps - each)
        region[axis] = Span(period * start, period * each)
        axes.append(loop.Axis(name, count))
    return tuple(axes), tuple(region)


def _estimate(chain: Chain, counts: Counts, machine: loop.Machine) -> ChainTiling | None:
    """Prices a tiling, unless its tiles are too large for the cache or too few for the threads."""
    axes, region = _cut(chain.stages[-1], counts)
    count = index.size_hint(index.product(counts.values()))
    if count < machine.threads or any(a.name in s.extents for a in axes for s in chain.stages):
        return None
    tiles = chain.tiles(region)
    *between, result = (elements(x.result) * x.stage.buffer(-1).dtype.itemsize for x in tiles)
    if sum(between) > machine.l2_bytes or not all(x.keeps_groups for x in tiles):
        return None
    if any(_cuts_vectors(tile, machine) for tile in tiles) or _remakes_table(chain, tiles, axes):
        return None

    operands = [
        (tile.needs(argument), tile.stage.buffer(argument))
        for tile, link in zip(tiles, [None, *chain.links], strict=True)
        for argument in range(len(tile.stage.reads))
        if argument != link
    ]
    sizes = [elements(part) * buffer.dtype.itemsize for part, buffer in operands]
    again = FROM_L2 if sum(sizes) + sum(between) + result <= machine.l2_bytes else STREAMED
    computing = sum(_computing(tile, machine) for tile in tiles)
    computing *= 1 if counts == _groups(chain.stages[-1]) else SMALL_LOOPS
    within = FROM_L2 if sum(between) <= machine.l2_bytes // 2 else STREAMED
    cycles = count * (computing + 3 * within * sum(between))
    cycles += 2 * _reading(index.size_hint(chain.stages[-1].buffer(-1).bytes), machine)
    for size, (part, buffer) in zip(sizes, operands, strict=True):
        whole = index.size_hint(buffer.bytes)
        stays = axes[-1].name not in index.variables(*(span.start for span in part))
        rate = FROM_MEMORY if size > L3_SHARE else again if stays else STREAMED
        cycles += _reading(whole, machine) + max(count * size - whole, 0) * rate
    # The threads take equal numbers of tiles, and on average the last ends half a tile late.
    turns = -(-count // machine.threads) + (0.25 if machine.threads > 1 else 0)
    cycles *= turns * machine.threads / count
    uncut = (
        size for axis, size in enumerate(chain.stages[-1].buffer(-1).shape) if axis not in counts
    )
    cycles *= MAY_GROW ** sum(not isinstance(size, int) for size in uncut)
    within_result = _without_overhang(chain, tiles)
    return ChainTiling(axes, within_result, cycles) if within_result else None


def _remakes_table(chain: Chain, tiles: Sequence[StageTile], axes: Sequence[loop.Axis]) -> bool:
    """Whether tiles would each compute all of a table that they read at data-dependent places.

    That takes quadratic time, however small the hints make it look.
    """
    for tile, reader, link in zip(tiles, chain.stages[1:], chain.links, strict=False):
        is_table = any(p.index is None for axis in reader.reads[link] for p in axis)
        moves_with = index.variables(*(span.start for span in tile.result))
        if is_table and not moves_with.issuperset(axis.name for axis in axes):
            return True
    return False


def _without_overhang(chain: Chain, tiles: list[StageTile]) -> list[StageTile] | None:
    """Ends the last stage's loops with its result, where a tile's last group may stick out.

    The stage before it must have one element for each group, or it would stick out as well.
    """
    last, stage = tiles[-1], chain.stages[-1]
    ends: dict[str, Index] = {}
    for name, span, period in zip(stage.result_axes, last.result, stage.periods, strict=True):
        if name is None or span.start == 0 or stage.extents[name] % period == 0:
            continue
        group = loop.Position(index.variable(name) // period)
        read = {x for axis in stage.reads[chain.links[-1]] for x in axis}
        if {x for x in read if name in index.variables(x.index or 0)} != {group}:
            return None
        ends[name] = index.minimum(span.size, stage.extents[name] - span.start)
    return [*tiles[:-1], replace(last, extents={**last.extents, **ends})]


def _smallest_run(chain: Chain, machine: loop.Machine) -> float:
    """Prices the chain with every symbol at 1, as when a language model writes one token."""
    sizes = (size for stage in chain.stages for size in stage.extents.values())
    with index.using_hints(dict.fromkeys(index.symbols(*sizes), 1)):
        return sum(cycles_alone(stage, machine) for stage in chain.stages)


def _cuts_vectors(tile: StageTile, machine: loop.Machine) -> bool:
    """Tells whether a stage gets a part of a vector of its last axis, as before a transpose."""
    sizes = zip(tile.result[-1:], tile.stage.buffer(-1).shape[-1:], strict=True)
    lanes = machine.lanes(F32)
    return any(x.size != whole and index.size_hint(x.size) % lanes for x, whole in sizes)


def _whole(stage: ChainStage) -> StageTile:
    return stage.restricted(tuple(Span(0, size) for size in stage.buffer(-1).shape))


def _computing(tile: StageTile, machine: loop.Machine) -> float:
    return tile.operations() / (2 * machine.lanes(F32))


def _reading(size: int, machine: loop.Machine) -> float:
    # With several threads, much of it lies in another core's L2.
    near = size <= machine.l2_bytes // (4 if machine.threads == 1 else 8)
    return size * (FROM_L2 if near else FROM_L3 if size <= L3_SHARE else FROM_MEMORY)
