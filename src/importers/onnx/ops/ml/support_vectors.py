"""Support vector machines, and the distances that nearest neighbours are found by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, Array
from nnopt.dialects.nn.builder import Tensor, build, constant, exp, maximum, minimum, sqrt, where
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.coupling import coupled_probabilities
from nnopt.errors import ModelError
from nnopt.importers.onnx.ops.ml import scores
from nnopt.importers.onnx.registry import OnnxNode, converts, converts_fused
from nnopt.importers.registry import AttributeGroup

_LEAST_PROBABILITY = 1e-7


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Compare each row of `a` with each of `b`. As a matrix product, near rows would cancel."""
    gaps = a.unsqueeze([2]) - b.transpose([1, 0])
    return (gaps * gaps).reduce("sum", 1).squeeze([1])


@converts_fused("com.microsoft.CDist")
def cdist(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    if a.rank != 2 or b.rank != 2:
        raise ModelError("both inputs must be matrices")
    squares = _squared_distances(a, with_shape(b, [b.shape[0], a.shape[1]], "second input"))
    is_squared = scores.one_of(metric, ("sqeuclidean", "euclidean"), "metric") == "sqeuclidean"
    return squares if is_squared else sqrt(squares)


@dataclass(frozen=True, kw_only=True)
class KernelFunction(AttributeGroup):
    kernel_type: str = "LINEAR"
    kernel_params: Sequence[float] = (0, 0, 0)
    support_vectors: Sequence[float] = ()

    def weighted_sums(self, x: Tensor, weights: Array) -> Tensor:
        """Sum each row's kernel values, with one column of `weights` for each sum."""
        kind = scores.one_of(self.kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"), "kernel_type")
        vectors = scores.as_matrix(self.support_vectors, len(weights), "support_vectors")
        x = scores.features_for(x, vectors)
        if kind == "LINEAR":  # The support vectors then add up to one vector for each sum.
            return x @ constant(vectors.T.astype(np.float64) @ weights, F32)
        if len(self.kernel_params) != 3:
            raise ModelError("kernel_params must hold gamma, coef0 and degree")
        gamma, offset, degree = self.kernel_params
        if kind == "RBF":
            return exp(-gamma * _squared_distances(x, constant(vectors))) @ constant(weights)
        inner = gamma * (x @ constant(vectors.T)) + offset
        return (inner**degree if kind == "POLY" else build(nn.TanhOp, inner)) @ constant(weights)


def _hyperplanes(x: Tensor, coefficients: Sequence[float], count: int) -> Tensor:
    """Score a model that has no support vectors, as liblinear's have not."""
    weights = scores.as_matrix(coefficients, count, "coefficients")
    return scores.features_for(x, weights) @ constant(weights.T)


def _first(values: Sequence[float], count: int, attribute: str) -> Array:
    if len(values) < count:
        raise ModelError(f"{attribute} must have {count} values, but has {len(values)}")
    return np.array(values[:count], F32)


@converts("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    kernel: KernelFunction,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    if n_supports > 0:
        total = kernel.weighted_sums(x, _first(coefficients, n_supports, "coefficients")[:, None])
    else:
        total = _hyperplanes(x, coefficients, 1)
    score = total + constant(_first(rho, 1, "rho"))
    return where(score > 0, constant(1, F32), -1) if one_class else score


@converts("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    node: OnnxNode,
    x: Tensor,
    *,
    kernel: KernelFunction,
    coefficients: Sequence[float],
    rho: Sequence[float],
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> list[Tensor]:
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    count = len(labels)
    if not any(vectors_per_class):
        raw = _hyperplanes(x, coefficients, count) + constant(_first(rho, 1, "rho"))
        winner = scores.top_class(raw)
        if count == 2 and not prob_a:
            peak = raw.reduce("max", 1)
            winner = where(peak >= 0.5 if min(coefficients) >= 0 else peak > 0, 1, winner)
        return [scores.label_of(node, labels, winner), scores.transformed(raw, post_transform)]

    if count < 2 or len(vectors_per_class) != count or min(vectors_per_class) < 0:
        raise ModelError(f"vectors_per_class must count the vectors of {max(count, 2)} classes")
    first, second = np.triu_indices(count, 1)  # Each pair of classes has a classifier.
    owners = np.repeat(np.arange(count), vectors_per_class)[:, None]
    table = _first(coefficients, (count - 1) * len(owners), "coefficients").reshape(count - 1, -1).T
    weights = table[:, second - 1] * (owners == first) + table[:, first] * (owners == second)
    raw = kernel.weighted_sums(x, weights) + constant(_first(rho, len(first), "rho"))

    # A class starts with the votes of the pairs in which it is second, and may lose them.
    moves = np.eye(count, dtype=F32)[first] - np.eye(count, dtype=F32)[second]
    votes = (raw > 0).cast(F32) @ constant(moves) + constant(np.arange(count), F32)
    label = scores.label_of(node, labels, scores.top_class(votes))
    if prob_a:
        slopes, offsets = _first(prob_a, len(first), "prob_a"), _first(prob_b, len(first), "prob_b")
        wins = build(nn.SigmoidOp, -(raw * constant(slopes) + constant(offsets)))
        wins = minimum(maximum(wins, _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
        return [label, scores.transformed(coupled_probabilities(wins, count), post_transform)]
    if count == 2:
        return [label, scores.both_classes(raw, post_transform != "NONE", post_transform)]
    return [label, scores.transformed(raw, post_transform)]
