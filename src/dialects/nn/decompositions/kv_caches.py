"""KV caches of [batch, heads, rows, size], in which each text of the batch has its own length.

A *position* counts a text's tokens from its first. Tensors with one number for each text have the
shape [batch, 1, 1, 1].
"""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, concat, iota, maximum, minimum, size_value, where
from nnopt.dialects.nn.control_builder import require_zero
from nnopt.dialects.nn.decompositions.addressing import (
    checked_from_start,
    put_rows,
    take_along,
    with_shape,
)
from nnopt.dialects.nn.decompositions.padding import pad_axis


@dataclass(frozen=True)
class KvCache:
    """Describes where one step's rows go. The keys and the values share a description."""

    held: Tensor
    """The rows that each text has in the cache before the step."""
    capacity: Index
    """The rows of the cache after the step."""
    length: Index
    """The rows that the step's queries look at."""
    first: Tensor | None = None
    """The position of the first row, if that can be other than 0."""
    evicted: Tensor | None = None
    """The rows that leave the front of the cache after the step."""
    is_full: bool = False
    """Whether every text holds all the rows that the cache has before the step."""
    is_reserved: bool = False
    """Whether the cache keeps its size, and a step changes only its own rows."""
    ends: Tensor | None = None
    """Past these positions a reserved cache may hold anything, even NaN."""

    @staticmethod
    def reserved(starts: Tensor, ends: Tensor | None, capacity: Index, length: Index) -> KvCache:
        """A cache in a buffer of the caller's. Without `ends`, each text has the whole length."""
        require_zero(index.maximum(length - capacity, 0), "the cache is too short for the text")
        return KvCache(starts, capacity, length, is_reserved=True, ends=ends)

    @staticmethod
    def appending(starts: Tensor, length: Index) -> KvCache:
        """A cache that keeps every position, and in which all the texts are equally long."""
        return KvCache(starts, length, length, is_full=True)

    @staticmethod
    def growing(starts: Tensor, capacity: Index, length: Index) -> KvCache:
        """A cache that keeps every position. `starts` are those of the step's first tokens."""
        return KvCache(starts, capacity, length)

    @staticmethod
    def sliding(
        starts: Tensor, ends: Tensor, capacity: Index, added: Index, window: int
    ) -> KvCache:
        """A cache that, when it is full, drops all the rows that lie before the window."""
        message = f"a cache of {capacity} rows cannot hold a window of {window}"
        nn.Requirements().at_most(window, capacity, message)
        stride = size_value(capacity - window + 1)

        def oldest(count: Tensor) -> Tensor:
            return maximum(count - window, 0) / stride * stride

        first = oldest(starts)
        return KvCache(starts - first, capacity, capacity + added, first, oldest(ends) - first)

    @property
    def positions(self) -> Tensor:
        """Gives the position of each row that the queries look at, along the last axis."""
        return iota(self.length) if self.first is None else self.first + iota(self.length)

    def columns_of(self, by_position: Tensor) -> Tensor:
        """Picks from a last axis of positions the entries for the rows that queries look at."""
        if self.first is None:
            return by_position
        columns = minimum(self.positions, size_value(by_position.shape[3] - 1))
        shape = (self.first.shape[0], *by_position.shape[1:])
        wanted = columns.broadcast([*shape[:3], self.length])
        return take_along(by_position.broadcast(shape), wanted, 3)

    def extend(self, past: Tensor | None, new: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows that the queries look at, and the cache for the next step.

        `past` may have a narrower type than `new`. A cache that is updated in place keeps it.
        """
        if past is not None:
            rows = self.capacity if self.is_reserved else past.shape[-2]
            past = with_shape(past, [*new.shape[:2], rows, new.shape[3]], "cache")
        if self.is_full and past is not None:
            present = concat([past, new.cast(past.dtype)], 2)
            return present.cast(new.dtype), present
        if self.is_reserved and past is not None:
            places = self.held.squeeze([3]) + iota(new.shape[2])
            present = put_rows(past, new.cast(past.dtype), places, 2, distinct=True)
            seen = present.narrow(2, 0, self.length).cast(new.dtype)
            if self.ends is not None:
                seen = where(iota(self.length).unsqueeze([1]) < self.ends, seen, 0)
            return seen, present
        past = past and past.cast(new.dtype)
        if self.evicted is None:
            present = _appended(past, new, self.held, self.capacity)
            return present.narrow(2, 0, self.length), present
        seen = _appended(past, new, self.held, self.length)
        return seen, _rows_at(seen, self.evicted + iota(self.capacity).unsqueeze([1]))


def _appended(past: Tensor | None, new: Tensor, held: Tensor, length: Index) -> Tensor:
    """Each text's held rows are followed by its new ones, and then by zeros."""
    added, stored = new.shape[2], 0 if past is None else past.shape[2]
    step = iota(length).unsqueeze([1]) - checked_from_start(held, stored + 1)
    later = where(step < size_value(added), _rows_at(new, step), 0)
    if past is None:
        return later
    return where(step < 0, pad_axis(past, 2, 0, length - stored), later)


def _rows_at(x: Tensor, rows: Tensor) -> Tensor:
    """Picks each text's own rows, given as [batch, 1, count, 1]. Those outside get the nearest."""
    batch, heads, length, size = x.shape
    inside = minimum(maximum(rows, 0), size_value(length - 1)).squeeze([3])
    first_rows = iota(batch * heads).reshape([batch, heads, 1]) * size_value(length)
    return x.reshape([batch * heads * length, size]).take(first_rows + inside)
