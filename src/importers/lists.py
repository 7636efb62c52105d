"""Lists of tensors whose length, or whose items' sizes, are known only when the model runs.

Such a list never reaches the IR. It is one or two ordinary tensors that loops carry, and appending
to it is a concatenation, which bufferization does in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64, DType
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import (
    Tensor,
    concat,
    constant,
    full,
    iota,
    size_value,
    sizes,
    stack,
    where,
)
from nnopt.dialects.nn.control_builder import ShapeChangeError, as_size, repeat, require_zero
from nnopt.dialects.nn.decompositions.addressing import running, scatter
from nnopt.importers.growing import joined_rows, repeat_growing


@dataclass(frozen=True)
class ListLayout:
    dtype: DType
    item_shape: tuple[Index | None, ...]
    """None stands for a size that differs from item to item. A list with one is *ragged*."""
    is_compact: bool = True
    """Whether the data holds just the items, in their order."""

    @staticmethod
    def of(item: Tensor) -> ListLayout:
        return ListLayout(item.dtype, item.shape)

    @property
    def ragged_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.item_shape) if size is None]

    @property
    def row_shape(self) -> Shape:
        return tuple(size for size in self.item_shape if size is not None)

    @property
    def order(self) -> list[int]:
        """An item's axes as they are stored, with the ragged ones first."""
        return sorted(range(len(self.item_shape)), key=lambda n: self.item_shape[n] is not None)

    def joined(self, other: ListLayout) -> ListLayout:
        """The layout that can hold the items of both."""
        if (self.dtype, len(self.item_shape)) != (other.dtype, len(other.item_shape)):
            raise ShapeChangeError("the items of a list differ in rank or in type")
        pairs = zip(self.item_shape, other.item_shape, strict=True)
        shape = tuple(a if a == b else None for a, b in pairs)
        return ListLayout(self.dtype, shape, self.is_compact and other.is_compact)


