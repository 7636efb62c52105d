"""Reading and writing at positions that come from data, on top of `nn.gather` and `nn.scatter`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64, I32, I64, U64, highest
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    concat,
    constant,
    full,
    iota,
    size_value,
    sizes,
    where,
)
from nnopt.dialects.nn.control_builder import as_size
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError


def coordinate(shape: Shape, axis: int) -> Tensor:
    """Each element's position on one axis, shaped to broadcast against `shape`."""
    return iota(shape[axis]).along(axis, len(shape))


def diagonal_numbers(shape: Shape) -> Tensor:
    """How far above the main diagonal each element of a matrix lies."""
    return coordinate(shape, 1) - coordinate(shape, 0)


def checked(positions: Tensor, extent: Index) -> Tensor:
    """Positions counted from the start. One outside `[-extent, extent)` is an error."""
    return build(nn.CheckIndexOp, positions, extent=extent)


def checked_from_start(positions: Tensor, extent: Index) -> Tensor:
    """Like `checked`, but a negative position is an error too."""
    positions = positions.cast(I64)
    return checked(where(positions < 0, size_value(extent), positions), extent)


def with_shape(x: Tensor, shape: Sequence[Index], role: str) -> Tensor:
    """`x`, which must have this shape. Symbolic sizes are compared when the model runs."""
    message = f"the {role} must have the shape {listed(shape)}, not {listed(x.shape)}"
    require = nn.Requirements()
    require.that(x.rank == len(shape), message)
    for axis, size in enumerate(shape):
        require.equal(x.shape[axis], size, message)
        x = x.reshape(nn.replaced(x.shape, axis, size))  # One at a time, so that each is checked.
    return x


def offsets(coordinates: Sequence[Tensor], shape: Shape) -> Tensor:
    """The row-major offsets of elements whose coordinates lie inside `shape`."""
    total = coordinates[0] if coordinates else constant(0, I64)
    for position, size in zip(coordinates[1:], shape[1:], strict=True):
        total = total * size_value(size) + position
    return total


def offsets_along(positions: Tensor, shape: Shape, axis: int) -> Tensor:
    """The offset in `shape` of each element of `positions`, moved along `axis` to its value."""
    message = f"indices of shape {listed(positions.shape)} do not fit into {listed(shape)}"
    if positions.rank != len(shape):
        raise ModelError(message)
    coordinates = []
    for other, size in enumerate(shape):
        if other != axis and index.at_most(size + 1, positions.shape[other]):
            raise ModelError(message)
        at = positions if other == axis else coordinate(positions.shape, other)
        inside = other != axis and index.at_most(positions.shape[other], size)
        coordinates.append(at if inside else checked(at, size))
    return offsets(coordinates, shape)


def take_along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """NumPy's `take_along_axis`, without broadcasting."""
    return x.reshape([x.size]).take(offsets_along(positions, x.shape, x.axis(axis)))


def addressed_slices(
    data: Tensor,
    indices: Tensor,
    length: int,
    batch_dims: int,
    check: Callable[[Tensor, Index], Tensor],
) -> tuple[Tensor, Tensor]:
    """`data` as a list of slices, and the place in it that each tuple of `length` indices names."""
    depth = batch_dims + length
    if depth > data.rank:
        raise ModelError(f"the indices address {depth} axes, but the data has {data.rank}")
    tuples: Shape = (*data.shape[:batch_dims], *indices.shape[batch_dims:-1])
    indices = with_shape(indices, (*tuples, length), "indices")
    coordinates = [coordinate(tuples, axis) for axis in range(batch_dims)] + [
        check(indices.narrow(len(tuples), n, 1).reshape(tuples), data.shape[batch_dims + n])
        for n in range(length)
    ]
    slices = data.reshape([index.product(data.shape[:depth]), *data.shape[depth:]])
    return slices, offsets(coordinates, data.shape[:depth]).broadcast(tuples)


def reversed_prefixes(x: Tensor, lengths: Tensor, time_axis: int) -> Tensor:
    """The first two axes are time and batch, in either order. Each sequence has its own length."""
    plane, batch_axis = x.shape[:2], 1 - time_axis
    lengths = with_shape(lengths, [plane[batch_axis]], "sequence lengths")
    lengths = checked_from_start(lengths, plane[time_axis] + 1).along(batch_axis, 2)
    at = [coordinate(plane, axis) for axis in (0, 1)]
    time = at[time_axis]
    at[time_axis] = where(time < lengths, lengths - 1 - time, time)
    return x.reshape([index.product(plane), *x.shape[2:]]).take(offsets(at, plane))


