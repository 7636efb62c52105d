"""Non-maximum suppression: keeping the best boxes, and dropping those that overlap them."""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.dialects.dtypes import I64, highest
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    constant,
    equal,
    full,
    iota,
    maximum,
    minimum,
    size_value,
    where,
)
from nnopt.dialects.nn.control_builder import repeat_while
from nnopt.dialects.nn.decompositions.addressing import scatter, true_positions
from nnopt.dialects.nn.decompositions.extremes import position_of_extreme
from nnopt.dialects.nn.decompositions.sorting import sort_keys


@dataclass(frozen=True)
class Boxes:
    """Each edge is a tensor of its own, so that the work on many boxes runs in vectors."""

    top: Tensor
    left: Tensor
    bottom: Tensor
    right: Tensor

    @staticmethod
    def between(y1: Tensor, x1: Tensor, y2: Tensor, x2: Tensor) -> Boxes:
        """Makes boxes from any two opposite corners."""
        return Boxes(minimum(y1, y2), minimum(x1, x2), maximum(y1, y2), maximum(x1, x2))

    @property
    def area(self) -> Tensor:
        return maximum(self.bottom - self.top, 0) * maximum(self.right - self.left, 0)

    def take(self, positions: Tensor) -> Boxes:
        edges = (self.top, self.left, self.bottom, self.right)
        return Boxes(*(edge.take(positions) for edge in edges))

    def intersection_over_union(self, other: Boxes) -> Tensor:
        shared = Boxes(
            maximum(self.top, other.top),
            maximum(self.left, other.left),
            minimum(self.bottom, other.bottom),
            minimum(self.right, other.right),
        ).area
        return shared / (self.area + other.area - shared)


def suppress(
    boxes: Boxes, scores: Tensor, overlap: Tensor, floor: Tensor | None, limit: Index
) -> Tensor:
    """The positions of up to `limit` boxes, best first, and then -1 for each that is lacking.

    A box is dropped unless it scores above `floor`, and if its intersection over union with a
    better box that was kept is above `overlap`. A box whose score is NaN is always dropped.
    """
    # The loop sees only the boxes that score well enough, which as a rule are few.
    candidates = true_positions(equal(scores, scores) if floor is None else scores > floor)
    boxes, keys = boxes.take(candidates), sort_keys(scores.take(candidates), descending=True)
    position, capacity = iota(candidates.size), size_value(limit)
    dropped = highest(keys.dtype)  # Not even minus infinity has this key.

    def can_go_on(keys: Tensor, count: Tensor) -> Tensor:
        return (keys.reduce("min", [0]).reshape(()) < dropped) & (count < capacity)

    def keep_best(_: Tensor, keys: Tensor, count: Tensor, turns: Tensor) -> list[Tensor]:
        best = position_of_extreme(keys, "min", 0)
        is_best = equal(position, best)
        is_covered = boxes.intersection_over_union(boxes.take(best)) > overlap
        keys, next_count = where(is_best | is_covered, dropped, keys), count + 1
        return [can_go_on(keys, next_count), keys, next_count, where(is_best, count, turns)]

    # A box whose turn never comes goes to one spare place at the end.
    zero, never = constant(0, I64), capacity.broadcast(candidates.shape)
    *_, turns = repeat_while([can_go_on(keys, zero), keys, zero, never], keep_best)
    return scatter(full([limit + 1], -1, I64), turns, candidates).narrow(0, 0, limit)
