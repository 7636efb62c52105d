"""Ensembles of decision trees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, F64, I64, Array
from nnopt.dialects.index import static_size
from nnopt.dialects.nn.builder import Tensor, build, concat, constant, equal, full, where
from nnopt.dialects.nn.decompositions.trees.forest import Branches, Forest, Mode, Votes
from nnopt.dialects.nn.decompositions.trees.tables import tree_scores
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.errors import ModelError
from nnopt.importers.onnx.ops.ml import scores
from nnopt.importers.onnx.ops.ml.tree_attributes import TreeNodes, floats_of, same_length, within
from nnopt.importers.onnx.registry import OnnxNode, converts

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
"""`TreeEnsemble` numbers them in this order."""


def _aggregated(node: OnnxNode, x: Tensor, forest: Forest, aggregate: str = "SUM") -> Tensor:
    """Give each row's scores, in float64 if the features or the thresholds are."""
    combine = _AGGREGATES[scores.one_of(aggregate, [*_AGGREGATES], "aggregate_function")]
    if forest.target_count < 1:
        raise ModelError("it must have at least one target")
    dtype = F64 if F64 in (x.dtype, forest.branches.thresholds.dtype) else F32
    totals = tree_scores(scores.as_rows(x).cast(dtype), forest, combine, node.name)
    if combine != "add":
        return where(equal(totals, REDUCTIONS[combine](dtype)), 0, totals)
    return totals / max(len(forest.roots), 1) if aggregate == "AVERAGE" else totals


def _has_votes(node: OnnxNode, x: Tensor, forest: Forest) -> Tensor:
    """Tell which targets a row gives any weight. onnxruntime passes over the others."""
    ones = replace(forest.votes, weights=np.ones_like(forest.votes.weights))
    return _aggregated(node, x, replace(forest, votes=ones)) > 0


def _plus_base(totals: Tensor, base: Array) -> Tensor:
    """Add base values to the first targets."""
    if (spare := static_size(totals.shape[1]) - base.size) < 0:
        raise ModelError(f"it has {base.size} base values for {totals.shape[1]} targets")
    return totals + constant(np.pad(base, (0, spare)), totals.dtype) if base.any() else totals


@converts("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    node: OnnxNode,
    x: Tensor,
    *,
    nodes: TreeNodes,
    n_targets: int,
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Array | None = None,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
) -> Tensor:
    weights = floats_of(target_weights, target_weights_as_tensor)
    forest = nodes.forest(target_treeids, target_nodeids, target_ids, weights, n_targets)
    totals = _aggregated(node, x, forest, aggregate_function)
    base = floats_of(base_values, base_values_as_tensor)
    totals = _plus_base(totals, base)
    if (
        n_targets > 1
        and base.any()
        and not nodes.always_vote(target_treeids, target_ids, n_targets)
    ):
        totals = where(_has_votes(node, x, forest), totals, 0)
    return scores.transformed(totals.cast(F32), post_transform)


@converts("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    node: OnnxNode,
    x: Tensor,
    *,
    nodes: TreeNodes,
    class_treeids: Sequence[int],
    class_nodeids: Sequence[int],
    class_ids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
) -> list[Tensor]:
    labels = scores.class_labels(classlabels_int64s, classlabels_strings)
    weights = floats_of(class_weights, class_weights_as_tensor)
    base, voted = floats_of(base_values, base_values_as_tensor), sorted(set(class_ids))
    count = 1 if len(labels) == 2 and voted == [0] else len(labels)
    forest = nodes.forest(class_treeids, class_nodeids, class_ids, weights, count)
    totals = _aggregated(node, x, forest)
    if len(labels) == 2:
        is_probability = len(voted) == 1 and bool((weights >= 0).all())
        score, result = _two_classes(totals, base, voted, is_probability, post_transform)
        if len(voted) == 2 and not classlabels_strings:
            labels = [0, 1]
        return [scores.label_of(node, labels, score > (0.5 if is_probability else 0)), result]
    totals = _plus_base(totals, base)
    ranked = totals
    may_lose = count > 2 and not base.size and (weights <= 0).any()  # A class with no vote has 0.
    if may_lose and not nodes.always_vote(class_treeids, class_ids, count):
        ranked = where(_has_votes(node, x, forest), totals, -np.inf)
    result = scores.transformed(totals.cast(F32), post_transform)
    return [scores.label_of(node, labels, scores.top_class(ranked)), result]


