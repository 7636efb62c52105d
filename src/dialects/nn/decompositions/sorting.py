"""Stable sorting, and finding the distinct rows of a matrix with it.

Values of every type first become unsigned keys in the same order, so NaN, signs and direction
are dealt with once. Long rows are then worked through digit by digit, which takes linear time and
needs no padding to a power of two, so their length may be symbolic.
"""

from __future__ import annotations

from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, I32, I64, U64, highest, unsigned_like, widened
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    equal,
    full,
    iota,
    maximum,
    size_value,
    where,
)
from nnopt.dialects.nn.control_builder import as_size, repeat
from nnopt.dialects.nn.decompositions.addressing import (
    coordinate,
    count_true,
    running,
    scatter,
    scatter_distinct,
    take_along,
    true_positions,
)
from nnopt.dialects.nn.decompositions.padding import pad_axis

SHORT_ROW = {32: 1024, 64: 256}
"""Up to this length, for keys of so many bits, comparing all pairs beats radix sort."""

MANY_PAIRS, TINY_ROW = 1 << 24, 256
"""Unfused, every pair takes memory. With more pairs than this, only tiny rows are compared so."""

DIGIT_BITS = 4
RADIX = 1 << DIGIT_BITS
"""A block of a row has this many keys too, so that its histogram is no larger than it is."""


def bit_width(x: Tensor) -> int:
    return 8 * x.dtype.itemsize


def sort_keys(x: Tensor, descending: bool = False) -> Tensor:
    """Unsigned integers that order as `x` does. NaN is above every number, and -0 equals 0."""
    x = x.cast(widened(x.dtype))
    unsigned = unsigned_like(x.dtype)
    sign = 1 << (bit_width(x) - 1)
    if x.dtype.kind == "f":
        magnitude = abs(x).bitcast(unsigned)
        keys = where(x < 0, sign - magnitude, sign + magnitude)
        keys = where(equal(x, x), keys, highest(unsigned))
    elif x.dtype.kind == "i":
        keys = x.bitcast(unsigned) ^ sign
    else:
        keys = x.cast(unsigned)
    return ~keys if descending else keys


def sorted_order(keys: Tensor, digits: Index | None = None) -> Tensor:
    """Returns the positions in each row of a matrix, from the smallest key to the largest.

    Unless the most `digits` that a key can have are given, they are counted while the model runs.
    """
    length = keys.shape[1]
    has_many_pairs = index.size_hint(keys.size * length) > MANY_PAIRS
    if index.at_most(length, TINY_ROW if has_many_pairs else SHORT_ROW[max(bit_width(keys), 32)]):
        return _order_by_counting(keys)
    return _order_by_radix(keys, digits)


def _order_by_counting(keys: Tensor) -> Tensor:
    """An element's place is the number of elements that come before it."""
    position = iota(keys.shape[1])
    if bit_width(keys) <= 32:  # With its position below it, no key equals another.
        distinct = keys.cast(U64) << 32 | position.cast(U64)
        is_before = distinct.unsqueeze([1]) < distinct.unsqueeze([2])
    else:
        own, other = keys.unsqueeze([2]), keys.unsqueeze([1])
        is_before = (other < own) | equal(other, own) & (position < position.along(0, 2))
    return _moved(position.broadcast(keys.shape), count_true(is_before).squeeze([2]))


