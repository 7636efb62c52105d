"""Non-maximum suppression: keeping the best boxes, and dropping those that overlap them.

The candidates are taken in rounds, the best first. A round drops those of its boxes that overlap
one kept earlier, and then keeps its best box again and again. So keeping a box costs a pass over
one round, and once the limit is reached the other candidates are never compared.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, I64, Number, highest
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    concat,
    constant,
    equal,
    full,
    iota,
    maximum,
    minimum,
    size_value,
    stack,
    where,
)
from nnopt.dialects.nn.control_builder import as_size, choose, repeat, repeat_while
from nnopt.dialects.nn.decompositions.addressing import (
    count_true,
    scatter,
    scatter_distinct,
    true_positions,
)
from nnopt.dialects.nn.decompositions.sorting import sort_keys
from nnopt.dialects.nn.decompositions.top_k import smallest_unsorted

ROUNDS = 16
"""Each round is picked out of all the candidates, so there must not be many."""

BLOCK = 32
"""So many scores are passed over together if none of them is a candidate's."""

SMALLEST_ROUND = 256
"""A pass over fewer boxes than this takes no longer than starting it."""


@dataclass(frozen=True)
class Boxes:
    """The rows are top, left, bottom, right and area, so that many boxes fill a vector."""

    rows: Tensor

    @staticmethod
    def of(top: Tensor, left: Tensor, bottom: Tensor, right: Tensor) -> Boxes:
        return Boxes(stack([top, left, bottom, right, _area(top, left, bottom, right)]))

    @staticmethod
    def between(y1: Tensor, x1: Tensor, y2: Tensor, x2: Tensor) -> Boxes:
        """Makes boxes from any two opposite corners."""
        return Boxes.of(minimum(y1, y2), minimum(x1, x2), maximum(y1, y2), maximum(x1, x2))

    def take(self, positions: Tensor) -> Boxes:
        return Boxes(self.rows.take(positions, 1))

    def as_row(self) -> Boxes:
        return Boxes(self.rows.unsqueeze([1]))

    def as_column(self) -> Boxes:
        return Boxes(self.rows.unsqueeze([2]))

    def intersection_over_union(self, other: Boxes) -> Tensor:
        ours, theirs = self.rows.split(5, 0), other.rows.split(5, 0)
        starts, ends = map(maximum, ours[:2], theirs[:2]), map(minimum, ours[2:4], theirs[2:4])
        shared = _area(*starts, *ends)
        return (shared / (ours[4] + theirs[4] - shared)).squeeze([0])


def _area(top: Tensor, left: Tensor, bottom: Tensor, right: Tensor) -> Tensor:
    return maximum(bottom - top, 0) * maximum(right - left, 0)


def suppress(
    boxes: Boxes, scores: Tensor, overlap: Tensor, floor: Tensor | None, limit: Index
) -> Tensor:
    """The positions of up to `limit` boxes, best first, and then -1 for each that is lacking.

    A box is dropped unless it scores above `floor`, and if its intersection over union with a
    better box that was kept is above `overlap`. A box whose score is NaN is always dropped.
    """
    candidates = _candidates(scores.unsqueeze([0]), floor)(constant(0, I64))
    return _in_rounds(boxes.take, candidates, scores.take(candidates), overlap, limit)


def suppress_each_class(
    boxes: Boxes, scores: Tensor, overlap: Tensor, floor: Tensor | None, limit: Index
) -> Tensor:
    """`suppress` for scores [image, class, box], as [image * class, limit].

    The classes of an image share its boxes, and `boxes` lists those of one image after another.
    """
    images, classes, count = scores.shape
    flat = scores.reshape([scores.size])
    candidates_of = _candidates(scores.reshape([images * classes, count]), floor)

    def one_class(row: Tensor) -> list[Tensor]:
        candidates = candidates_of(row)
        first_box = row / size_value(classes) * size_value(count)
        own = flat.take(row * size_value(count) + candidates)
        return [_in_rounds(lambda at: boxes.take(first_box + at), candidates, own, overlap, limit)]

    return repeat(images * classes, [], one_class)[0]


