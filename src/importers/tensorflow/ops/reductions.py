"""Ops that combine elements along axes or within segments."""

from __future__ import annotations

import numpy as np

from nnopt.dialects import index
from nnopt.dialects.dtypes import F64, I64, U64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    constant,
    full,
    maximum,
    minimum,
    size_value,
    sqrt,
    where,
)
from nnopt.dialects.nn.control_builder import as_size
from nnopt.dialects.nn.decompositions.addressing import (
    accumulated,
    checked_from_start,
    coordinate,
    scatter,
    with_shape,
)
from nnopt.dialects.nn.decompositions.patches import OUTSIDE
from nnopt.errors import ModelError
from nnopt.importers.nodes import Node
from nnopt.importers.tensorflow.arguments import one_axis, one_size, require_rank
from nnopt.importers.tensorflow.registry import converts

_KINDS = {
    "Sum": "sum",
    "Mean": "mean",
    "Prod": "product",
    "Max": "max",
    "Min": "min",
    "Any": "max",
    "All": "min",
}
_COMBINERS = {
    "Sum": "add",
    "Mean": "add",
    "SqrtN": "add",
    "Prod": "mul",
    "Max": "max",
    "Min": "min",
}


@converts(*_KINDS, "EuclideanNorm")
def reduce(node: Node, x: Tensor, reduction_indices: Tensor, *, keep_dims: bool) -> Tensor:
    axes = node.ints(reduction_indices, "axes")
    if node.op_type == "EuclideanNorm":
        squares = (x * x).reduce("sum", axes)
        reduced = sqrt(squares if x.dtype.kind == "f" else squares.cast(F64))
    elif node.op_type == "Mean" and x.dtype.kind != "f" and x.dtype != U64:
        reduced = x.cast(I64).reduce("mean", axes)  # The mean fits the type, but not the sum.
    else:
        reduced = x.reduce(_KINDS[node.op_type], axes)
    return reduced if keep_dims else reduced.squeeze(axes)


@converts("L2Loss")
def l2_loss(t: Tensor) -> Tensor:
    return (t * t).reduce("sum", range(t.rank)).reshape(()) / 2


@converts("Cumsum", "Cumprod")
def accumulate(node: Node, x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
    combine = "add" if node.op_type == "Cumsum" else "mul"
    return accumulated(x, combine, one_axis(node, x, axis), exclusive, reverse)


@converts(*(f"UnsortedSegment{name}" for name in ("Sum", "Prod", "Max", "Min")))
def unsorted_segments(node: Node, data: Tensor, ids: Tensor, num_segments: Tensor) -> Tensor:
    """Elements with a negative segment id are dropped."""
    count, name = (
        one_size(node, num_segments, "number of segments"),
        node.op_type.removeprefix("UnsortedSegment"),
    )
    ids = ids.cast(I64)
    places = where(ids < 0, OUTSIDE, where(ids < size_value(count), ids, size_value(count + 1)))
    return _combined(data, places, count + 1, name).narrow(0, 0, count)


@converts(*(f"Segment{name}" for name in ("Sum", "Mean", "Prod", "Max", "Min")))
def sorted_segments(node: Node, data: Tensor, ids: Tensor) -> Tensor:
    return _segments(data, ids, _count_of(ids), node.op_type.removeprefix("Segment"))


@converts(
    "SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN", ignores=["sparse_gradient"]
)
def sparse_segments(node: Node, data: Tensor, indices: Tensor, ids: Tensor) -> Tensor:
    rows = data.take(checked_from_start(indices, data.shape[data.axis(0)]))
    return _segments(rows, ids, _count_of(ids), node.op_type.removeprefix("SparseSegment"))


def _count_of(ids: Tensor) -> Index:
    require_rank(ids, 1, "segment ids")
    return as_size(maximum(ids.cast(I64).reduce("max", [0]), -1) + 1, "segments")


def _segments(data: Tensor, ids: Tensor, count: Index, name: str) -> Tensor:
    """An empty segment gives 0, or 1 for a product."""
    places = checked_from_start(ids, count)
    totals = _combined(data, places, count, name)
    if name in ("Sum", "Prod"):
        return totals
    members = _combined(full(ids.shape, 1, I64), places, count, "Sum").along(0, totals.rank)
    if name in ("Max", "Min"):
        return where(members > 0, totals, 0)
    divisor = maximum(members, 1).cast(data.dtype)
    return totals / (divisor if name == "Mean" else sqrt(divisor))


def _combined(data: Tensor, places: Tensor, count: Index, name: str) -> Tensor:
    """An empty maximum or minimum is the furthest finite number, and not an infinity."""
    if data.dtype.kind == "b":
        raise ModelError("the data must be numbers, not booleans")
    limits = np.finfo(data.dtype) if data.dtype.kind == "f" else np.iinfo(data.dtype)
    neutral = {"Prod": 1, "Max": limits.min, "Min": limits.max}.get(name, 0)
    start = constant(neutral, data.dtype).broadcast([count, *data.shape[places.rank :]])
    return scatter(start, places, data, _COMBINERS[name])


@converts("Bincount", "DenseBincount")
def count_values(
    node: Node, x: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False
) -> Tensor:
    """Values from `size` up are dropped. DenseBincount counts each row of a matrix by itself."""
    bins = one_size(node, size, "size")
    lead = x.shape[:1] if node.op_type == "DenseBincount" and x.rank == 2 else ()
    places = checked_from_start(minimum(x.cast(I64), size_value(bins)), bins + 1)
    if lead:
        places += coordinate(x.shape, 0) * size_value(bins + 1)
    is_plain = binary_output or weights.size == 0
    terms = full(x.shape, 1, weights.dtype) if is_plain else weights
    empty = full([index.product(lead) * (bins + 1)], 0, weights.dtype)
    totals = scatter(empty, places, terms, "replace" if binary_output else "add")
    return totals.reshape([*lead, bins + 1]).narrow(len(lead), 0, bins)


@converts("HistogramFixedWidth")
def histogram(node: Node, values: Tensor, value_range: Tensor, nbins: Tensor) -> Tensor:
    """A value that is out of range counts for the nearest bin."""
    bins, ends = (
        one_size(node, nbins, "number of bins"),
        with_shape(value_range, [2], "range").cast(F64),
    )
    low, high = (ends.narrow(0, position, 1).reshape(()) for position in (0, 1))
    steps = maximum(values.cast(F64) - low, 0) / ((high - low) / size_value(bins, F64))
    places = minimum(steps.cast(I64), size_value(bins - 1))
    return scatter(full([bins], 0, I64), places, full(values.shape, 1, I64), "add")
