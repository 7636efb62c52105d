"""Remembering results whose keys are not simply a function's arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """A cache that threads may share. It starts afresh when it is full."""

    def __init__(self, limit: int = 1 << 13) -> None:
        self._limit = limit
        self._known: dict[Hashable, T] = {}

    def recall(self, key: Hashable | None, work_out: Callable[[], T]) -> T:
        """Give the result for a key, working it out at most once. Under None, nothing is kept."""
        try:
            return self._known[key]
        except KeyError:
            pass
        result = work_out()
        if key is not None:
            if len(self._known) >= self._limit:
                self._known.clear()
            self._known[key] = result
        return result
