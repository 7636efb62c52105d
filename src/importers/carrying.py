"""Passing lists through loops and branches, which take and give only tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, Self, TypeVar, cast

from nnopt.dialects import index
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.control_builder import ShapeChangeError
from nnopt.importers.context import ImportContext
from nnopt.importers.lists import ListLayout, PackedList

Value = TypeVar("Value")


class ListValue(ABC):
    """A list as one of the formats has it."""

    @property
    @abstractmethod
    def loose_items(self) -> Sequence[Tensor] | None:
        """The tensors that it consists of, unless it is better carried packed."""

    @property
    @abstractmethod
    def layout(self) -> ListLayout | None:
        """The narrowest layout that can hold it, or None if nothing says what its items are."""

    @abstractmethod
    def packed(self, layout: ListLayout) -> PackedList: ...

    @abstractmethod
    def with_contents(self, contents: Sequence[Tensor] | PackedList) -> Self: ...


class _WidenedError(Exception):
    """A list needs another form than the one in which it has been flattened so far."""


class Carrier(Generic[Value]):
    """Finds a form for each value that suits all iterations of a loop, or all arms of a branch.

    A list that keeps its length travels as its items, and any other in packed form.
    """

    def __init__(self, context: ImportContext) -> None:
        self._context, self._outer_symbols = context, set(context.data_dependent_sizes)
        self._first: dict[int, ListValue | None] = {}
        self._layouts: dict[int, ListLayout] = {}

    def settle(self, build: Callable[[], Sequence[Tensor]]) -> list[Value | Tensor]:
        """Build the loop or the branch, again whenever a form changes, and give its results."""
        while True:
            try:
                return self.unflatten(build())
            except _WidenedError:
                continue

    def flatten(
        self, values: Sequence[Value | Tensor], before: Sequence[Value | Tensor] = ()
    ) -> list[Tensor]:
        """Return the tensors that stand for the values. Only `settle` may lead here.

        At the end of an iteration, `before` holds the values with which it began.
        """
        if any([self._widen(position, x) for position, x in enumerate(values)]):  # noqa: C419
            raise _WidenedError
        tensors: list[Tensor] = []
        for position, x in enumerate(values):
            if isinstance(x, Tensor):
                tensors.append(x)
            elif isinstance(x, ListValue) and (layout := self._layouts.get(position)):
                packed = x.packed(layout)
                if before and isinstance(earlier := before[position], ListValue):
                    packed = packed.collected(earlier.packed(layout))
                tensors += packed.parts
            elif isinstance(x, ListValue):
                tensors += x.loose_items or ()
        return tensors

    def unflatten(self, tensors: Sequence[Tensor]) -> list[Value | Tensor]:
        """Undo `flatten`. Any further tensors follow the values."""
        rest, values = iter(tensors), list[Value | Tensor]()
        for position, first in self._first.items():
            contents: list[Tensor] | PackedList
            if first is None:
                values.append(next(rest))
                continue
            if layout := self._layouts.get(position):
                contents = PackedList(
                    layout, next(rest), next(rest) if layout.ragged_axes else None
                )
            else:
                contents = [next(rest) for _ in first.loose_items or ()]
            values.append(cast("Value", first.with_contents(contents)))
        return [*values, *rest]

    def _widen(self, position: int, value: Value | Tensor) -> bool:
        """Make a position's form suit one more value, and tell whether that has changed it."""
        given = value if isinstance(value, ListValue) else None
        is_new, first = position not in self._first, self._first.setdefault(position, given)
        if not isinstance(value, Tensor | ListValue) or (first is None) != (given is None):
            raise ShapeChangeError("a value that passes through is optional, or changes its kind")
        if first is None or given is None:
            return False
        old, items, others = self._layouts.get(position), given.loose_items, first.loose_items
        both_loose = items is not None and others is not None and len(items) == len(others)
        if old is None and both_loose and (items or given == first):
            return False
        known = [layout for layout in (old or first.layout, given.layout) if layout is not None]
        if not known:
            raise ShapeChangeError("a list changes its length before anything is written to it")
        self._layouts[position] = self._known_outside(known[0].joined(known[-1]))
        return not is_new and self._layouts[position] != old

    def _known_outside(self, layout: ListLayout) -> ListLayout:
        """A size that is found inside the region may differ from item to item."""
        inner = self._context.data_dependent_sizes.keys() - self._outer_symbols
        shape = (None if n is None or inner & index.symbols(n) else n for n in layout.item_shape)
        return replace(layout, item_shape=tuple(shape))