def _two_classes(
    totals: Tensor, base: Array, voted: Sequence[int], is_probability: bool, post_transform: str
) -> tuple[Tensor, Tensor]:
    """Return the score that speaks for the second class, and the scores of both.

    Most exporters give that one score to class 0. The other cases are as in onnxruntime.
    """
    if voted == [0]:
        score = _plus_base(totals, base[:1])
        if base.size < 2:
            return score, scores.both_classes(score.cast(F32), is_probability, post_transform)
        first, second = score, full(score.shape, 0, score.dtype)
    else:
        score = second = _plus_base(totals[:, :1], base[1:]) if base.size == 2 else totals[:, 1:]
        first = -score if base.size == 2 else _plus_base(totals[:, :1], base[:1])
        first = first if 0 in voted else totals[:, :1]
    return score, scores.transformed(concat([first, second], axis=1).cast(F32), post_transform)


@converts("ai.onnx.ml.TreeEnsemble", since=5)
def tree_ensemble(
    node: OnnxNode,
    x: Tensor,
    *,
    n_targets: int,
    tree_roots: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    modes, splits, weights = nodes_modes.ravel(), nodes_splits.ravel(), leaf_weights.ravel()
    missing = np.array(nodes_missing_value_tracks_true or np.zeros(len(modes))) == 1
    sides = (nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs)
    same_length("nodes", modes, splits, missing, nodes_featureids, *sides[0], *sides[1])
    same_length("leaf", weights, leaf_targetids)

    def children(ids: Sequence[int], leaves: Sequence[int]) -> Array:
        numbers, is_leaf = np.array(ids, I64), np.array(leaves, bool)
        within(numbers[~is_leaf], len(modes), "node")
        numbers[is_leaf] = ~within(numbers[is_leaf], len(weights), "leaf")
        return numbers

    branches = Branches(
        np.array(nodes_featureids, I64),
        within(modes, len(Mode), "mode"),
        splits,
        missing,
        children(*sides[0]),
        children(*sides[1]),
        _member_sets(np.flatnonzero(modes == Mode.MEMBER), membership_values),
    )
    targets = within(np.array(leaf_targetids, I64), n_targets, "target")
    votes = Votes(np.arange(len(weights)), targets, weights)
    roots = within(np.array(tree_roots, I64), len(modes), "node")
    forest = Forest(roots, branches, votes, len(weights), n_targets)
    totals = _aggregated(node, x, forest, _numbered([*_AGGREGATES], aggregate_function))
    transform = _numbered(scores.POST_TRANSFORMS, post_transform)
    if transform == "LOGISTIC":  # Unlike the older operators, this one transforms a lone score too.
        return build(nn.SigmoidOp, totals).cast(x.dtype)
    return scores.transformed(totals, transform).cast(x.dtype)


def _numbered(names: Sequence[str], number: int) -> str:
    return names[number] if 0 <= number < len(names) else str(number)


def _member_sets(branches: Array, values: Array | None) -> dict[int, Array]:
    """The sets follow each other in the order of their branches, and each ends with NaN."""
    values = np.empty(0) if values is None else values.ravel()
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    if len(sets) - (not sets[-1].size) < len(branches):
        raise ModelError(f"membership_values must hold {len(branches)} sets, each ended by NaN")
    return dict(zip(branches.tolist(), sets, strict=False))
