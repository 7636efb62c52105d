"""Ops that read, write or mask elements by their position. No index counts from the end."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, concat, equal, full, iota, maximum, sizes, where
from nnopt.dialects.nn.decompositions.addressing import (
    addressed_slices,
    checked_from_start,
    coordinate,
    offsets,
    scatter,
    with_shape,
)
from nnopt.errors import ModelError
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.arguments import one_axis, one_size, require_rank
from nnopt.importers.tensorflow.registry import converts

_COMBINERS = {"Update": "replace", "Add": "add", "Sub": "add", "Max": "max", "Min": "min"}


def _valid(node: Node, indices: Tensor, extent: Index) -> Tensor:
    """Make a negative index an error. The gather checks the upper bound itself."""
    known = node.peek(indices)
    if indices.dtype.kind == "i" and known is not None and known.min(initial=0) == 0:
        return indices
    return checked_from_start(indices, extent)


@converts("Gather", takes=Takes.NARROW, ignores=["validate_indices"])
def gather_rows(node: Node, params: Tensor, indices: Tensor) -> Tensor:
    return params.take(_valid(node, indices, params.shape[params.axis(0)]))


@converts("GatherV2", takes=Takes.NARROW)
def gather(node: Node, params: Tensor, indices: Tensor, axis: Tensor, *, batch_dims: int) -> Tensor:
    along = one_axis(node, params, axis)
    batch_dims += indices.rank if batch_dims < 0 else 0
    if not 0 <= batch_dims <= min(along, indices.rank):
        raise ModelError("batch_dims cannot exceed the axis, or the rank of the indices")
    if batch_dims == 0:
        return params.take(_valid(node, indices, params.shape[along]), along)
    # Every axis up to the chosen one is addressed, those outside the batch by their own positions.
    indices = with_shape(indices, params.shape[:batch_dims] + indices.shape[batch_dims:], "indices")
    chosen = checked_from_start(indices, params.shape[along]).unsqueeze(range(batch_dims, along))
    grid, addressed = params.shape[:along] + chosen.shape[along:], params.shape[: along + 1]
    places = offsets([*(coordinate(grid, outer) for outer in range(along)), chosen], addressed)
    return params.reshape([index.product(addressed), *params.shape[along + 1 :]]).take(places)


def _slices_and_places(node: Node, x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    (length,) = node.static([indices.shape[indices.axis(-1)]], "length of an index tuple")
    return addressed_slices(x, indices, length, 0, checked_from_start)


@converts("GatherNd", takes=Takes.NARROW)
def gather_nd(node: Node, params: Tensor, indices: Tensor) -> Tensor:
    slices, places = _slices_and_places(node, params, indices)
    return slices.take(places)


def _scattered(node: Node, x: Tensor, indices: Tensor, updates: Tensor, combine: str) -> Tensor:
    if indices.rank == 1 and updates.rank == x.rank:  # Each entry is a tuple of its own.
        indices = indices.unsqueeze([1])
    slices, places = _slices_and_places(node, x, indices)
    combine = "max" if combine == "add" and x.dtype == BOOL else combine
    return scatter(slices, places, updates, combine).reshape(x.shape)


@converts("ScatterNd")
def scatter_nd(node: Node, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    zeros = full(node.sizes(shape, "shape"), 0, updates.dtype)
    return _scattered(node, zeros, indices, updates, "add")


@converts(*(f"TensorScatter{name}" for name in _COMBINERS))
def tensor_scatter(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    name = node.op_type.removeprefix("TensorScatter")
    return _scattered(node, x, indices, -updates if name == "Sub" else updates, _COMBINERS[name])


@converts("InvertPermutation")
def invert_permutation(x: Tensor) -> Tensor:
    require_rank(x, 1)
    return scatter(full(x.shape, 0, I64), checked_from_start(x, x.size), iota(x.size))


@converts("DynamicStitch", "ParallelDynamicStitch", takes=Takes.NARROW)
def stitch(node: Node, indices: Sequence[Tensor], data: Sequence[Tensor]) -> Tensor:
    if not indices:
        raise ModelError("there is nothing to stitch")
    places = concat([part.reshape([part.size]) for part in indices], 0)
    rows = concat(
        [x.reshape([at.size, *x.shape[at.rank :]]) for at, x in zip(indices, data, strict=True)], 0
    )
    count = one_size(node, maximum(places.reduce("max", [0]), -1) + 1, "length")
    empty = full([count, *rows.shape[1:]], 0, rows.dtype)
    return scatter(empty, checked_from_start(places, count), rows)


@converts("OneHot", takes=Takes.NARROW)
def one_hot(
    node: Node, indices: Tensor, depth: Tensor, on_value: Tensor, off_value: Tensor, *, axis: int
) -> Tensor:
    """An index that is out of range is off everywhere."""
    chosen = indices.cast(I64).unsqueeze([axis])
    classes = iota(one_size(node, depth, "depth")).along(chosen.axis(axis), chosen.rank)
    return where(equal(chosen, classes), on_value.reshape(()), off_value.reshape(()))


@converts("SparseToDense", ignores=["validate_indices"])
def sparse_to_dense(
    node: Node, indices: Tensor, shape: Tensor, values: Tensor, default_value: Tensor
) -> Tensor:
    dense = default_value.reshape(()).broadcast(node.sizes(shape, "shape"))
    tuples = indices if indices.rank == 2 else indices.reshape([indices.size, 1])
    return _scattered(node, dense, tuples, values.broadcast(tuples.shape[:1]), "replace")


@converts("UnravelIndex")
def unravel_index(node: Node, indices: Tensor, dims: Tensor) -> Tensor:
    shape = tuple(node.sizes(dims, "shape"))
    places, column = (
        checked_from_start(indices, index.product(shape)),
        (len(shape),) + (1,) * indices.rank,
    )
    return places / sizes(index.row_major_strides(shape), column) % sizes(shape, column)
