"""Reading a forest from the lists of `TreeEnsembleClassifier` and `TreeEnsembleRegressor`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from nnopt.dialects.dtypes import F32, I64, Array
from nnopt.dialects.nn.decompositions.trees.forest import Branches, Forest, Mode, Votes
from nnopt.errors import ModelError
from nnopt.importers.registry import AttributeGroup

_LEAF = -1
_MODES = {"LEAF": _LEAF, **{f"BRANCH_{x.name}": x.value for x in Mode if x != Mode.MEMBER}}


def floats_of(values: Sequence[float], tensor: Array | None) -> Array:
    """Return an attribute that is given either as a list or, for doubles, as a tensor."""
    return np.array(values, F32) if tensor is None else tensor.ravel()


def same_length(prefix: str, *lists: Sequence[object] | Array) -> None:
    if len(lengths := {len(values) for values in lists}) > 1:
        raise ModelError(f"the {prefix}_ attributes differ in length: {sorted(lengths)}")


def within(numbers: Array, count: int, role: str) -> Array:
    if (outside := numbers[(numbers < 0) | (numbers >= count)]).size:
        raise ModelError(f"it refers to {role} {outside[0]}, but has only {count}")
    return numbers


@dataclass(frozen=True, kw_only=True)
class TreeNodes(AttributeGroup):
    """Branches and leaves are in one list, where each is known by its tree and its own id."""

    nodes_treeids: Sequence[int]
    nodes_nodeids: Sequence[int]
    nodes_modes: Sequence[str]
    nodes_featureids: Sequence[int]
    nodes_truenodeids: Sequence[int]
    nodes_falsenodeids: Sequence[int]
    nodes_values: Sequence[float] = ()
    nodes_values_as_tensor: Array | None = None
    nodes_missing_value_tracks_true: Sequence[int] = ()
    nodes_hitrates: Sequence[float] = ()
    nodes_hitrates_as_tensor: Array | None = None

    def forest(
        self,
        vote_trees: Sequence[int],
        vote_nodes: Sequence[int],
        targets: Sequence[int],
        weights: Array,
        target_count: int,
    ) -> Forest:
        if unknown := set(self.nodes_modes).difference(_MODES):
            raise ModelError(f"a node's mode is one of {', '.join(_MODES)}, not '{min(unknown)}'")
        modes = np.fromiter(map(_MODES.__getitem__, self.nodes_modes), np.int8)
        listed = self.nodes_treeids, self.nodes_nodeids, self.nodes_featureids
        listed_children = self.nodes_truenodeids, self.nodes_falsenodeids
        thresholds = floats_of(self.nodes_values, self.nodes_values_as_tensor)
        missing = np.array(self.nodes_missing_value_tracks_true or np.zeros(len(modes))) == 1
        same_length("nodes", modes, thresholds, missing, *listed, *listed_children)
        same_length("class_ or target", vote_trees, vote_nodes, targets, weights)
        trees, ids, features = (np.array(x, I64) for x in listed)

        directory, is_branch = _Directory(trees, ids), modes != _LEAF
        numbers = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
        if_true, if_false = (
            numbers[directory.find(trees[is_branch], np.array(x, I64)[is_branch])]
            for x in listed_children
        )
        voters = numbers[directory.find(np.array(vote_trees, I64), np.array(vote_nodes, I64))]
        counts = voters < 0  # Old exporters give weights to branches too.
        voted = within(np.array(targets, I64), target_count, "class or target")
        tests = (x[is_branch] for x in (features, modes, thresholds, missing))
        return Forest(
            numbers[np.sort(np.unique(trees, return_index=True)[1])],  # A tree's root comes first.
            Branches(next(tests), next(tests), next(tests), next(tests), if_true, if_false),
            Votes(~voters[counts], voted[counts], weights[counts]),
            int(np.count_nonzero(~is_branch)),
            target_count,
        )

    def always_vote(self, vote_trees: Sequence[int], targets: Sequence[int], count: int) -> bool:
        """Tell whether each target has a tree in which every leaf votes for it."""
        is_leaf = map("LEAF".__eq__, self.nodes_modes)
        leaves = Counter(compress(self.nodes_treeids, is_leaf))
        votes = Counter(zip(vote_trees, targets, strict=True))
        return len({target for (tree, target), n in votes.items() if n >= leaves[tree]}) == count


class _Directory:
    """Finds nodes in the lists by their trees and their ids."""

    def __init__(self, trees: Array, ids: Array) -> None:
        if not trees.size:
            raise ModelError("it has no trees")
        self._trees, self._ids = trees, ids
        self._span = int(ids.max()) - int(ids.min()) + 1
        keys = self._keys(trees, ids)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        if (repeats := self._order[1:][self._sorted[1:] == self._sorted[:-1]]).size:
            raise ModelError(f"tree {trees[repeats[0]]} has two nodes of id {ids[repeats[0]]}")

    def find(self, trees: Array, ids: Array) -> Array:
        found = self._order.take(self._sorted.searchsorted(self._keys(trees, ids)), mode="clip")
        if (
            lacking := np.flatnonzero((self._trees[found] != trees) | (self._ids[found] != ids))
        ).size:
            raise ModelError(f"tree {trees[lacking[0]]} has no node {ids[lacking[0]]}")
        return np.asarray(found)

    def _keys(self, trees: Array, ids: Array) -> Array:
        return np.asarray(trees * min(self._span, 2**62) + ids)
