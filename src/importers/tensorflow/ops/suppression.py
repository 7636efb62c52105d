"""Non-maximum suppression, for one list of boxes or for every class of a batch."""

from __future__ import annotations

import math

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    full,
    maximum,
    minimum,
    size_value,
    where,
)
from nnopt.dialects.nn.control_builder import as_size, repeat
from nnopt.dialects.nn.decompositions.addressing import (
    coordinate,
    with_shape,
)
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.decompositions.suppression import Boxes, suppress
from nnopt.dialects.nn.decompositions.top_k import extremes_of_rows
from nnopt.errors import UnsupportedError
from nnopt.importers.nodes import Node
from nnopt.importers.tensorflow.arguments import one_size, require_rank
from nnopt.importers.tensorflow.registry import converts


def _read_boxes(corners: Tensor) -> Boxes:
    return Boxes.between(*(corners.narrow(1, n, 1).squeeze([1]) for n in range(4)))


@converts(*(f"NonMaxSuppressionV{version}" for version in (2, 3, 4, 5)))
def non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    max_output_size: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor | None = None,
    soft_nms_sigma: Tensor | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Tensor]:
    """The chosen boxes' positions, from V5 on their scores, and from V4 on their number."""
    if soft_nms_sigma is not None and node.value(soft_nms_sigma, "sigma").any():
        raise UnsupportedError("soft suppression is not supported; soft_nms_sigma must be 0")
    require_rank(scores, 1, "scores")
    every_box = _read_boxes(with_shape(boxes, [scores.size, 4], "boxes"))
    overlap, floor = (
        x.reshape(()).cast(boxes.dtype)
        for x in (iou_threshold, score_threshold or constant(-math.inf))
    )
    wanted = one_size(node, max_output_size, "number of boxes")
    limit = wanted if pad_to_max_output_size else index.minimum(wanted, scores.size)
    chosen = (
        full([limit], -1, I64)
        if scores.size == 0
        else suppress(every_box, scores, overlap, floor, limit)
    )
    count = (chosen >= 0).cast(I64).reduce("sum", [0]).reshape(())
    if not pad_to_max_output_size:
        chosen = chosen.narrow(0, 0, as_size(count, "boxes"))
    kept_scores = [] if soft_nms_sigma is None else [pad_axis(scores, 0, 0, 1).take(chosen)]
    return [maximum(chosen, 0), *kept_scores, count][: node.output_count]


@converts("NonMaxSuppression")
def suppression_by_attribute(
    node: Node, boxes: Tensor, scores: Tensor, max_output_size: Tensor, *, iou_threshold: float
) -> list[Tensor]:
    return non_max_suppression(node, boxes, scores, max_output_size, constant(iou_threshold))


@converts("CombinedNonMaxSuppression")
def combined_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    max_output_size_per_class: Tensor,
    max_total_size: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> list[Tensor]:
    """Return each image's best boxes over all classes, their scores, classes and number."""
    require_rank(scores, 3, "scores")
    require_rank(boxes, 4, "boxes")
    batch, count, classes = scores.shape
    # Either each class has boxes of its own, or they all share one list.
    boxes = with_shape(boxes, [batch, count, boxes.shape[2], 4], "boxes").move_axis(2, 1)
    box_rows = boxes.broadcast([batch, classes, count, 4]).reshape([batch * classes, count, 4])
    score_rows = scores.move_axis(2, 1).reshape([batch * classes, count])
    per_class = one_size(node, max_output_size_per_class, "number of boxes for a class")
    total = one_size(node, max_total_size, "number of boxes")
    total = index.minimum(total, per_class * classes) if pad_per_class else total
    limit = index.minimum(per_class, count)
    overlap, floor = iou_threshold.reshape(()), score_threshold.reshape(())

    def one_class(row: Tensor) -> list[Tensor]:
        corners, own = box_rows.take(row), score_rows.take(row)
        chosen = suppress(_read_boxes(corners), own, overlap, floor, limit)
        return [corners.take(chosen), where(chosen >= 0, own.take(chosen), -math.inf)]

    corners, kept = repeat(batch * classes, [], one_class)
    spare = index.maximum(total - classes * limit, 0)
    kept = build(
        nn.PadOp, kept.reshape([batch, classes * limit]), pads=(0, 0, 0, spare), fill=-math.inf
    )
    best, places = extremes_of_rows(kept, total, largest=True)
    is_valid = best > -math.inf
    rows = where(is_valid, coordinate(places.shape, 0) * size_value(classes * limit) + places, 0)
    corners = corners.reshape([batch * classes * limit, 4]).take(rows)
    corners = minimum(maximum(corners, 0), 1) if clip_boxes else corners
    return [
        where(is_valid.unsqueeze([2]), corners, 0),
        where(is_valid, best, 0),
        where(is_valid, places / size_value(limit), 0),
        is_valid.cast(I64).reduce("sum", [1]).squeeze([1]),
    ]
