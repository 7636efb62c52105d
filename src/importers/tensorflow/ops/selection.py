"""Ops that pick elements out by their values."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnopt.dialects.dtypes import BOOL, F32, F64, I32, I64
from nnopt.dialects.nn.builder import Tensor, constant, equal
from nnopt.dialects.nn.decompositions.addressing import (
    checked_from_start,
    take_along,
    true_coordinates,
    true_positions,
    with_shape,
)
from nnopt.dialects.nn.decompositions.extremes import checked_extreme
from nnopt.dialects.nn.decompositions.padding import bring_inside
from nnopt.dialects.nn.decompositions.sorting import distinct_slices
from nnopt.dialects.nn.decompositions.top_k import extremes_of_rows
from nnopt.errors import ModelError
from nnopt.importers.extents import count_up_to
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.arguments import one_axis, require_rank
from nnopt.importers.tensorflow.registry import converts


@converts("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Tensor, dimension: Tensor) -> Tensor:
    axis = one_axis(node, x, dimension)
    return checked_extreme(x, "max" if node.op_type == "ArgMax" else "min", axis).squeeze([axis])


@converts("TopKV2", takes=Takes.NARROW, ignores=["sorted"])
def top_k(node: Node, x: Tensor, k: Tensor) -> list[Tensor]:
    return extremes_of_rows(x, count_up_to(node, k, x.shape[x.axis(-1)]), largest=True)


@converts("TopK", takes=Takes.NARROW, ignores=["sorted"])
def top_k_by_attribute(node: Node, x: Tensor, *, k: int) -> list[Tensor]:
    return top_k(node, x, constant(k, I64))


@converts("NthElement")
def nth_element(node: Node, x: Tensor, n: Tensor, *, reverse: bool) -> Tensor:
    count = count_up_to(node, n + 1, x.shape[x.axis(-1)])
    values, _ = extremes_of_rows(x, count, largest=reverse)
    return values.narrow(x.rank - 1, count - 1, 1).squeeze([-1])


@converts("InTopKV2")
def in_top_k(predictions: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    """A target that is out of range, or in a row that is not finite, is not among the best."""
    require_rank(predictions, 2, "predictions")
    rows, classes = predictions.shape
    targets = with_shape(targets, [rows], "targets").cast(I64).unsqueeze([1])
    inside = bring_inside(targets, classes, "edge")
    better = (predictions > take_along(predictions, inside, 1)).cast(I64).reduce("sum", [1])
    is_finite = (abs(predictions) < math.inf).reduce("min", [1])
    return ((better < k.reshape(()).cast(I64)) & equal(inside, targets) & is_finite).squeeze([1])


@converts("Where")
def non_zero(condition: Tensor) -> Tensor:
    return true_coordinates(condition.cast(BOOL)).transpose([1, 0])


@converts("DynamicPartition", takes=Takes.NARROW)
def partition(data: Tensor, partitions: Tensor, *, num_partitions: int) -> list[Tensor]:
    rest = data.shape[partitions.rank :]
    rows = with_shape(data, partitions.shape + rest, "data").reshape([partitions.size, *rest])
    numbers = checked_from_start(partitions, num_partitions)
    return [rows.take(true_positions(equal(numbers, part))) for part in range(num_partitions)]


@converts("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", takes=Takes.NARROW)
def unique(node: Node, x: Tensor, axis: Tensor | None = None) -> list[Tensor]:
    if axis is None or axis.size == 0:
        require_rank(x, 1)
    along = 0 if axis is None or axis.size == 0 else one_axis(node, x, axis)
    values, _, groups, counts = distinct_slices(x, along, ascending=False)
    return [values, groups, counts][: node.output_count]


@converts("ListDiff")
def difference(x: Tensor, y: Tensor) -> list[Tensor]:
    """The elements of `x` that are not in `y`, and their positions."""
    require_rank(x, 1)
    require_rank(y, 1)
    positions = true_positions(~equal(x.unsqueeze([1]), y).reduce("max", [1]))
    return [x.take(positions), positions]


@converts("Bucketize")
def bucketize(x: Tensor, *, boundaries: Sequence[float]) -> Tensor:
    if list(boundaries) != sorted(boundaries):
        raise ModelError("the boundaries must be sorted")
    real = x if x.dtype == F64 else x.cast(F32)
    return _count(~(real.unsqueeze([-1]) < constant(boundaries, real.dtype)))


@converts("LowerBound", "UpperBound")
def search_sorted(node: Node, sorted_inputs: Tensor, values: Tensor) -> Tensor:
    require_rank(sorted_inputs, 2, "sorted rows")
    require_rank(values, 2, "values")
    row, value = sorted_inputs.unsqueeze([1]), values.unsqueeze([2])
    return _count(row < value if node.op_type == "LowerBound" else ~(value < row))


def _count(mask: Tensor) -> Tensor:
    return mask.cast(I32).reduce("sum", [-1]).squeeze([-1])
