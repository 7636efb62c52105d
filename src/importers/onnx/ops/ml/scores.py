"""What the models of `ai.onnx.ml` share: rows of features, transforms of scores, class labels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, I64, Array
from nnopt.dialects.nn.builder import Tensor, build, concat, constant, exp, log, sqrt, where
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.extremes import position_of_extreme
from nnopt.errors import ModelError
from nnopt.importers.onnx.labels import ZippedScores, like
from nnopt.importers.onnx.registry import OnnxNode, converts

POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""`TreeEnsemble` numbers them in this order."""

ClassLabels = Sequence[int] | Sequence[str]


def one_of(value: str, choices: Sequence[str], attribute: str) -> str:
    if value not in choices:
        raise ModelError(f"{attribute} must be one of {', '.join(choices)}, not '{value}'")
    return value


def as_rows(x: Tensor) -> Tensor:
    """A vector is one row of features."""
    if x.rank not in (1, 2):
        raise ModelError(f"the features must be a vector or a matrix, but have the rank {x.rank}")
    return x.unsqueeze([0]) if x.rank == 1 else x


def as_matrix(values: Sequence[float], rows: int, attribute: str) -> Array:
    if rows <= 0 or not values or len(values) % rows:
        raise ModelError(f"the {len(values)} values of {attribute} do not make {rows} equal rows")
    return np.array(values, F32).reshape(rows, -1)


def features_for(x: Tensor, matrix: Array) -> Tensor:
    """Give the rows in float32. They must be as long as those of a matrix of the model's."""
    rows = as_rows(x).cast(F32)
    return with_shape(rows, [rows.shape[0], matrix.shape[1]], "features")


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    """Apply a `post_transform` to each row. Only PROBIT changes a row of one score."""
    if one_of(post_transform, POST_TRANSFORMS, "post_transform") == "PROBIT":
        return _probit(scores)
    if post_transform == "NONE" or scores.shape[1] == 1:
        return scores
    if post_transform == "LOGISTIC":
        return build(nn.SigmoidOp, scores)
    if post_transform == "SOFTMAX":
        return build(nn.SoftmaxOp, scores, axis=1)
    peak = scores.reduce("max", 1)  # SOFTMAX_ZERO leaves a score of zero as it is.
    powers = where(abs(scores) > 1e-7, exp(scores - peak), scores * exp(-peak))
    return powers / powers.reduce("sum", 1)


def _probit(p: Tensor) -> Tensor:
    """onnxruntime inverts `erf` by Winitzki's approximation, which is good to three digits."""
    x, shape = 2 * p - 1, 0.147
    logarithm = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * shape) + 0.5 * logarithm
    size = math.sqrt(2) * sqrt(sqrt(middle * middle - logarithm * (1 / shape)) - middle)
    return where(x < 0, -size, size)


def both_classes(score: Tensor, is_probability: bool, post_transform: str) -> Tensor:
    """Make two columns of the one score of a two-class model."""
    one_of(post_transform, POST_TRANSFORMS, "post_transform")
    is_margin = post_transform == "LOGISTIC" or not is_probability
    pair = concat([-score if is_margin else 1 - score, score], axis=1)
    return transformed(pair, post_transform) if post_transform in ("LOGISTIC", "PROBIT") else pair


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> ClassLabels:
    if not integers and not strings:
        raise ModelError("it has no class labels")
    return strings or integers


def top_class(scores: Tensor) -> Tensor:
    """Find the first of each row's highest scores."""
    return position_of_extreme(scores, "max", 1)


def label_of(node: OnnxNode, labels: ClassLabels, position: Tensor) -> Tensor:
    """Look up a column of positions, or of booleans, and give a vector of labels."""
    position = position.cast(I64).reshape([position.shape[0]])
    if list(labels) == list(range(len(labels))):
        return position
    table = node.vocabulary.constant(
        np.array(labels, object if isinstance(labels[0], str) else I64)
    )
    return like(table, table.take(position))


def row_constant(values: Sequence[float] | Array, x: Tensor, attribute: str) -> Tensor:
    """Make a constant with one value, or with one for each entry on the last axis of `x`."""
    width = x.shape[-1] if x.rank else 1
    if not len(values) or (isinstance(width, int) and len(values) not in (1, width)):
        raise ModelError(f"{attribute} has {len(values)} values, but a row has {width}")
    return constant(values if len(values) > 1 else values[0], x.dtype)


@converts("ai.onnx.ml.ZipMap")
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Tensor:
    keys, scores = class_labels(classlabels_int64s, classlabels_strings), as_rows(x)
    scores = with_shape(scores, [scores.shape[0], len(keys)], "scores")
    order = np.argsort(np.array(keys, object), kind="stable")  # onnxruntime's maps are sorted.
    if (np.diff(order) < 0).any():
        scores = scores.take(constant(order, I64), axis=1)
    return ZippedScores(scores.value, tuple(keys[n] for n in order))
