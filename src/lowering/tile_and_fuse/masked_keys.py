"""Finds, while attention runs, the last keys that a mask hides from a whole tile of queries.

No mask is recognised. A score is some function of the product of a query and a key. If that is
monotonic, a bound on the product gives bounds on each score, without multiplying. A key whose
score must lie far below another in its row has a weight of exactly zero, so leaving it out changes
no result, as long as its value is finite. That covers causal and padding masks, whether they are
added or selected, and whatever number stands for "masked".

NaN fails every comparison here, so a key that could bring one in stays, and so do all the keys of
a row that is fully masked.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.ir import SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index, ceil_div, minimum
from nnopt.lowering.schedules.cpu.attention import LANE
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.tile_and_fuse.attention import Attention
from nnopt.lowering.tile_and_fuse.kernel_writer import KernelWriter, part_length, root_of
from nnopt.lowering.tile_and_fuse.query_tiles import QueryTiles

VANISHING = 110
"""In float32, the exponential of minus this is zero."""

MIN_KEYS = 192
"""With fewer keys, searching costs about as much as it saves."""

MAX_KEYS = 1 << 23
"""Keys are counted in float32."""

SAMPLED = 4
"""Any score of a row is a lower bound for its peak, so one panel in this many is enough."""

_MONOTONIC_IN = {"add": (0, 1), "sub": (0, 1), "mul": (0, 1), "div": (0,), "select": (1, 2)}


class KeySkipper:
    def __init__(self, attention: Attention, tiles: QueryTiles, writer: KernelWriter) -> None:
        self.attention, self.tiles, self.w = attention, tiles, writer
        self.count, self.lanes = attention.key.extent, tiles.lanes
        self.vectors = ceil_div(self.count, self.lanes)
        is_short = isinstance(self.count, int) and self.count < MIN_KEYS
        self.mask_axes = _mask_axes(attention)
        has_mask = attention.key.name in self.mask_axes
        self.may_skip = has_mask and not is_short and _is_monotonic(attention)

    @contextmanager
    def for_head(self) -> Iterator[None]:
        """Measures the keys and values of a head, if its mask looks as if it hid something."""
        if not self.may_skip:
            yield
            return
        w, attention = self.w, self.attention
        with w.let("masked", self._hides_corner(), 1) as self.masked:
            key_size = self._largest(attention.operands[1], attention.product.axes.data[0])
            # The factor leaves room for the roundings of the sum.
            terms = w.number(attention.depth * (1 + attention.depth * 2.0**-20))
            self.key_bound = w.compute("mul", key_size, terms)
            value_size = self._largest(attention.value, attention.channel)
            self.has_finite_values = w.test("lt", value_size, w.number(float("inf")))
            yield

    @contextmanager
    def for_tile(self, queries: SSAValue, first: Index, rows: Index) -> Iterator[Index]:
        """Gives the number of vectors of keys that a tile can leave out, at the end of its rows."""
        if not self.may_skip:
            yield 0
            return
        w, depth, lanes = self.w, self.attention.depth, self.lanes
        strip = index.variable((strips := w.axis("strip", ceil_div(depth, lanes))).name)
        terms = strips, w.axis(LANE, part_length(depth, lanes, strip))
        with w.reduction("max", w.axis("query", self.masked * rows), *terms) as (row, _, lane):
            w.compute("abs", w.load(queries, row, lanes * strip + lane))
        bound = w.compute("fma", w.last, self.key_bound, w.number(1e-30))  # It may underflow.
        ends = bound, w.compute("neg", bound)
        count, step = self._rows_with_own_mask(rows)
        with w.reduction("fmax", w.axis("query", self.masked * count)) as (row,):
            self._keys_needed(self.tiles.position(first + step * row), ends)
        needed = w.last
        applies = w.test("and", self.has_finite_values, w.test("lt", w.number(0), needed))
        unused = w.compute("sub", w.as_number(lanes * self.vectors), needed)
        unused = w.compute("div", unused, w.number(lanes))
        with w.let("skipped", w.compute("select", applies, unused, w.number(0)), self.vectors) as n:
            yield n

    def _rows_with_own_mask(self, rows: Index) -> tuple[Index, int]:
        """Gives the count and the step of the rows in a tile that stand for all the others."""
        query, *group = (axis.name in self.mask_axes for axis in self.tiles.row_axes)
        if any(group) or (query and self.tiles.height % self.tiles.group):
            return rows, 1
        return (ceil_div(rows, self.tiles.group), self.tiles.group) if query else (1, 1)

    def _hides_corner(self) -> SSAValue:
        """Tests whether the first query is kept from the last key. This only saves the search."""
        w = self.w
        fits = minimum(self.count // MIN_KEYS, MAX_KEYS // index.maximum(self.count, 1))
        pays = minimum(minimum(1, fits), self.tiles.rows // self.tiles.registers.rows)
        with w.reduction("fmax", w.axis("pays", pays)):
            at = self.tiles.position(0)
            w.compute("neg", self.attention.score_at(w, w.number(0), at, self.count - 1))
        below_zero = w.last
        return w.test("lt", w.number(VANISHING), below_zero)

    def _largest(self, element: SSAValue, across: loop.Axis) -> SSAValue:
        """Gives the largest magnitude among the keys or the values, or NaN if there is one."""
        w, axes = self.w, [self.attention.key, across]
        if self.attention.stride(element, axes[0]) == 1:
            axes.reverse()
        outer, inner = axes
        length = self.tiles.panel
        strip = index.variable((strips := w.axis("strip", ceil_div(inner.extent, length))).name)
        lines = w.axis("line", self.masked * outer.extent)
        with w.reduction(
            "max", lines, strips, w.axis(LANE, part_length(inner.extent, length, strip))
        ) as at:
            position = {outer.name: at[0], inner.name: length * strip + at[2]}
            w.compute("abs", w.copy(element, position))
        return w.last

    def _keys_needed(self, query: dict[str, Index], ends: tuple[SSAValue, SSAValue]) -> None:
        """Counts the keys up to the last that may matter, for any products between `ends`."""
        w, length = self.w, self.tiles.panel

        def scores(key: Index) -> list[SSAValue]:
            return [self.attention.score_at(w, end, query, key) for end in ends]

        samples = w.axis("sample", ceil_div(self.count // length, SAMPLED))
        with w.reduction("fmax", samples, w.axis(LANE, length)) as (sample, lane):
            w.compute("min", *scores(SAMPLED * length * sample + lane))
        limit = w.compute("sub", w.last, w.number(VANISHING))
        strips = w.axis("strip", ceil_div(self.count, length))
        with w.reduction("fmax", strips, w.axis(LANE, length)) as (strip, lane):
            start = minimum(length * strip, self.count - length)  # The last moves back to be full.
            vanishes = w.test("and", *(w.test("lt", x, limit) for x in scores(start + lane)))
            needed = w.compute("add", w.as_number(start), w.as_number(lane + 1))
            w.compute("select", vanishes, w.number(0), needed)


def _mask_axes(attention: Attention) -> frozenset[str]:
    """Lists the axes that a score depends on, other than through the product."""
    ops = editing.sources(attention.score, root_of(attention.score))
    return frozenset().union(*(editing.free_axes(op) for op in ops if op is not attention.product))


def _is_monotonic(attention: Attention) -> bool:
    """Whether a score only rises with the product, or only falls."""
    ops = editing.sources(attention.score, root_of(attention.score))
    value: SSAValue = attention.product.result
    while value is not attention.score:
        uses = [use for use in value.uses if use.operation in ops]
        if len(uses) != 1 or not isinstance(op := uses[0].operation, loop.ComputeOp):
            return False
        if uses[0].index not in _MONOTONIC_IN.get(op.function.data, ()):
            return False
        value = op.result
    return True
