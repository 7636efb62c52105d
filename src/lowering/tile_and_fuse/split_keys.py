"""Writes attention for a few queries, as in decoding, with the keys split among the threads.

Such attention waits for memory, and has too few heads to share out. So a task takes one chunk of
one head's keys, reads each key and value once for all its queries, and gives their softmax over
that chunk alone. A second loop weighs the chunks by their peaks and sums, as in an online softmax.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index, ceil_div
from nnopt.dialects.loop import Axis
from nnopt.lowering.schedules.cpu.attention import LANE, ROW, SHARE
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import CACHE_LINE
from nnopt.lowering.tile_and_fuse.attention import Attention
from nnopt.lowering.tile_and_fuse.kernel_writer import KernelWriter, part_length, root_of
from nnopt.lowering.tile_and_fuse.query_tiles import QueryTiles

CHUNK = 128
"""A task takes this many keys. It does not depend on the threads, so neither does the rounding."""

MAX_ABREAST = 8
"""At most this many heads of a group have their sums in registers at once."""

_LOWEST = float(np.finfo(np.float32).min)


class SplitKeysWriter:
    """Its loops run only if the rows are few. See `QueryTiles.has_many`."""

    def __init__(self, attention: Attention, tiles: QueryTiles, writer: KernelWriter) -> None:
        self.attention, self.tiles, self.w = attention, tiles, writer
        self.lanes, self.width = tiles.lanes, index.static_size(attention.channel.extent)
        self.chunks = ceil_div(attention.key.extent, CHUNK)
        self.most_rows = int(min(index.bounds(tiles.rows).high, tiles.fewest_many - 1))
        self.abreast = max(n for n in range(1, MAX_ABREAST + 1) if tiles.group % n == 0)

    def write(self) -> None:
        w, shape = self.w, (*(x.extent for x in self.tiles.heads), self.chunks, self.most_rows)
        self.peaks, self.masses = w.alloc("peaks", *shape), w.alloc("masses", *shape)
        self.parts = w.alloc("parts", *shape, self.width)
        with self._for_heads(chunks := w.axis("chunk", self.chunks)):
            self.chunk = index.variable(chunks.name)
            self.count = part_length(self.attention.key.extent, CHUNK, self.chunk)
            self._score()
            self._weigh()
            self._mix()
        with self._for_heads():
            self._combine()

    @contextmanager
    def _for_heads(self, *chunks: Axis) -> Iterator[None]:
        """The tasks follow the keys in memory, where a cache may have its heads innermost."""
        w, attention = self.w, self.attention
        heads = [w.axis(axis.name, axis.extent) for axis in self.tiles.heads]
        self.head = editing.variables_of(heads)
        self.at = dict(zip((axis.name for axis in self.tiles.heads), self.head, strict=True))
        load = _sole_load(attention.operands[1])
        is_first = load and attention.key.name in index.variables(*load.indices[:1])
        few = w.axis("few", 1 - self.tiles.has_many)
        with w.loops(
            few, *([*chunks, *heads] if is_first else [*heads, *chunks]), w.axis(SHARE, 1)
        ):
            yield

    def _query_at(self, row: Index) -> dict[str, Index]:
        return self.at | self.tiles.position(row, is_inside=True)

    def _key_at(self, key: Index, **more: Index) -> dict[str, Index]:
        return {**self.at, self.attention.key.name: CHUNK * self.chunk + key, **more}

    def _rows_abreast(self) -> tuple[Index, Axis, Axis]:
        bands = self.w.axis("band", self.tiles.rows // self.abreast)
        band, row = editing.variables_of([bands, rows := self.w.axis(ROW, self.abreast)])
        return self.abreast * band + row, bands, rows

    def _in_vectors(self, length: Index) -> tuple[Index, Axis, Axis]:
        strip = index.variable((strips := self.w.axis("strip", ceil_div(length, self.lanes))).name)
        lanes = self.w.axis(LANE, part_length(length, self.lanes, strip))
        return self.lanes * strip + index.variable(lanes.name), strips, lanes

    def _prefetch(
        self, element: SSAValue, at: Mapping[str, Index], along: str, length: int
    ) -> None:
        """Fetch one key or value, where that is one run of memory."""
        if (load := _sole_load(element)) and index.stride_along(load.offset, along) == 1:
            start = index.substitute(load.offset, {**at, along: 0})
            for offset in range(0, length, CACHE_LINE // loop.dtype_of(load.result).itemsize):
                self.w.block.add_op(loop.PrefetchOp.of(self.w.known[load.buffer], start + offset))

    def _score(self) -> None:
        w, attention = self.w, self.attention
        (query, element), term, depth = (
            attention.operands,
            attention.product.names[0],
            attention.depth,
        )
        queries = w.alloc("queries", self.most_rows, depth)
        with w.loops(w.axis("query", self.tiles.rows), w.axis("term", depth)) as (row, position):
            w.store(w.copy(query, self._query_at(row) | {term: position}), queries, row, position)
        self.scores = w.alloc("scores", self.most_rows, CHUNK)

        def multiply(row: Index, key: Index, position: Index, *axes: Axis) -> None:
            with w.reduction("add", *axes):
                factor = w.copy(element, self._key_at(key, **{term: position}))
                w.compute("mul", w.load(queries, row, position), factor)
            w.store(w.last, self.scores, row, key)

        row, *row_axes = self._rows_abreast()
        if (load := _sole_load(element)) and index.stride_along(
            load.offset, attention.key.name
        ) == 1:
            key, strips, lanes = self._in_vectors(self.count)
            with w.loops(strips, *row_axes, lanes):
                multiply(row, key, index.variable((terms := w.axis("term", depth)).name), terms)
            return
        with w.loops(w.axis("key", self.count)) as (key,):
            self._prefetch(attention.value, self._key_at(key), attention.channel.name, self.width)
            self._prefetch(element, self._key_at(key + CHUNK), term, depth)
            with w.loops(*row_axes):
                multiply(row, key, *self._in_vectors(depth))

    def _weigh(self) -> None:
        """Turns the products into weights that sum to 1, or to 0 if the chunk is all masked."""
        w, attention = self.w, self.attention
        with w.loops(w.axis("query", self.tiles.rows)) as (row,):

            @contextmanager
            def each_score(function: str | None = None) -> Iterator[tuple[Index, SSAValue]]:
                key, *axes = self._in_vectors(self.count)
                with w.reduction(function, *axes) if function else w.loops(*axes):
                    yield key, w.load(self.scores, row, key)

            with each_score() as (key, product):
                score = attention.score_at(
                    w, product, self._query_at(row), CHUNK * self.chunk + key
                )
                w.store(score, self.scores, row, key)
            with each_score("fmax"):
                pass
            peak = w.compute("fmax", w.last, w.number(_LOWEST))
            with each_score() as (key, score):
                w.store(w.compute("exp", w.compute("sub", score, peak)), self.scores, row, key)
            with each_score("add"):
                pass
            w.store(mass := w.last, self.masses, *self.head, self.chunk, row)
            w.store(peak, self.peaks, *self.head, self.chunk, row)
            share = w.compute("div", w.number(1), w.compute("max", mass, w.number(1)))
            with each_score() as (key, power):
                w.store(self._weight(w.compute("mul", power, share)), self.scores, row, key)

    def _weight(self, value: SSAValue) -> SSAValue:
        w = self.w
        return w.if_equal(value, value, value, w.number(0)) if self.attention.zeroes_nan else value

    def _mix(self) -> None:
        w, attention = self.w, self.attention
        length = self.tiles.panel // (2 if self.abreast > self.tiles.registers.rows else 1)
        panel = index.variable((panels := w.axis("panel", ceil_div(self.width, length))).name)
        row, *row_axes = self._rows_abreast()
        lanes = w.axis(LANE, part_length(self.width, length, panel))
        with w.loops(panels, *row_axes, lanes) as (*_, lane):
            channel = length * panel + lane
            with w.reduction("add", w.axis("key", self.count)) as (key,):
                value = w.copy(
                    attention.value, self._key_at(key) | {attention.channel.name: channel}
                )
                w.compute("mul", w.load(self.scores, row, key), value)
            w.store(w.last, self.parts, *self.head, self.chunk, row, channel)

    def _combine(self) -> None:
        w, attention = self.w, self.attention
        weights = w.alloc("weights", self.chunks)
        with w.loops(w.axis("query", self.tiles.rows)) as (row,):
            with w.reduction("fmax", w.axis("chunk", self.chunks)) as (chunk,):
                w.load(self.peaks, *self.head, chunk, row)
            peak = w.last
            with w.loops(w.axis("chunk", self.chunks)) as (chunk,):
                lower = w.compute("sub", w.load(self.peaks, *self.head, chunk, row), peak)
                mass = w.load(self.masses, *self.head, chunk, row)
                w.store(w.compute("mul", w.compute("exp", lower), mass), weights, chunk)
            with w.reduction("add", w.axis("chunk", self.chunks)) as (chunk,):
                w.load(weights, chunk)
            total = w.last
            share = w.compute("div", w.number(1), total)
            channel, *axes = self._in_vectors(self.width)
            with w.loops(*axes):
                with w.reduction("add", w.axis("chunk", self.chunks)) as (chunk,):
                    weight = self._weight(w.compute("mul", w.load(weights, chunk), share))
                    w.compute("mul", weight, w.load(self.parts, *self.head, chunk, row, channel))
                attention.store_at(
                    w, w.last, self._query_at(row) | {attention.channel.name: channel}
                )


def _sole_load(element: SSAValue) -> loop.LoadOp | None:
    """Finds the one plain load that an operand's element is, or is widened from."""
    match [x for x in editing.sources(element, root_of(element)) if isinstance(x, loop.LoadOp)]:
        case [load] if not load.lookups and not load.is_padded:
            return load
    return None