def scatter(x: Tensor, positions: Tensor, updates: Tensor, combine: str = "replace") -> Tensor:
    return build(nn.ScatterOp, x, positions, updates, combine=combine)


def scatter_distinct(
    x: Tensor, positions: Tensor, updates: Tensor, combine: str = "replace"
) -> Tensor:
    """A scatter whose order does not matter: only equal replacements may go to one place."""
    return build(nn.ScatterOp, x, positions, updates, combine=combine, commutes=True)


def put_rows(x: Tensor, rows: Tensor, positions: Tensor, axis: int, *, distinct: bool) -> Tensor:
    """Replace slices of `x` along an axis. `positions` broadcast against the axes up to it."""
    outer = [coordinate(rows.shape[: axis + 1], n) for n in range(axis)]
    shape = x.shape[: axis + 1]
    at = offsets([*outer, checked_from_start(positions, x.shape[axis])], shape)
    slices = x.reshape([index.product(shape), *x.shape[axis + 1 :]])
    return (scatter_distinct if distinct else scatter)(slices, at, rows).reshape(x.shape)


def scatter_mean(x: Tensor, positions: Tensor, updates: Tensor) -> Tensor:
    """The mean of each slice of `x` and the updates that go to it. Integers round down."""
    wide = {"f": F64, "u": U64}.get(x.dtype.kind, I64)
    counts = scatter(full(x.shape[:1], 1, wide), positions, full(positions.shape, 1, wide), "add")
    counts = counts.along(0, x.rank)
    own, others, shares = x.cast(wide), updates.cast(wide), counts.take(positions)
    # Terms that are divided before they are added cannot overflow.
    divided = scatter(own / counts, positions, others / shares, "add")
    if wide == F64:
        exact = scatter(own, positions, others, "add") / counts
        return where(abs(exact) < float("inf"), exact, divided).cast(x.dtype)
    rest = scatter(own % counts, positions, others % shares, "add")
    return (divided + rest / counts - (rest % counts < 0).cast(wide)).cast(x.dtype)


def running(x: Tensor, combine: str = "add", axis: int = 0) -> Tensor:
    """Each element combined with all those before it."""
    return build(nn.CumulativeOp, x, combine=combine, axis=x.axis(axis))


def accumulated(x: Tensor, combine: str, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """Running sums or products, which may leave out the element itself, or run backwards."""
    terms = x.flip(axis) if reverse else x
    if exclusive:
        first = full(nn.replaced(x.shape, axis, 1), 0 if combine == "add" else 1, x.dtype)
        terms = concat([first, terms], axis).narrow(axis, 0, x.shape[axis])
    totals = running(terms, combine, axis)
    return totals.flip(axis) if reverse else totals


def count_true(mask: Tensor) -> Tensor:
    """Counts along the last axis, which stays. Twice as many lanes count where 32 bits suffice."""
    counter = I32 if index.at_most(mask.shape[-1], int(highest(I32))) else I64
    return mask.cast(counter).reduce("sum", [-1]).cast(I64)


def true_positions(mask: Tensor, count: Index | None = None) -> Tensor:
    """The row-major offsets at which `mask` is true, in order. Give their `count` if known."""
    flat = mask.reshape([mask.size])
    ones = flat.cast(I64)
    if count is None:
        count = as_size(ones.reduce("sum", [0]))
    # The false elements all write a zero to one spare place at the end.
    places = where(flat, running(ones) - 1, size_value(count))
    found = scatter_distinct(full([count + 1], 0, I64), places, where(flat, iota(mask.size), 0))
    return found.narrow(0, 0, count)


def true_coordinates(mask: Tensor) -> Tensor:
    """Returns the coordinates at which `mask` is true, as [axis, element]."""
    found = true_positions(mask)
    if mask.rank == 0:
        return full([0, found.size], 0, I64)
    if mask.rank == 1:
        return found.unsqueeze([0])
    column = (mask.rank, 1)
    return found / sizes(index.row_major_strides(mask.shape), column) % sizes(mask.shape, column)