@dataclass(frozen=True)
class PackedList:
    """Items of one shape are the rows of `data`. A ragged item takes several rows there."""

    layout: ListLayout
    data: Tensor
    table: Tensor | None = None
    """In a ragged list, each item's first row and its ragged sizes."""

    @staticmethod
    def of_rows(rows: Tensor) -> PackedList:
        return PackedList(ListLayout(rows.dtype, rows.shape[1:]), rows)

    @staticmethod
    def blank(layout: ListLayout, length: Index = 0) -> PackedList:
        """A list whose items are zeros, or are empty if it is ragged."""
        if not layout.ragged_axes:
            return PackedList(layout, full([length, *layout.row_shape], 0, layout.dtype))
        table = full([length, 1 + len(layout.ragged_axes)], 0, I64)
        return PackedList(layout, full([0, *layout.row_shape], 0, layout.dtype), table)

    @staticmethod
    def of_pieces(x: Tensor, axis: int, lengths: Tensor) -> PackedList:
        """The consecutive pieces of a tensor that have these lengths along an axis."""
        lengths = lengths.cast(I64)
        total = as_size(lengths.reduce("sum", 0))
        require_zero(total - x.shape[axis], "the pieces' lengths do not add up to that of the axis")
        layout = ListLayout(x.dtype, (*x.shape[:axis], None, *x.shape[axis + 1 :]))
        table = stack([running(lengths) - lengths, lengths], 1)
        return PackedList(layout, x.move_axis(axis, 0), table)

    @staticmethod
    def of_items(layout: ListLayout, items: Sequence[Tensor]) -> PackedList:
        blank = PackedList.blank(layout)
        return blank._spliced(0, 0, items) if items else blank

    @property
    def parts(self) -> list[Tensor]:
        return [self.data] if self.table is None else [self.data, self.table]

    @property
    def length(self) -> Index:
        return self._entries.shape[0]

    def lengths(self, axis: int) -> Tensor:
        """Each item's size along an axis."""
        if (size := self.layout.item_shape[axis]) is not None:
            return sizes([size]).broadcast([self.length])
        return self._entries[:, 1 + self.layout.ragged_axes.index(axis)]

    def item(self, position: Tensor) -> Tensor:
        """A negative position counts from the end."""
        entry, layout = self._entries.take(position), self.layout
        if self.table is None:
            return entry
        start, *ragged = (as_size(entry[column], "size") for column in range(self._columns))
        rows = self.data.narrow(0, start, index.product(ragged))
        order = [layout.order.index(axis) for axis in range(len(layout.order))]
        return rows.reshape([*ragged, *layout.row_shape]).transpose(order)

    def inserted(self, position: Index, item: Tensor) -> PackedList:
        wide = self.widened(self.layout.joined(ListLayout.of(item)))
        return wide._spliced(position, position, [item])

    def erased(self, position: Index) -> PackedList:
        return self._spliced(position, position + 1, [])

    def written(self, positions: Tensor, items: Tensor) -> PackedList:
        """Put an item at each position. The layout must be able to hold them."""
        if self.table is None:
            return replace(self, data=scatter(self.data, positions, items))
        if not positions.rank:
            stored, (entry,) = self._stored([items])
            return stored._with_entries(scatter(self.table, positions, entry.squeeze([0])))
        layout = replace(self.layout, is_compact=False)
        places = positions.reshape([positions.size])
        rows = items.reshape([positions.size, *items.shape[positions.rank :]])

        def write(n: Tensor, *parts: Tensor) -> list[Tensor]:
            return PackedList(layout, *parts).written(places.take(n), rows.take(n)).parts

        return PackedList(layout, *repeat_growing(positions.size, self.parts, write))

    def gathered(self, positions: Tensor) -> PackedList:
        return self._with_entries(self._entries.take(positions))

    def resized(self, length: Index) -> PackedList:
        entries = self._entries
        if not index.at_most(self.length, length):
            entries = entries.narrow(0, 0, index.minimum(length, self.length))
        blanks = full([length - entries.shape[0], *entries.shape[1:]], 0, entries.dtype)
        return self._with_entries(entries if blanks.size == 0 else concat([entries, blanks], 0))

    def widened(self, layout: ListLayout) -> PackedList:
        """The same list in a layout that has been joined with its own."""
        if layout.item_shape == self.layout.item_shape:
            return replace(self, layout=layout)
        return self._repacked(layout)

    def collected(self, before: PackedList) -> PackedList:
        """Free the rows of items that were erased or overwritten, in amortized constant time.

        They are counted whenever the data has grown past a power of two since `before`, and
        freed if they are the greater part. At other times the ops here work on no items.
        """
        if self.table is None or self.layout.is_compact or self.data == before.data:
            return self
        length, rows, earlier = map(
            size_value, (self.length, *(x.data.shape[0] for x in (self, before)))
        )
        counted = self.table.narrow(0, 0, as_size(where((rows ^ earlier) > earlier, length, 0)))
        live = counted[:, 1:].reduce("product", 1).reduce("sum", [0, 1]).reshape(())
        frees = (size_value(counted.shape[0]) > 0) & (rows > 2 * live + length)
        count = as_size(where(frees, length, 0))
        moved = replace(self, table=self.table.narrow(0, 0, count))._repacked(self.layout)
        kept = self.data.narrow(0, 0, as_size(where(frees, 0, rows)))
        table = scatter(self.table, iota(count), moved._entries)
        return PackedList(self.layout, concat([kept, moved.data], 0), table)

    def stacked(self) -> Tensor:
        """The items, which must turn out to have one shape, along a new first axis."""
        if self.table is None:
            return self.data
        shape = self.item(constant(0, I64)).shape

        def row(position: Tensor) -> list[Tensor]:
            for size, first in zip((item := self.item(position)).shape, shape, strict=True):
                require_zero(size - first, "the items of the list differ in shape")
            return [item.reshape(shape)]

        return repeat(self.length, [], row)[0]

    def concatenated(self, axis: int) -> Tensor:
        """The items joined along one of their axes, on which alone they may turn out to differ."""
        shape, ragged = self.layout.item_shape, self.layout.ragged_axes
        if axis not in ragged:
            return joined_rows(self.stacked(), axis)
        if ragged == [axis] and self.layout.is_compact:
            return self.data.move_axis(0, axis)
        if ragged != [axis]:
            shape = self.item(constant(0, I64)).shape
        others = [size for n, size in enumerate(shape) if n != axis and size is not None]
        empty = full([0, *others], 0, self.layout.dtype)
        (rows,) = self._fold([empty], lambda item, x: [concat([x, item.move_axis(axis, 0)], 0)])
        return rows.move_axis(0, axis)

    def flattened(self) -> list[Tensor]:
        """A vector of all the items' elements in order, and a matrix with their shapes as rows."""
        dtype, rank = self.layout.dtype, len(self.layout.item_shape)
        if self.table is None:
            shapes = sizes(self.layout.row_shape).broadcast([self.length, rank])
            return [self.data.reshape([self.data.size]), shapes]

        def append(item: Tensor, values: Tensor, shapes: Tensor) -> list[Tensor]:
            shape = sizes(item.shape, (1, rank))
            return [concat([values, item.reshape([item.size])], 0), concat([shapes, shape], 0)]

        return self._fold([full([0], 0, dtype), full([0, rank], 0, I64)], append)

    @property
    def _entries(self) -> Tensor:
        """The tensor that has a row for each item."""
        return self.parts[-1]

    @property
    def _columns(self) -> int:
        return 1 + len(self.layout.ragged_axes)

    def _with_entries(self, entries: Tensor, keeps_order: bool = False) -> Self:
        if self.table is None:
            return replace(self, data=entries)
        layout = replace(self.layout, is_compact=self.layout.is_compact and keeps_order)
        return replace(self, layout=layout, table=entries)

    def _stored(self, items: Sequence[Tensor]) -> tuple[Self, list[Tensor]]:
        """Add ragged items to the data. Each item gets an entry, which is not yet in the list."""
        if self.table is None:
            return self, [item.unsqueeze([0]) for item in items]
        pieces, entries, start = [self.data], [], self.data.shape[0]
        for item in items:
            ragged = [item.shape[axis] for axis in self.layout.ragged_axes]
            rows = index.product(ragged)
            pieces.append(item.transpose(self.layout.order).reshape([rows, *self.layout.row_shape]))
            entries.append(sizes([start, *ragged], (1, self._columns)))
            start += rows
        return replace(self, data=concat(pieces, 0) if items else self.data), entries

    def _spliced(self, start: Index, end: Index, items: Sequence[Tensor]) -> Self:
        """Put items in the place of those from `start` to `end`."""
        (stored, entries), old = self._stored(items), self._entries
        appends = start == self.length and bool(items)
        head = [old if appends else old.narrow(0, 0, start)]
        tail = [] if end == self.length else [old.narrow(0, end, self.length - end)]
        pieces = [*head, *entries, *tail]
        return stored._with_entries(concat(pieces, 0) if pieces[1:] else pieces[0], appends)

    def _repacked(self, layout: ListLayout) -> PackedList:
        def append(item: Tensor, *parts: Tensor) -> list[Tensor]:
            items = PackedList(layout, *parts)
            return items._spliced(items.length, items.length, [item]).parts

        return PackedList(layout, *self._fold(PackedList.blank(layout).parts, append))

    def _fold(self, initial: list[Tensor], step: Callable[..., list[Tensor]]) -> list[Tensor]:
        """Run a loop in which `step(item, *carried)` gives the next carried values."""
        return repeat_growing(self.length, initial, lambda n, *args: step(self.item(n), *args))
