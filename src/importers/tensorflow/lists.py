"""Tensor lists, whose elements may be unwritten. They never reach the IR, but are `PackedList`s."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64, DType
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.addressing import checked_from_start, with_shape
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.carrying import ListValue
from nnopt.importers.lists import ListLayout, PackedList
from nnopt.importers.nodes import Node

ElementShape = tuple[Index | None, ...] | None
"""The declared shape of the elements. None stands for a dynamic size, or for an unknown rank."""


@dataclass(frozen=True)
class TensorList(ListValue):
    dtype: DType
    length: Index
    item_shape: ElementShape = None
    contents: PackedList | None = None
    """None until something is written. An element that was never written reads as zeros."""
    grows: bool = False
    """Whether any write past the end makes it longer, as in TensorFlow 1's dynamic arrays."""

    @staticmethod
    def of(rows: Tensor) -> TensorList:
        return TensorList(rows.dtype, rows.shape[rows.axis(0)]).holding(rows)

    @property
    def loose_items(self) -> Sequence[Tensor] | None:
        return () if self.contents is None else None

    @property
    def layout(self) -> ListLayout | None:
        return self.contents.layout if self.contents else None

    @property
    def ragged(self) -> PackedList | None:
        """The contents, if the elements may differ in shape."""
        return self.contents if self.contents and self.contents.layout.ragged_axes else None

    def packed(self, layout: ListLayout) -> PackedList:
        if self.contents is None:
            return PackedList.blank(layout, self.length)
        return self.contents.widened(layout)

    def with_contents(self, contents: Sequence[Tensor] | PackedList) -> TensorList:
        if not isinstance(contents, PackedList):
            return self
        if (layout := contents.layout).dtype != self.dtype:
            raise ModelError(f"the list holds {self.dtype}, not {layout.dtype}")
        return TensorList(self.dtype, contents.length, layout.item_shape, contents, self.grows)

    def holding(self, rows: Tensor) -> TensorList:
        return self.with_contents(PackedList.of_rows(rows))

    def items(self, shape: ElementShape = None) -> PackedList:
        """The elements. `shape` may add to what is known of their shape."""
        return self.contents or self.packed(
            ListLayout(self.dtype, _completed(self.item_shape, shape))
        )

    def stacked(self, shape: ElementShape = None) -> Tensor:
        return self.items(shape).stacked()

    def ready_for(self, shape: Shape) -> PackedList:
        """The elements, in a layout that also takes new ones of this shape."""
        layout = ListLayout(self.dtype, shape)
        if self.contents is None or self.length == 0:
            return PackedList.blank(layout, self.length)
        if len(shape) != len(held := self.contents.layout.item_shape):
            raise UnsupportedError("the elements of a list must all have one rank")
        if all(map(_is_meant_to_equal, held, shape)):
            return PackedList.of_rows(with_shape(self.stacked(), [self.length, *shape], "list"))
        return self.contents.widened(self.contents.layout.joined(layout))

    def resized(self, length: Index) -> TensorList:
        if self.contents is None or length == self.length:
            return replace(self, length=length)
        return self.with_contents(self.contents.resized(length))

    def appended(self, item: Tensor) -> TensorList:
        return self.with_contents(self.ready_for(item.shape).inserted(self.length, item))

    def extended(self, rows: Tensor) -> TensorList:
        if self.length == 0:
            return self.holding(rows)
        positions = builder.iota(rows.shape[0]) + builder.size_value(self.length)
        return self.resized(self.length + rows.shape[0])._scattered(positions, rows)

    def covered(self, rows: Tensor, grows: bool) -> TensorList:
        """Return the list with `rows` as its first elements."""
        count = rows.shape[rows.axis(0)]
        length = index.maximum(self.length, count) if grows or self.grows else self.length
        if length == count:
            return self.holding(rows)
        return self.resized(length)._scattered(builder.iota(count), rows)

    def written(self, node: Node, positions: Tensor, items: Tensor, grows: bool) -> TensorList:
        """Write an item at each position. If a position repeats, the later item wins."""
        length = self.length
        if grows or self.grows:
            ends = builder.maximum(positions.cast(I64).reduce("max", range(positions.rank)), -1) + 1
            length = index.maximum(length, node.sizes(ends, "length of the list")[0])
        if length == 1 and not positions.rank and node.peek(positions) == 0:
            return self.holding(items.unsqueeze([0]))
        return self.resized(length)._scattered(checked_from_start(positions, length), items)

    def _scattered(self, positions: Tensor, items: Tensor) -> TensorList:
        before = self.ready_for(items.shape[positions.rank :])
        return self.with_contents(before.written(positions, items))


def _is_meant_to_equal(held: Index | None, new: Index) -> bool:
    """Sizes that broadcasting has mixed are taken to be equal, which is checked when they run."""
    if held is None or held == new:
        return held is not None
    is_mixed = any(atom.kind == "max" for size in (held, new) for atom in index.atoms(size))
    names = index.symbols(held, new)
    samples = [dict.fromkeys(names, size) for size in (1, 1009, 4096)]
    agree = all(index.bind_symbols(held, x) == index.bind_symbols(new, x) for x in samples)
    return is_mixed and agree and not any("#" in name for name in names)


def _completed(*shapes: ElementShape) -> Shape:
    ranked = [shape for shape in shapes if shape is not None]
    if len({len(shape) for shape in ranked}) > 1:
        raise ModelError("the shapes that are given for the list's elements differ in rank")
    known = [[n for n in sizes if n is not None] for sizes in zip(*ranked, strict=True)]
    if not ranked or not all(known):
        raise UnsupportedError("the list is read before anything gives the shape of its elements")
    return tuple(sizes[0] for sizes in known)


@dataclass(frozen=True)
class Entry:
    position: Tensor | None
    """None for an item that is appended."""
    item: Tensor
    grows: bool = False


class ContentsNeededError(Exception):
    """A loop's body does more with a list than write to it."""

    def __init__(self, origin: object) -> None:
        self.origin = origin


@dataclass(frozen=True)
class Journal:
    """Stands for a list within a loop that only writes to it.

    The loop stacks the entries, and they go into the list together after it. So no iteration
    has to copy the list.
    """

    origin: object
    entries: tuple[Entry, ...] = ()

    def noting(self, entry: Entry) -> Journal:
        return replace(self, entries=(*self.entries, entry))

    def contents(self) -> NoReturn:
        raise ContentsNeededError(self.origin)
