"""Top-k: the first k elements of each row in sorted order, without sorting the row.

A long row is read once, to find the best element in each block of 16. The k best elements lie in
the k best blocks, so only those blocks are looked at again. Every step takes linear time whatever
the values are, and of equal elements the earlier one comes first.
"""

from __future__ import annotations

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64, highest
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, concat, constant, equal, full, iota, size_value, where
from nnopt.dialects.nn.control_builder import repeat, require_zero
from nnopt.dialects.nn.decompositions.addressing import (
    coordinate,
    count_true,
    running,
    take_along,
    true_positions,
)
from nnopt.dialects.nn.decompositions.extremes import position_of_extreme
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.dialects.nn.decompositions.sorting import bit_width, sort_keys, sorted_order

BLOCK = 16
"""A block's 32-bit keys fill one cache line."""

FEW = 16
"""Up to this many keys are found faster one by one than with a pass for each bit."""


def extremes_of_rows(x: Tensor, count: Index, largest: bool) -> list[Tensor]:
    """The `count` largest or smallest elements along the last axis, and their positions."""
    *outer, length = x.shape
    require_zero(index.maximum(count - length, 0), "k is larger than the axis")
    rows = x.reshape([index.product(outer), length])
    positions = _first_in_order(rows, count, largest)
    return [found.reshape([*outer, count]) for found in (take_along(rows, positions, 1), positions)]


def _first_in_order(x: Tensor, count: Index, descending: bool) -> Tensor:
    rows, length = x.shape
    if count == 0:
        return full([rows, 0], 0, I64)
    if count == length:
        return sorted_order(sort_keys(x, descending))
    if count == 1:
        return position_of_extreme(sort_keys(x, descending), "min", 1)
    if index.at_most(length, 2 * BLOCK * count):
        return _smallest(sort_keys(x, descending), coordinate(x.shape, 1), count)
    positions = _candidates(x, count, descending)
    return _smallest(sort_keys(take_along(x, positions, 1), descending), positions, count)


def _candidates(x: Tensor, count: Index, descending: bool) -> Tensor:
    """The positions in each row's best `count` blocks, and those after its last whole block."""
    rows, length = x.shape
    blocks, rest = length // BLOCK, length % BLOCK
    whole = x.narrow(1, 0, blocks * BLOCK).reshape([rows, blocks, BLOCK])
    bests = sort_keys(whole, descending).reduce("min", [2]).squeeze([2])
    wanted = index.minimum(count, blocks)
    if index.at_most(count, FEW):
        chosen = _smallest_one_by_one(bests, coordinate(bests.shape, 1), wanted)
    else:
        chosen = smallest_unsorted(bests, wanted)
    if rest != 0:
        chosen = concat([chosen, size_value(blocks).broadcast([rows, 1])], 1)
    positions = chosen.unsqueeze([2]) * BLOCK + iota(BLOCK)
    return merge_last(positions, 2).narrow(1, 0, wanted * BLOCK + rest)


def _smallest(keys: Tensor, positions: Tensor, count: Index) -> Tensor:
    """The `positions` of each row's smallest keys, in the order of those keys.

    If more than `FEW` may be wanted, `positions` must ascend along each row.
    """
    if index.at_most(count, FEW):
        return _smallest_one_by_one(keys, positions, count)
    chosen = smallest_unsorted(keys, count)
    order = sorted_order(take_along(keys, chosen, 1))
    return take_along(positions.broadcast(keys.shape), take_along(chosen, order, 1), 1)


def _smallest_one_by_one(keys: Tensor, positions: Tensor, count: Index) -> Tensor:
    """Each step finds the smallest pair of a key and a position that is above the last one."""
    rows, _ = keys.shape

    def following(_: Tensor, last_key: Tensor, last_position: Tensor) -> list[Tensor]:
        is_left = (keys > last_key) | equal(keys, last_key) & (positions > last_position)
        key = where(is_left, keys, highest(keys.dtype)).reduce("min", [1])
        after = where(equal(key, last_key), last_position, -1)
        is_next = equal(keys, key) & (positions > after)
        position = where(is_next, positions, highest(I64)).reduce("min", [1])
        return [key, position, position.squeeze([1])]

    before_all = [full([rows, 1], 0, keys.dtype), full([rows, 1], -1, I64)]
    return repeat(count, before_all, following)[-1].transpose([1, 0])


def smallest_unsorted(keys: Tensor, count: Index) -> Tensor:
    """The positions of each row's `count` smallest keys, from left to right."""
    rows, length = keys.shape
    wanted, top_bit = size_value(count), 1 << (bit_width(keys) - 1)

    def bisect(step: Tensor, cutoff: Tensor) -> list[Tensor]:
        trial = cutoff | (constant(top_bit, keys.dtype) >> step.cast(keys.dtype))
        return [where(count_true(keys < trial) < wanted, trial, cutoff)]

    # The cutoff ends as the largest key to be kept. Of those that equal it, the first ones are.
    (cutoff,) = repeat(bit_width(keys), [full([rows, 1], 0, keys.dtype)], bisect)
    below, tied = keys < cutoff, equal(keys, cutoff)
    kept = below | tied & (running(tied.cast(I64), axis=1) <= wanted - count_true(below))
    row_starts = coordinate(keys.shape, 0) * size_value(length)
    return true_positions(kept, rows * count).reshape([rows, count]) - row_starts