def _candidates(scores: Tensor, floor: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Gives a function from a row's number to the positions of its boxes that score well enough.

    As a rule those are few. So one pass over all the rows finds the blocks that hold any, and a row
    looks again only at those, and at its short last block.
    """
    rows, count = scores.shape
    whole, flat = count // BLOCK, scores.reshape([scores.size])

    def passes(x: Tensor) -> Tensor:
        return equal(x, x) if floor is None else x > floor

    blocks = scores.narrow(1, 0, whole * BLOCK).reshape([rows, whole, BLOCK])
    last = full([rows, index.ceil_div(count, BLOCK) - whole], True, BOOL)
    occupied = concat([count_true(passes(blocks)).squeeze([2]) > 0, last], 1)

    def in_row(row: Tensor) -> Tensor:
        starts = true_positions(occupied.take(row)) * BLOCK
        places = starts.unsqueeze([1]) + iota(BLOCK)
        own = flat.take(row * size_value(count) + minimum(places, size_value(count - 1)))
        found = true_positions(passes(own) & (places < size_value(count)))
        return starts.take(found / BLOCK) + found % BLOCK

    return in_row


def _in_rounds(
    boxes_at: Callable[[Tensor], Boxes],
    candidates: Tensor,
    scores: Tensor,
    overlap: Tensor,
    limit: Index,
) -> Tensor:
    """`scores` are those of the candidates."""
    keys, capacity = sort_keys(scores, descending=True), size_value(limit)

    def one_round(_: Tensor, keys: Tensor, count: Tensor, chosen: Tensor) -> list[Tensor]:
        members = _best_share(keys)
        positions = candidates.take(members)
        own, kept = boxes_at(positions), boxes_at(chosen.narrow(0, 0, as_size(count, "kept")))
        overlaps = own.as_row().intersection_over_union(kept.as_column()) > overlap
        is_covered = overlaps.reduce("max", [0])
        own_keys = where(is_covered.squeeze([0]), _dropped(keys), keys.take(members))
        count, turns = _keep_best(own, own_keys, overlap, count, capacity)
        keys = scatter_distinct(keys, members, full(members.shape, _dropped(keys), keys.dtype))
        chosen = scatter_distinct(chosen, turns, where(turns < capacity, positions, -1))
        return [_can_go_on(keys, count, capacity), keys, count, chosen]

    # A box whose turn never comes goes to one spare place at the end.
    zero, nothing = constant(0, I64), full([limit + 1], -1, I64)
    *_, chosen = repeat_while([_can_go_on(keys, zero, capacity), keys, zero, nothing], one_round)
    return chosen.narrow(0, 0, limit)


def _best_share(keys: Tensor) -> Tensor:
    """The positions of the smallest keys, as many as a round takes, from left to right."""
    share = index.minimum(keys.size, index.maximum(SMALLEST_ROUND, keys.size // ROUNDS + 1))
    return choose(
        size_value(keys.size) <= SMALLEST_ROUND,
        lambda: [iota(share)],
        lambda: [smallest_unsorted(keys.unsqueeze([0]), share).squeeze([0])],
    )[0]


def _keep_best(
    boxes: Boxes, keys: Tensor, overlap: Tensor, count: Tensor, capacity: Tensor
) -> list[Tensor]:
    """Keeps the best box that is left, again and again. Gives the new count and each box's turn.

    The turn of a box that is not kept is `capacity`.
    """

    numbers, beyond = iota(keys.size), size_value(keys.size)

    def state(keys: Tensor, count: Tensor, turns: Tensor) -> list[Tensor]:
        least = keys.reduce("min", [0])
        return [_can_go_on(least, count, capacity), least, keys, count, turns]

    def step(_: Tensor, least: Tensor, keys: Tensor, count: Tensor, turns: Tensor) -> list[Tensor]:
        best = where(equal(keys, least), numbers, beyond).reduce("min", [0])
        is_covered = boxes.intersection_over_union(boxes.take(best)) > overlap
        keys = where(equal(numbers, best) | is_covered, _dropped(keys), keys)
        return state(keys, count + 1, scatter(turns, best, count.reshape([1])))

    return repeat_while(state(keys, count, capacity.broadcast(keys.shape)), step)[-2:]


def _can_go_on(keys: Tensor, count: Tensor, capacity: Tensor) -> Tensor:
    least = keys if keys.size == 1 else keys.reduce("min", [0])
    return (least.reshape(()) < _dropped(keys)) & (count < capacity)


def _dropped(keys: Tensor) -> Number:
    """The key of a box that is out. Not even a score of minus infinity has it."""
    return highest(keys.dtype)
