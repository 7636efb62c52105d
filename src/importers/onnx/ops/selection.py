"""Operators that pick elements out by their values."""

from __future__ import annotations

from nnopt.abi import MAX_ELEMENTS
from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.nn.builder import (
    Tensor,
    constant,
    equal,
    full,
    maximum,
    minimum,
    size_value,
    stack,
)
from nnopt.dialects.nn.decompositions.addressing import (
    coordinate,
    true_coordinates,
    true_positions,
    with_shape,
)
from nnopt.dialects.nn.decompositions.extremes import checked_extreme, position_of_extreme
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.dialects.nn.decompositions.sorting import distinct_slices
from nnopt.dialects.nn.decompositions.suppression import Boxes, suppress_each_class
from nnopt.dialects.nn.decompositions.top_k import extremes_of_rows
from nnopt.errors import ModelError
from nnopt.importers.extents import count_up_to
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts


@converts("ArgMax", "ArgMin")
def arg_extreme(
    node: OnnxNode, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    kind = "max" if node.op_type == "ArgMax" else "min"
    position = checked_extreme(x, kind, x.axis(axis), last=bool(select_last_index))
    return position if keepdims else position.squeeze([axis])


@converts("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = x.axis(axis)
    return equal(coordinate(x.shape, axis), position_of_extreme(x, "max", axis)).cast(x.dtype)


@converts("Hardmax")
def hardmax_over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
    return hardmax(merge_last(x, x.rank - x.axis(axis))).reshape(x.shape)


@converts("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return true_coordinates(x.cast(BOOL))


@converts("Compress", takes=Takes.NARROW)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ModelError("the condition must be a vector of booleans")
    if axis is None:
        x, axis = x.reshape([x.size]), 0
    return x.take(true_positions(condition), axis)


@converts("TopK", takes=Takes.NARROW)
def top_k(
    node: OnnxNode,
    x: Tensor,
    k_input: Tensor | None = None,
    *,
    k: int | None = None,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> list[Tensor]:
    # Without `sorted` any order will do, so the results are always sorted.
    x = x.move_axis(axis, -1)
    count = count_up_to(node, k_input or ([] if k is None else [k]), x.shape[-1])
    return [result.move_axis(-1, axis) for result in extremes_of_rows(x, count, bool(largest))]


@converts("Unique", takes=Takes.NARROW)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    if axis is None:
        x, axis = x.reshape([x.size]), 0
    return distinct_slices(x, axis, ascending=bool(sorted))


@converts("NonMaxSuppression")
def non_max_suppression(
    node: OnnxNode,
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if scores.rank != 3 or scores.dtype.kind != "f":
        raise ModelError("the scores must be floats of rank 3")
    batch, classes, count = scores.shape
    corners = with_shape(boxes, [batch, count, 4], "boxes").reshape([batch * count, 4])
    every_box = _read_boxes(corners, center_point_box)
    overlap = (iou_threshold or constant(0, boxes.dtype)).reshape(())
    if (known := node.peek(overlap)) is not None and not 0 <= known <= 1:
        raise ModelError(f"iou_threshold must be between 0 and 1, not {known}")
    if max_output_boxes_per_class is None or 0 in scores.shape:
        return full([0, 3], 0, I64)
    floor = None if score_threshold is None else score_threshold.reshape(())
    # Exporters write the largest int64 for "no limit", and no tensor has so many boxes.
    wanted = minimum(max_output_boxes_per_class.reshape(()).cast(I64), MAX_ELEMENTS)
    (limit,) = node.sizes(minimum(maximum(wanted, 0), size_value(count)), "number of boxes")
    chosen = suppress_each_class(every_box, scores, overlap, floor, limit)
    chosen = chosen.reshape([chosen.size])
    filled = true_positions(chosen >= 0)
    # Once exported, a division by 0 would fail even with nothing to divide.
    per_class, per_image = (size_value(index.maximum(n, 1)) for n in (limit, classes))
    row = filled / per_class
    return stack([row / per_image, row % per_image, chosen.take(filled)], 1)


def _read_boxes(boxes: Tensor, center_point_box: int) -> Boxes:
    columns = [boxes.narrow(1, column, 1).squeeze([1]) for column in range(4)]
    if center_point_box == 0:
        return Boxes.between(*columns)
    if center_point_box == 1:
        x, y, width, height = columns
        return Boxes.of(y - height / 2, x - width / 2, y + height / 2, x + width / 2)
    raise ModelError(f"center_point_box must be 0 or 1, not {center_point_box}")
