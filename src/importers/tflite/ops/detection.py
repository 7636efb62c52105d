"""Choosing among boxes: non-maximum suppression, and the custom operator that ends an SSD."""

from __future__ import annotations

import numpy as np

from nnopt.dialects import index
from nnopt.dialects.dtypes import F32
from nnopt.dialects.nn.builder import Tensor, concat, constant, exp, iota, where
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.decompositions.top_k import extremes_of_rows
from nnopt.errors import ModelError
from nnopt.importers.tensorflow.arguments import require_rank
from nnopt.importers.tflite.model import CUSTOM
from nnopt.importers.tflite.registry import TFLiteNode, converts


def _just_below(threshold: Tensor) -> Tensor:
    """Lower a threshold by one step, since TFLite tests with >= and TensorFlow's ops with >."""
    tiny = float(np.finfo(F32).tiny)
    return threshold - (abs(threshold) * (2.0**-24 * (1 + 2.0**-20)) + tiny)


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppression(
    node: TFLiteNode, boxes: Tensor, scores: Tensor, count: Tensor, overlap: Tensor, *others: Tensor
) -> list[Tensor]:
    inputs = (boxes, scores, count, _just_below(overlap), *others)
    return node.as_in_tensorflow("NonMaxSuppressionV5", *inputs, pad_to_max_output_size=True)


@converts(f"{CUSTOM}TFLite_Detection_PostProcess")
def detections(
    node: TFLiteNode,
    offsets: Tensor,
    scores: Tensor,
    anchors: Tensor,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Tensor]:
    """Return one image's boxes, their classes, scores and number. Spare rows are zeros."""
    require_rank(offsets, 3, "box encodings")
    require_rank(scores, 3, "scores")
    count = anchors.shape[anchors.axis(0)]
    if min(max_detections, max_classes_per_detection, num_classes, detections_per_class) < 1:
        raise ModelError("its numbers of detections and classes must be positive")
    offsets = with_shape(offsets, [1, count, offsets.shape[2]], "box encodings").squeeze([0])
    scaled = offsets.narrow(1, 0, 4) / constant([y_scale, x_scale, h_scale, w_scale], F32)
    boxes = _decoded(scaled, with_shape(anchors, [count, 4], "anchors"))
    # A column before those of the classes is the background's.
    scores = with_shape(scores, [1, count, scores.shape[2]], "scores").squeeze([0])
    scores = scores.narrow(1, scores.shape[1] - num_classes, num_classes)
    limits = constant(nms_iou_threshold, F32), _just_below(constant(nms_score_threshold, F32))
    rows = max_detections * max_classes_per_detection
    if use_regular_nms:
        corners, best, classes, found = node.as_in_tensorflow(
            "CombinedNonMaxSuppression",
            boxes.unsqueeze([0, 2]),
            scores.unsqueeze([0]),
            constant(detections_per_class),
            constant(max_detections),
            *limits,
            pad_per_class=False,
            clip_boxes=False,
        )
        results = [pad_axis(x, 1, 0, rows - max_detections) for x in (corners, classes, best)]
        return [*results, found]
    ranks = index.minimum(max_classes_per_detection, num_classes)
    best, classes = extremes_of_rows(scores, ranks, largest=True)
    inputs = (boxes, best.narrow(1, 0, 1).squeeze([1]), constant(max_detections), *limits)
    chosen, found = node.as_in_tensorflow(
        "NonMaxSuppressionV4", *inputs, pad_to_max_output_size=True
    )[:2]

    def listed(x: Tensor) -> Tensor:
        kept = where((iota(max_detections) < found).along(0, x.rank), x.take(chosen), 0)
        kept = pad_axis(kept, 1, 0, max_classes_per_detection - ranks)
        return kept.reshape([1, rows, *x.shape[2:]])

    corners = boxes.unsqueeze([1]).broadcast([count, ranks, 4])
    return [listed(corners), listed(classes), listed(best), found.reshape([1])]


def _decoded(offsets: Tensor, anchors: Tensor) -> Tensor:
    """Corners, from anchors that are a centre and a size, and how far each box is from its own."""
    sizes = anchors.narrow(1, 2, 2)
    centres = offsets.narrow(1, 0, 2) * sizes + anchors.narrow(1, 0, 2)
    halves = 0.5 * exp(offsets.narrow(1, 2, 2)) * sizes
    return concat([centres - halves, centres + halves], 1)
