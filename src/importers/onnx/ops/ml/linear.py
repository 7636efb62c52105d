"""Linear models."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.errors import ModelError
from nnopt.importers.onnx.ops.ml import scores
from nnopt.importers.onnx.registry import OnnxNode, converts


def _affine(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], targets: int
) -> Tensor:
    weights = scores.as_matrix(coefficients, targets, "coefficients")
    product = scores.features_for(x, weights) @ constant(weights.T)
    return (
        product + scores.row_constant(intercepts, product, "intercepts") if intercepts else product
    )


@converts("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    return scores.transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@converts("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    node: OnnxNode,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor]:
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(labels)
    raw = _affine(x, coefficients, intercepts, count)
    if count == 1 and len(labels) == 2:
        both = scores.both_classes(raw, True, post_transform)
        return [scores.label_of(node, labels, raw > 0), both]
    if count == 1:
        label = scores.label_of(node, ["0", "1"] if classlabels_strings else [0, 1], raw > 0)
    elif count == len(labels):
        label = scores.label_of(node, labels, scores.top_class(raw))
    else:
        raise ModelError(f"it has {count} intercepts and {len(labels)} class labels")
    return [label, scores.transformed(raw, post_transform)]