def _order_by_radix(keys: Tensor, passes: Index | None) -> Tensor:
    """Radix sort: a stable pass for each digit, from the lowest up."""
    rows, length = keys.shape
    if passes is None:
        keys = keys - keys.reduce("min", [1])  # Integers in a narrow range then need few passes.
        shifts = (iota(bit_width(keys) // DIGIT_BITS) * DIGIT_BITS).cast(keys.dtype)
        passes = as_size(count_true((keys.reduce("max", [0, 1]) >> shifts) > 0), "digits")
    # Whole blocks are made up with the highest key, which stays at the end.
    blocks = index.ceil_div(length, RADIX)
    keys = ~pad_axis(~keys, 1, 0, blocks * RADIX - length)

    def by_digit(step: Tensor, order: Tensor) -> list[Tensor]:
        shift = (step * DIGIT_BITS).cast(keys.dtype)
        digits = (take_along(keys, order, 1) >> shift & RADIX - 1).cast(I32)
        places = _stable_places(digits.reshape([rows, blocks, RADIX]))
        return [_moved(order, places.reshape(keys.shape))]

    (order,) = repeat(passes, [coordinate(keys.shape, 1).broadcast(keys.shape)], by_digit)
    return order.narrow(1, 0, length)


def _stable_places(digits: Tensor) -> Tensor:
    """Where counting sort puts each of the digits [row, block, member] in its row.

    Before a digit come all smaller ones, the equal ones of earlier blocks, and those of its own.
    """
    numbers, others = iota(RADIX).cast(I32), digits.unsqueeze([2])
    counts = count_true(equal(others, numbers.along(0, 2))).squeeze([3])
    totals = counts.reduce("sum", [1])
    starts = running(totals, axis=2) - totals + running(counts, axis=1) - counts
    is_ahead = equal(others, digits.unsqueeze([3])) & (numbers < numbers.along(0, 2))
    return take_along(starts, digits, 2) + count_true(is_ahead).squeeze([3])


def distinct_rows(keys: Tensor, ascending: bool) -> tuple[Tensor, Tensor]:
    """Finds where each distinct row of a matrix first occurs, and which one each row equals.

    The distinct rows are listed in ascending order, or else as they occur.
    """
    position = iota(keys.shape[0])
    order = _lexicographic_order(keys)
    previous = order.take(maximum(position - 1, 0))
    differs = (~equal(keys.take(order), keys.take(previous))).reduce("max", [1]).squeeze([1])
    starts_run = differs | equal(position, 0)
    firsts = order.take(true_positions(starts_run))
    groups = scatter_distinct(position, order, _numbered(starts_run))
    if ascending:
        return firsts, groups
    is_first = scatter_distinct(full(position.shape, False, BOOL), order, starts_run)
    return true_positions(is_first, firsts.size), _numbered(is_first).take(firsts).take(groups)


def distinct_slices(x: Tensor, axis: int, ascending: bool) -> list[Tensor]:
    """The distinct slices, the two results of `distinct_rows`, and how often each occurs."""
    slices = x.move_axis(axis, 0)
    rows = slices.reshape([slices.shape[0], index.product(slices.shape[1:])])
    firsts, groups = distinct_rows(sort_keys(rows), ascending)
    counts = scatter(full(firsts.shape, 0, I64), groups, full(groups.shape, 1, I64), "add")
    return [x.take(firsts, axis), firsts, groups, counts]


def _lexicographic_order(keys: Tensor) -> Tensor:
    """Sort by each column from the last to the first. Stability keeps the earlier work."""
    rows, columns = keys.shape
    if columns == 1:
        return sorted_order(keys.reshape([1, rows])).squeeze([0])

    def sort_by_column(step: Tensor, order: Tensor) -> list[Tensor]:
        column = keys.take(size_value(columns - 1) - step, 1).take(order)
        return [order.take(sorted_order(column.unsqueeze([0])).squeeze([0]))]

    return repeat(columns, [iota(rows)], sort_by_column)[0] if columns != 0 else iota(rows)


def _numbered(mask: Tensor) -> Tensor:
    """Number the true elements from zero. A false one repeats the number before it."""
    return running(mask.cast(I64)) - 1


def _moved(x: Tensor, places: Tensor) -> Tensor:
    """A matrix with each element at its given place in its row. No place may be taken twice."""
    row_starts = coordinate(x.shape, 0) * size_value(x.shape[1])
    return scatter_distinct(full([x.size], 0, x.dtype), row_starts + places, x).reshape(x.shape)
