"""The values that a name in an ONNX graph can stand for during import.

Sequences and optionals never reach the IR. A sequence is a tuple of tensors if its length is known
while importing, and otherwise a `PackedList`. An optional is either its element or `ABSENT`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import MAX_JOINED, Tensor
from nnopt.dialects.nn.control_builder import ShapeChangeError
from nnopt.errors import ModelError
from nnopt.importers.carrying import ListValue
from nnopt.importers.lists import ListLayout, PackedList


@dataclass(frozen=True)
class TensorSequence(ListValue):
    contents: tuple[Tensor, ...] | PackedList
    _origin: Callable[[], AbstractContextManager[None]] = field(
        default_factory=builder.current_place, compare=False
    )
    """Builds ops where the sequence was made, so that a loop that reads it need not pack it."""

    @property
    def loose_items(self) -> Sequence[Tensor] | None:
        return self.contents if isinstance(self.contents, tuple) else None

    @property
    def layout(self) -> ListLayout | None:
        if isinstance(self.contents, PackedList):
            return self.contents.layout
        layouts = [*map(ListLayout.of, self.contents)]
        return functools.reduce(ListLayout.joined, layouts) if layouts else None

    def packed(self, layout: ListLayout | None = None) -> PackedList:
        if isinstance(self.contents, PackedList):
            return self.contents.widened(layout or self.contents.layout)
        if layout is not None:
            return PackedList.of_items(layout, self.contents)
        if (own := self.layout) is None:
            raise ModelError("the sequence is empty")
        with self._origin():
            return PackedList.of_items(own, self.contents)

    def with_contents(self, contents: Sequence[Tensor] | PackedList) -> TensorSequence:
        return TensorSequence(contents if isinstance(contents, PackedList) else tuple(contents))

    def outputs(self) -> Sequence[Tensor] | PackedList:
        """A short sequence of known length leaves the model as its items, and any other packed."""
        if isinstance(items := self.contents, tuple):
            return items
        if isinstance(items.length, int) and items.length <= MAX_JOINED:
            return [items.item(builder.sizes([n], ())) for n in range(items.length)]
        return items


class Absent(Enum):
    ABSENT = "absent"


ABSENT = Absent.ABSENT

Value: TypeAlias = Tensor | TensorSequence | Absent


def only_tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise ShapeChangeError("a sequence or an optional stands where a tensor must")
    return tensors
