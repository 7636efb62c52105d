"""Tensor lists. They never reach the IR: a list is one tensor with a row for each element."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NoReturn

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64, DType
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.addressing import checked_from_start, scatter, with_shape
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.nodes import Node

ElementShape = tuple[Index | None, ...] | None
"""The declared shape of the elements. None stands for a dynamic size, or for an unknown rank."""


@dataclass(frozen=True)
class TensorList:
    dtype: DType
    length: Index
    item_shape: ElementShape = None
    rows: Tensor | None = None
    """None until something is written. An element that was never written reads as zeros."""
    grows: bool = False
    """Whether any write past the end makes it longer, as in TensorFlow 1's dynamic arrays."""

    @staticmethod
    def of(rows: Tensor) -> TensorList:
        return TensorList(rows.dtype, rows.shape[rows.axis(0)], rows.shape[1:], rows)

    def holding(self, rows: Tensor) -> TensorList:
        if rows.dtype != self.dtype:
            raise ModelError(f"the list holds {self.dtype}, not {rows.dtype}")
        return replace(TensorList.of(rows), grows=self.grows)

    def stacked(self, shape: ElementShape = None) -> Tensor:
        """Stack all the elements. `shape` may add to what is known of their shape."""
        if self.rows is not None:
            return self.rows
        return builder.full([self.length, *_completed(self.item_shape, shape)], 0, self.dtype)

    def ready_for(self, shape: Shape) -> Tensor:
        """Stack all the elements, in preparation for writing ones of this shape."""
        if self.rows is None or self.length == 0:
            return builder.full([self.length, *shape], 0, self.dtype)
        try:
            return with_shape(self.rows, [self.length, *shape], "list")
        except ModelError as error:
            raise UnsupportedError("the elements of a list must all have one shape") from error

    def resized(self, length: Index) -> TensorList:
        if self.rows is None or length == self.length:
            return replace(self, length=length)
        kept = index.minimum(length, self.length)
        added = builder.full([length - kept, *self.rows.shape[1:]], 0, self.dtype)
        return self.holding(builder.concat([self.rows.narrow(0, 0, kept), added], 0))

    def extended(self, rows: Tensor) -> TensorList:
        if self.length == 0:
            return self.holding(rows)
        return self.holding(builder.concat([self.ready_for(rows.shape[1:]), rows], 0))

    def covered(self, rows: Tensor, grows: bool) -> TensorList:
        """Return the list with `rows` as its first elements."""
        count = rows.shape[rows.axis(0)]
        length = index.maximum(self.length, count) if grows or self.grows else self.length
        if length == count:
            return self.holding(rows)
        before = self.resized(length).ready_for(rows.shape[1:])
        return self.holding(scatter(before, builder.iota(count), rows))

    def written(self, node: Node, positions: Tensor, items: Tensor, grows: bool) -> TensorList:
        """Write an item at each position. If a position repeats, the later item wins."""
        length = self.length
        if grows or self.grows:
            ends = builder.maximum(positions.cast(I64).reduce("max", range(positions.rank)), -1) + 1
            length = index.maximum(length, node.sizes(ends, "length of the list")[0])
        if length == 1 and not positions.rank and node.peek(positions) == 0:
            return self.holding(items.unsqueeze([0]))
        before = self.resized(length).ready_for(items.shape[positions.rank :])
        return self.holding(scatter(before, checked_from_start(positions, length), items))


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
