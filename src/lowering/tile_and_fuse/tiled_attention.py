"""Writes attention for a CPU as one kernel, in which a tile of queries holds whole rows of scores.

A task takes one head, or a share of its queries. It packs the head's keys into panels once, and
then goes through its tiles: scores, their exponentials in place, and the weighted values. Only
those are divided by the sum of the weights, as they are far fewer than the scores. If that order
overflows, the tile's weights are divided first, and it is multiplied again.

Scratch memory is padded to whole register tiles, so few loops need code for a remainder. The
loops are plain, and `schedules/cpu/attention.py` marks them. Few queries take `split_keys.py`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from xdsl.ir import SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import F32
from nnopt.dialects.index import Index, ceil_div, minimum
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.schedules.cpu.attention import LANE, ROW, SHARE, STEP
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.tile_and_fuse.attention import Attention, attention_chains
from nnopt.lowering.tile_and_fuse.calls import CallGraph, outside_operands
from nnopt.lowering.tile_and_fuse.kernel_writer import KernelWriter, part_length, root_of
from nnopt.lowering.tile_and_fuse.masked_keys import KeySkipper
from nnopt.lowering.tile_and_fuse.query_tiles import MIN_ROWS, QueryTiles
from nnopt.lowering.tile_and_fuse.split_keys import SplitKeysWriter

MAX_HEAD_SIZE = 512
"""With wider heads, the scores are a small part of the work, and the packed keys are large."""

NEAR = 128
"""Values are read in place if those of one key are at most so many elements from the next."""

CHUNK = 128
"""The values of this many keys stay in L1 while a tile's queries are multiplied with them."""


def merge_attention(calls: CallGraph, machine: loop.Machine) -> None:
    for chain, attention in attention_chains(calls) if machine.lanes(F32) > 1 else ():
        tiles = QueryTiles.of(attention, machine)
        if _pays(attention, tiles, machine) and not _has_weights(
            attention, outside_operands(chain)
        ):
            calls.merge(chain, partial(_write_attention, attention, tiles))


def _pays(attention: Attention, tiles: QueryTiles, machine: loop.Machine) -> bool:
    """It does not for a handful of queries, or if the scores are sure to stay in the cache."""
    axes = *attention.batch, attention.query, attention.key
    scores = F32.itemsize * index.product(axis.extent for axis in axes)
    is_small = isinstance(scores, int) and scores < machine.l2_bytes // 8
    is_wide = max(attention.depth, index.size_hint(attention.channel.extent)) > MAX_HEAD_SIZE
    decodes = tiles.has_many == 0 and bool(index.symbols(attention.key.extent))
    return (decodes or index.size_hint(tiles.rows) >= MIN_ROWS) and not is_small and not is_wide


def _has_weights(attention: Attention, operands: Sequence[SSAValue]) -> bool:
    """Dense layers around a softmax look like attention, but their weights are packed already."""
    pairs = zip(attention.buffers, operands, strict=False)
    constants = {
        x for x, given in pairs if isinstance(loop.underlying(given).owner, loop.ConstantOp)
    }

    def is_weight(element: SSAValue) -> bool:
        """A narrow weight is decoded from its loads, and those of its scale and zero point."""
        steps = editing.sources(element, root_of(element))
        buffers = {op.buffer for op in steps if isinstance(op, loop.LoadOp)}
        return bool(buffers) and buffers <= constants

    return is_weight(attention.operands[1]) or is_weight(attention.value)


def _write_attention(attention: Attention, tiles: QueryTiles, name: str) -> loop.KernelOp:
    writer = attention.writer()
    if tiles.has_many != 0:
        _AttentionWriter(attention, tiles, writer).write()
    if tiles.has_many != 1:
        SplitKeysWriter(attention, tiles, writer).write()
    kernel = loop.KernelOp.of(name, writer.top)
    editing.substitute(kernel, {}, kernel.extents)  # It simplifies with the ranges of the axes.
    return kernel


