"""Writes attention as one kernel with an online softmax, as in FlashAttention.

A block takes a tile of queries and goes through the keys a tile at a time. For each query it
keeps the highest score so far, the sum of the weights relative to that, and the weighted mean of
the values. Unlike their weighted sum, the mean cannot overflow unless the result does. The loops
written here are plain, and the rule in `schedules/gpu/attention.py` hands them to threads.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from xdsl.ir import Block, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import F32
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.schedules.gpu.attention import TILES, AttentionTile
from nnopt.lowering.schedules.gpu.plan import SYMBOLIC_SIZE
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.tile_and_fuse.attention import Attention, attention_chains
from nnopt.lowering.tile_and_fuse.calls import CallGraph
from nnopt.lowering.tile_and_fuse.kernel_writer import KernelWriter

MIN_QUERIES = 8
"""With fewer queries, as when decoding with a KV cache, a tile idles and the scores are few."""


def merge_attention(calls: CallGraph, machine: loop.GpuMachine) -> None:
    for chain, attention in attention_chains(calls):
        if (tile := choose_tile(attention, machine)) is not None:
            calls.merge(chain, partial(write_attention, attention, tile))


def choose_tile(attention: Attention, machine: loop.GpuMachine) -> AttentionTile | None:
    """The largest tile that fits and leaves a block for each processor, or else the smallest."""
    queries, width = (
        index.size_hint(attention.query.extent),
        index.size_hint(attention.channel.extent),
    )
    batch = index.product(axis.extent for axis in attention.batch)
    rows = batch * attention.query.extent
    # As elsewhere, sizes with symbols lean to the short inputs of a server.
    likely = min(index.size_hint(rows), 4 * SYMBOLIC_SIZE) if index.symbols(rows) else rows
    fitting = [tile for tile in TILES if tile.fits(attention.depth, width, machine)]
    if queries < MIN_QUERIES or not fitting:
        return None
    full = (x for x in fitting if index.size_hint(likely) >= x.queries * machine.processors)
    return next((x for x in full if x.queries <= queries), min(fitting, key=lambda x: x.queries))


def write_attention(attention: Attention, tile: AttentionTile, name: str) -> loop.KernelOp:
    writer = _AttentionWriter(attention, tile, attention.writer())
    kernel = loop.KernelOp.of(name, writer.write())
    editing.substitute(kernel, {}, kernel.extents)  # It simplifies with the ranges of the axes.
    return kernel


class _AttentionWriter:
    def __init__(self, attention: Attention, tile: AttentionTile, writer: KernelWriter) -> None:
        self.attention, self.tile, self.w = attention, tile, writer
        self.key = attention.key
        self.width = tile.padded(index.size_hint(attention.channel.extent))
        self.band = writer.axis("queries", index.ceil_div(attention.query.extent, tile.queries))
        count = index.ceil_div(self.key.extent, tile.keys)
        self.steps = writer.axis("keys", count, AxisKind.ORDERED)
        self.step = index.variable(self.steps.name)
        # A step reads one half of the peaks and masses and writes the other, so that no thread
        # can be too early.
        self.old, self.new = self.step % 2, (self.step + 1) % 2

    def write(self) -> Block:
        w, rows = self.w, self.tile.queries
        with w.loops(*self.attention.batch, self.band):
            self.peak, self.mass = w.alloc("peak", 2, rows), w.alloc("mass", 2, rows)
            self.share = w.alloc("share", rows)  # The part of the mass that earlier steps have.
            self.mix = w.alloc("mix", rows, self.width)
            self._start()
            with w.loops(self.steps):
                self.weights = w.alloc("weights", self.tile.keys, rows)
                self._score()
                self._weigh()
                self._mix()
            self._finish()
        return w.top

    def _start(self) -> None:
        w, rows = self.w, self.tile.queries
        with w.loops(w.axis("start", rows)) as (row,):
            # A finite peak keeps a tile of masked scores from giving NaN. No keys give zeros.
            w.store(w.number(float(np.finfo(F32).min)), self.peak, 0, row)
            w.store(w.inside_or(w.number(0), 0, self.key.extent, 1), self.mass, 0, row)
            w.store(w.number(0), self.share, row)
        with w.loops(w.axis("clear_row", rows), w.axis("clear", self.width)) as (row, column):
            w.store(w.number(0), self.mix, row, column)

    def _score(self) -> None:
        w, tile = self.w, self.tile
        with w.loops(w.axis("key", tile.keys), w.axis("query", tile.queries)) as (column, row):
            score = self._for_key(self.attention.score, self._query_at(row), column, -np.inf)
            w.store(score, self.weights, column, row)

    def _weigh(self) -> None:
        w, keys = self.w, self.tile.keys
        # Where NaN is zeroed, it must reach the peak, and through that the whole row.
        greatest = "max" if self.attention.zeroes_nan else "fmax"
        with w.loops(w.axis("row", self.tile.queries)) as (row,):
            with w.reduction(greatest, w.axis("high", keys)) as (column,):
                w.load(self.weights, column, row)
            high, before = w.last, w.load(self.peak, self.old, row)
            peak = w.compute(greatest, high, before)
            with w.loops(w.axis("weigh", keys)) as (column,):
                weight = self._relative(w.load(self.weights, column, row), peak)
                w.store(weight, self.weights, column, row)
            with w.reduction("add", w.axis("sum", keys)) as (column,):
                w.load(self.weights, column, row)
            added, earlier = w.last, w.load(self.mass, self.old, row)
            earlier = w.compute("mul", earlier, self._relative(before, peak))
            mass, one = w.compute("add", earlier, added), w.number(1)
            divisor = w.if_equal(mass, w.number(0), one, mass)
            inverse = w.compute("div", one, divisor)
            with w.loops(w.axis("normalize", keys)) as (column,):
                weight = w.compute("mul", w.load(self.weights, column, row), inverse)
                w.store(weight, self.weights, column, row)
            w.store(w.compute("div", earlier, divisor), self.share, row)
            w.store(peak, self.peak, self.new, row)
            w.store(mass, self.mass, self.new, row)

    def _mix(self) -> None:
        w, tile = self.w, self.tile
        axes = w.axis("mix_row", tile.queries), w.axis("channel", self.width)
        with w.loops(*axes) as (row, column):
            kept = w.compute("mul", w.load(self.share, row), w.load(self.mix, row, column))
            with w.reduction("add", w.axis("term", tile.keys)) as (term,):
                value = self._for_key(self.attention.value, self._channel_at(column), term, 0)
                w.compute("mul", w.load(self.weights, term, row), value)
            w.store(w.compute("add", kept, w.last), self.mix, row, column)

    def _finish(self) -> None:
        """Writes the last product's epilogue, and its store for the positions that exist."""
        w, attention, rows = self.w, self.attention, self.tile.queries
        store = attention.store
        with w.loops(w.axis("out_row", rows), w.axis("out", self.width)) as (row, column):
            mix = w.load(self.mix, row, column)
            if not attention.zeroes_nan:  # A row whose keys are all masked has weights of 0 / 0.
                mass = w.load(self.mass, self.steps.extent % 2, row)
                mix = w.if_equal(mass, w.number(0), w.number(np.nan), mix)
            at = self._query_at(row) | self._channel_at(column)
            result = w.copy(store.value, at, {attention.mix.result: mix})
            w.block.add_op(twin := store.clone({**w.known, store.value: result}))
            true = {attention.query: self._query(row), attention.channel: column}
            editing.substitute(twin, {axis.name: x for axis, x in true.items()}, {})
            for axis, position in true.items():
                grain = editing.grain_of(axis.extent)
                left = editing.quotient(axis.extent, grain) - position // grain
                editing.wrap([twin], w.axis(f"{axis.name}_in", index.minimum(1, left)))

    def _relative(self, score: SSAValue, peak: SSAValue) -> SSAValue:
        w = self.w
        power = w.compute("exp", w.compute("sub", score, peak))
        return w.if_equal(power, power, power, w.number(0)) if self.attention.zeroes_nan else power

    def _for_key(
        self, value: SSAValue, at: dict[str, Index], column: Index, fill: float
    ) -> SSAValue:
        """A value for one key of this step, or `fill` past the last key."""
        position, extent = self.tile.keys * self.step + column, self.key.extent
        copy = self.w.copy(value, at | _inside(self.key, position, self.tile.keys))
        whole = extent % self.tile.keys == 0
        return copy if whole else self.w.inside_or(copy, position, extent, fill)

    def _query(self, row: Index) -> Index:
        return self.tile.queries * index.variable(self.band.name) + row

    def _query_at(self, row: Index) -> dict[str, Index]:
        return _inside(self.attention.query, self._query(row), self.tile.queries)

    def _channel_at(self, column: Index) -> dict[str, Index]:
        return _inside(self.attention.channel, column, self.width)


def _inside(axis: Axis, position: Index, tile: int) -> dict[str, Index]:
    """Past the end of an axis, a tile repeats its last elements."""
    if axis.extent % tile == 0:
        return {axis.name: position}
    return {axis.name: editing.clamped(position, axis.extent, editing.grain_of(axis.extent))}
