"""Recovering the sets of categorical splits.

Before opset 5, an exporter writes `x in {a, b, c}` as a chain of tests for equality, each with a
copy of the same subtree. As a set, it takes a binary search, and the copies go.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.decompositions.trees.forest import Branches, Forest, Mode


def with_sets(forest: Forest, levels: Sequence[Array], leaf_kinds: Array) -> Forest:
    """Merge equal subtrees, and then chains of equalities. Leaves of one kind are equal.

    `levels` lists each branch after its parents.
    """
    branches = forest.branches
    if not (branches.modes == Mode.EQ).any():
        return forest
    features, modes = branches.features.tolist(), branches.modes.tolist()
    thresholds, missing = branches.thresholds.tolist(), branches.missing_is_true.tolist()
    if_true, if_false = branches.if_true.tolist(), branches.if_false.tolist()
    _, firsts, kinds = np.unique(leaf_kinds, return_index=True, return_inverse=True)
    same = [*range(len(modes)), *(~firsts[kinds])[::-1].tolist()]  # `~leaf` counts from the end.
    known: dict[Hashable, int] = {}
    absorbed: dict[int, int] = {}  # Maps each test of a chain to the next one.

    for n in np.concatenate(levels)[::-1].tolist():
        yes, no = if_true[n], if_false[n] = same[if_true[n]], same[if_false[n]]
        test = n if modes[n] == Mode.MEMBER else (modes[n], thresholds[n])
        same[n] = known.setdefault((features[n], test, missing[n], yes, no), n)
        is_chain = no >= 0 and modes[n] == modes[no] == Mode.EQ
        if is_chain and (features[no], if_true[no]) == (features[n], yes):
            absorbed[n], if_false[n], missing[n] = no, if_false[no], missing[n] or missing[no]

    def members_of(n: int) -> Array:
        chain = [n]
        while chain[-1] in absorbed:
            chain.append(absorbed[chain[-1]])
        return branches.members.get(n, branches.thresholds[chain])

    roots, children = np.array(same)[forest.roots], np.array([if_true, if_false])
    kept = _reachable(roots, children, levels)
    numbers = np.concatenate([np.cumsum(kept) - 1, np.arange(-len(leaf_kinds), 0)])
    sets = [n for n in (*absorbed, *branches.members) if kept[n]]
    new_modes = branches.modes.copy()
    new_modes[sets] = Mode.MEMBER
    merged = Branches(
        branches.features[kept],
        new_modes[kept],
        branches.thresholds[kept],
        np.array(missing)[kept],
        numbers[children[0, kept]],
        numbers[children[1, kept]],
        {int(numbers[n]): members_of(n) for n in sets},
    )
    return replace(forest, roots=numbers[roots], branches=merged)


def _reachable(roots: Array, children: Array, levels: Sequence[Array]) -> Array:
    """Of equal subtrees, the one in the last level is kept, so the levels are still in order."""
    reached = np.zeros(children.shape[1], bool)
    reached[roots[roots >= 0]] = True
    for level in levels:
        below = children[:, level[reached[level]]]
        reached[below[below >= 0]] = True
    return reached