class _AttentionWriter:
    def __init__(self, attention: Attention, tiles: QueryTiles, writer: KernelWriter) -> None:
        self.attention, self.tiles, self.w = attention, tiles, writer
        self.lanes, self.width = tiles.lanes, index.static_size(attention.channel.extent)
        self.panel = tiles.panel
        self.all_vectors = ceil_div(attention.key.extent, self.lanes)

    def write(self) -> None:
        w, tiles = self.w, self.tiles
        skipper = KeySkipper(self.attention, tiles, w)
        many = [w.axis("many", tiles.has_many)] if tiles.has_many != 1 else []
        with w.loops(*many, *tiles.heads, w.axis(SHARE, tiles.shares)) as (*_, share):
            self._pack_keys()
            self._pack_values()
            with skipper.for_head(), w.loops(w.axis("turn", tiles.turns(share))) as (turn,):
                # The shares interleave, since later queries see more keys under a causal mask.
                self.first = tiles.height * (tiles.shares * turn + share)
                self.rows = minimum(tiles.height, tiles.rows - self.first)
                self._pack_queries()
                with skipper.for_tile(self.queries, self.first, self.rows) as skipped:
                    self.vectors = self.all_vectors - skipped
                    self.keys = self.attention.key.extent
                    if skipped != 0:
                        self.keys = minimum(self.keys, self.lanes * self.vectors)
                    self._score()
                    self._weigh()
                    self._mix()
                    self._finish()

    # Positions

    def _query_at(self, row: Index) -> dict[str, Index]:
        return self.tiles.position(self.first + row)

    def _key_at(self, key: Index, term: Index) -> dict[str, Index]:
        return {self.attention.key.name: key, self.attention.product.names[0]: term}

    @property
    def _padded_rows(self) -> Index:
        height = self.tiles.registers.rows
        return height * ceil_div(self.rows, height)

    @contextmanager
    def _register_tiles(self, *outer: Axis, columns: Index) -> Iterator[tuple[Index, Index]]:
        """Loops over the rows in register tiles, and gives a row and a lane."""
        w, height = self.w, self.tiles.registers.rows
        axes = w.axis("tile", ceil_div(self.rows, height)), w.axis(ROW, height)
        with w.loops(*outer, *axes, w.axis(LANE, columns)) as (*_, tile, row, lane):
            yield height * tile + row, lane

    # Packing

    def _pack_keys(self) -> None:
        """Transposes the keys into panels that are as wide as a register tile."""
        w, attention, lanes = self.w, self.attention, self.lanes
        count, depth, (_, element) = attention.key.extent, attention.depth, attention.operands
        self.panels = w.alloc("keys", ceil_div(count, self.panel), depth, self.panel)
        strips, bands = w.axis("strip", self.all_vectors), w.axis("band", ceil_div(depth, lanes))
        strip, band = editing.variables_of([strips, bands])
        transposes = attention.stride(element, attention.key) != 1
        axes = (
            w.axis(ROW if transposes else "term", part_length(depth, lanes, band)),
            w.axis(LANE, lanes if transposes else part_length(count, lanes, strip)),
        )
        with w.loops(strips, bands, *axes) as (*_, row, lane):
            key, term = lanes * strip + lane, lanes * band + row
            # A square that is transposed must be full, so the last one repeats the last key.
            source = minimum(key, count - 1) if transposes else key
            value = w.copy(element, self._key_at(source, term))
            w.store(value, self.panels, *self._in_panels(strip, term, lane))

    def _in_panels(self, strip: Index, term: Index, lane: Index) -> tuple[Index, ...]:
        vectors = self.tiles.registers.vectors
        return strip // vectors, term, self.lanes * (strip % vectors) + lane

    def _pack_values(self) -> None:
        """Copies values that lie far apart, where they share cache sets and are not prefetched."""
        w, attention, self.values = self.w, self.attention, None
        step = attention.stride(attention.value, attention.key)
        if isinstance(step, int) and self.width <= step <= NEAR:
            return
        panels, length = w.axis("panel", ceil_div(self.width, self.panel)), self.panel
        self.values = w.alloc(
            "values", panels.extent, attention.key.extent, min(length, self.width)
        )
        columns = w.axis("channel", part_length(self.width, length, index.variable(panels.name)))
        with w.loops(w.axis("key", attention.key.extent), panels, columns) as (key, panel, column):
            value = attention.value_at(w, key, length * panel + column)
            w.store(value, self.values, panel, key, column)

    def _pack_queries(self) -> None:
        w, attention = self.w, self.attention
        self.queries = w.alloc("queries", self.tiles.height, attention.depth)
        rows, terms = w.axis("query", self._padded_rows), w.axis("term", attention.depth)
        with w.loops(rows, terms) as (row, term):
            at = self._query_at(row) | {attention.product.names[0]: term}
            w.store(w.copy(attention.operands[0], at), self.queries, row, term)

    # Scores

    def _score(self) -> None:
        w, lanes, count = self.w, self.lanes, self.attention.key.extent
        # Rows that lie an odd number of vectors apart fall in different cache sets.
        self.scores = w.alloc("scores", self.tiles.height, lanes * (self.all_vectors // 2 * 2 + 1))
        if count % lanes != 0:
            last = w.axis("partial", minimum(1, count % lanes))
            with w.loops(last, w.axis("query", self._padded_rows), w.axis(LANE, lanes)) as axes:
                w.store(w.number(-math.inf), self.scores, axes[1], count // lanes * lanes + axes[2])

        whole, vectors = self.keys // self.panel, self.tiles.registers.vectors
        if whole != 0:
            panel = index.variable((panels := w.axis("panel", whole)).name)
            with self._register_tiles(panels, columns=self.panel) as (row, lane):
                self._multiply(row, vectors * panel, lane)
        if (left := self.vectors - vectors * whole) != 0:
            # The last keys go one vector at a time, so that no lanes idle but those of the last.
            strip = vectors * whole + index.variable((strips := w.axis("strip", left)).name)
            with self._register_tiles(strips, columns=part_length(count, lanes, strip)) as (
                row,
                lane,
            ):
                self._multiply(row, strip, lane)

    def _multiply(self, row: Index, strip: Index, lane: Index) -> None:
        w, depth = self.w, self.attention.depth
        steps = 2 - depth % 2
        with w.reduction("add", w.axis("steps", depth // steps), w.axis(STEP, steps)) as at:
            term = steps * at[0] + at[1]
            key = w.load(self.panels, *self._in_panels(strip, term, lane))
            w.compute("mul", w.load(self.queries, row, term), key)
        self._store_score(row, self.lanes * strip + lane)

    def _store_score(self, row: Index, key: Index) -> None:
        """Scales and masks the product that was written last."""
        score = self.attention.score_at(self.w, self.w.last, self._query_at(row), key)
        self.w.store(score, self.scores, row, key)

    # Softmax

    def _weigh(self) -> None:
        w, lanes = self.w, self.lanes
        self.mass = w.alloc("mass", self.tiles.height)
        # Several rows go side by side, as each step of a row waits for the one before.
        abreast = 3 if self.tiles.registers.rows == 6 else self.tiles.registers.rows
        count = self._padded_rows
        band = index.variable((bands := w.axis("band", ceil_div(count, abreast))).name)

        def along_row() -> tuple[Axis, Axis]:
            return w.axis("strip", self.vectors), w.axis(LANE, lanes)

        with w.loops(bands, w.axis(ROW, part_length(count, abreast, band))) as (_, within):
            row = abreast * band + within
            with w.reduction("fmax", *along_row()) as (strip, lane):
                w.load(self.scores, row, lanes * strip + lane)
            peak = w.last
            with w.loops(*along_row()) as (strip, lane):
                shifted = w.compute("sub", w.load(self.scores, row, lanes * strip + lane), peak)
                w.store(w.compute("exp", shifted), self.scores, row, lanes * strip + lane)
            with w.reduction("add", *along_row()) as (strip, lane):
                w.load(self.scores, row, lanes * strip + lane)
            w.store(w.last, self.mass, row)
        if self.attention.zeroes_nan:
            self._zero_undefined_rows()

    def _zero_undefined_rows(self) -> None:
        """Where the sum is NaN, so is every weight, and the model replaces those with zeros."""
        w = self.w
        with w.loops(w.axis("query", self.rows)) as (row,):
            mass = w.load(self.mass, row)
            with w.let("defined", w.test("eq", mass, mass), 1) as defined:
                strips = w.axis("strip", (1 - defined) * self.vectors)
                with w.loops(strips, w.axis(LANE, self.lanes)) as (strip, lane):
                    w.store(w.number(0), self.scores, row, self.lanes * strip + lane)

    # Values

    def _mix(self) -> None:
        """Sums the weighted values, and does so once more if a sum was not finite."""
        w = self.w
        self.mixed = w.alloc("mixed", self.tiles.height, self.width)
        checksum = w.alloc("checksum", 1)
        w.store(w.number(math.nan), checksum, 0)
        with (
            w.loops(w.axis("attempt", 2, AxisKind.ORDERED)),
            self._unless_finite(w.load(checksum, 0)),
        ):
            with w.loops(w.axis("query", self._padded_rows), w.axis("channel", self.width)) as at:
                w.store(w.number(0), self.mixed, *at)
            self._add_values()
            w.store(total := self._sum_of_rows(0, self.rows), checksum, 0)
            with self._unless_finite(total):
                self._normalise_overflowed_rows()

    @contextmanager
    def _unless_finite(self, value: SSAValue) -> Iterator[None]:
        w = self.w
        is_finite = w.test("lt", w.compute("abs", value), w.number(math.inf))
        with w.let("finite", is_finite, 1) as finite, w.loops(w.axis("once", 1 - finite)):
            yield

    def _sum_of_rows(self, first: Index, count: Index) -> SSAValue:
        w = self.w
        panel = index.variable((panels := w.axis("panel", ceil_div(self.width, self.panel))).name)
        lanes = w.axis(LANE, part_length(self.width, self.panel, panel))
        with w.reduction("add", w.axis("query", count), panels, lanes) as (row, _, lane):
            w.load(self.mixed, first + row, self.panel * panel + lane)
        return w.last

    def _normalise_overflowed_rows(self) -> None:
        """Other rows keep their weights, so that none is rounded differently for a neighbour."""
        w = self.w
        with (
            w.loops(w.axis("query", self.rows)) as (row,),
            self._unless_finite(self._sum_of_rows(row, 1)),
        ):
            share = self._share(row)
            with w.loops(w.axis("strip", self.vectors), w.axis(LANE, self.lanes)) as (strip, lane):
                at = row, self.lanes * strip + lane
                w.store(w.compute("mul", w.load(self.scores, *at), share), self.scores, *at)
            w.store(w.number(1), self.mass, row)

    def _share(self, row: Index) -> SSAValue:
        """Gives the factor that normalises a row's weights."""
        w, greater = self.w, "fmax" if self.attention.zeroes_nan else "max"
        # The largest weight is 1, so only a row without keys has less.
        mass = w.compute(greater, w.load(self.mass, row), w.number(1))
        return w.compute("div", w.number(1), mass)

    def _add_values(self) -> None:
        w = self.w
        chunks = w.axis("chunk", ceil_div(self.keys, CHUNK), AxisKind.ORDERED)
        panels = w.axis("panel", ceil_div(self.width, self.panel))
        chunk, panel = editing.variables_of([chunks, panels])
        columns = part_length(self.width, self.panel, panel)
        with self._register_tiles(chunks, panels, columns=columns) as (row, lane):
            channel = self.panel * panel + lane
            with w.reduction("add", w.axis("term", part_length(self.keys, CHUNK, chunk))) as (
                term,
            ):
                weight = w.load(self.scores, row, key := CHUNK * chunk + term)
                if self.values is not None:
                    w.compute("mul", weight, w.load(self.values, panel, key, lane))
                else:
                    w.compute("mul", weight, self.attention.value_at(w, key, channel))
            total = w.compute("add", w.last, w.load(self.mixed, row, channel))
            w.store(total, self.mixed, row, channel)

    def _finish(self) -> None:
        """Normalises the result, and writes the last product's epilogue."""
        w, attention = self.w, self.attention
        with w.loops(w.axis("query", self.rows), w.axis("channel", self.width)) as (row, channel):
            mix = w.compute("mul", w.load(self.mixed, row, channel), self._share(row))
            at = self._query_at(row) | {attention.channel.name: channel}
            attention.store_at(w, mix, at)
