"""Laying a forest out as the operands of `nn.tree_ensemble`.

Every step here works on whole arrays, or on one level of all the trees at a time.
"""

from __future__ import annotations

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import U64, Array, DType
from nnopt.dialects.index import static_size
from nnopt.dialects.nn.builder import Tensor, build, concat, constant, full
from nnopt.dialects.nn.decompositions.trees.forest import Forest
from nnopt.dialects.nn.decompositions.trees.sets import with_sets
from nnopt.dialects.nn.decompositions.trees.splits import Splits, as_splits
from nnopt.dialects.primitives import PRIMITIVES, REDUCTIONS
from nnopt.errors import ModelError

GROUP = 10
"""A row goes through up to this many trees at a time, whose walks can run side by side."""

TOP_LEVELS = 6
"""Most rows pass through these levels, which are stored together to take few cache lines."""

FEW_FEATURES = 32
"""A row of up to this many features is converted whole, whichever of them the trees test."""

SMALL_TABLE = 1 << 12
"""Some models have a node for each of a hundred trees. Below this many slots, sizes are rounded up
to powers of two, so that those nodes share a few kernels."""


def tree_scores(x: Tensor, forest: Forest, combine: str, name: str) -> Tensor:
    """Combine each target's weights for every row of a matrix of floats.

    A target that gets no weight has the value that `combine` starts from.
    """
    children = np.stack([forest.branches.if_true, forest.branches.if_false], axis=1)
    levels = _levels(children)
    targets = _sole_targets(forest, children, levels)
    leaves, leaf_rows = _leaf_table(forest, combine, x.dtype, by_target=targets is None)
    forest = with_sets(forest, levels, leaf_rows)
    splits = as_splits(forest.branches, x.dtype)
    levels = _levels(splits.children)
    keys, columns = _key_columns(x, splits)

    # The tree after the last is one leaf with no votes. It fills up the groups.
    roots = np.append(forest.roots, ~forest.leaf_count)
    roots = np.resize(roots, len(roots) + len(roots) % 2)
    order = _memory_order(roots, splits.children, levels)
    first_child = np.empty_like(order)
    first_child[order] = len(roots) + 2 * np.arange(len(order))
    held = np.concatenate([roots, splits.children[order].ravel()])

    slot_bits = (len(held) - 1).bit_length()
    if static_size(keys.shape[1]) * 2**slot_bits > 256**keys.dtype.itemsize:
        keys = keys.cast(U64)
    word, is_split = keys.dtype, held >= 0
    split, leaf = held[is_split], ~held[~is_split]
    nodes = np.zeros((2**slot_bits + 1, 2), word)
    thresholds, links = nodes[: len(held)].T
    thresholds[is_split], thresholds[~is_split] = splits.limits[split], leaf_rows[leaf]
    links[is_split], links[~is_split] = first_child[split], np.flatnonzero(~is_split)
    links <<= 8 * word.itemsize - slot_bits
    links[is_split] |= columns[split].astype(word)

    groups = _groups(len(forest.roots), targets, forest.target_count)
    depth = len(levels)
    if len(forest.roots) == 1 and len(held) <= SMALL_TABLE:
        leaves = np.resize(leaves, (max(2**slot_bits // 2 + 1, len(leaves)), leaves.shape[1]))
        depth = 2 ** (depth - 1).bit_length() if depth else 0
    scores = build(
        nn.TreeEnsembleOp,
        keys,
        constant(nodes, name=f"{name}.nodes"),
        constant(groups, word, name=f"{name}.roots"),
        constant(leaves, name=f"{name}.leaves"),
        depth=depth,
        combine=combine,
    )
    return scores.reshape([x.shape[0], forest.target_count])


def _levels(children: Array) -> list[Array]:
    """Sort the splits so that each comes in a later level than all of its parents."""
    waiting = np.bincount(children[children >= 0], minlength=len(children))
    levels, ready = [], np.flatnonzero(waiting == 0)
    while ready.size:
        levels.append(ready)
        below = children[ready]
        reached, counts = np.unique(below[below >= 0], return_counts=True)
        waiting[reached] -= counts
        ready = reached[waiting[reached] == 0]
    if waiting.any():
        raise ModelError("a node of a tree is its own descendant")
    return levels


def _memory_order(roots: Array, children: Array, levels: list[Array]) -> Array:
    """Order the splits tree by tree: the top level by level, and the rest as the model has it."""
    tree, depth = np.zeros((2, len(children)), np.int64)
    tree[roots[roots >= 0]] = np.flatnonzero(roots >= 0)
    for number, level in enumerate(levels):
        depth[level] = min(number, TOP_LEVELS)
        below = children[level]
        tree[below[below >= 0]] = np.repeat(tree[level], 2)[below.ravel() >= 0]
    return np.argsort(tree * (TOP_LEVELS + 1) + depth, kind="stable")


def _key_columns(x: Tensor, splits: Splits) -> tuple[Tensor, Array]:
    """Return the keys that the splits test, after a column of zeros, and each split's column."""
    rows, features = x.shape
    parts, columns, width = [], np.zeros(len(splits.features), np.int64), 1
    for nan_is_high in (True, False):
        chosen = splits.nan_is_high == nan_is_high
        used, places = np.unique(splits.features[chosen], return_inverse=True)
        if not used.size:
            continue
        if used[0] < 0 or (isinstance(features, int) and used[-1] >= features):
            wrong = used[0] if used[0] < 0 else used[-1]
            raise ModelError(f"a tree tests feature {wrong}, but the input has {features}")
        is_short = isinstance(features, int) and features <= FEW_FEATURES
        start = 0 if is_short else int(used[0])
        span = static_size(features) if is_short else int(used[-1]) + 1 - start
        if is_short or span <= 2 * len(used):  # Converting spare features beats gathering.
            source, places = x.narrow(1, start, span), splits.features[chosen] - start
        else:
            source, span = x.take(constant(used), axis=1), len(used)
        parts.append(build(nn.OrderKeyOp, source, nan_is_high=nan_is_high))
        columns[chosen], width = width + places, width + span
    word, spare = splits.limits.dtype, 2 ** (width - 1).bit_length() - width
    zeros = [full([rows, count], 0, word) for count in (1, spare) if count]
    return concat([zeros[0], *parts, *zeros[1:]], axis=1), columns


def _sole_targets(forest: Forest, children: Array, levels: list[Array]) -> Array | None:
    """Return the target of each tree, if each votes for only one, as boosted trees do."""
    size = len(children) + forest.leaf_count  # `~leaf` then counts from the end.
    first, last = np.full(size, forest.target_count - 1), np.zeros(size, np.int64)
    np.minimum.at(first, ~forest.votes.leaves, forest.votes.targets)
    np.maximum.at(last, ~forest.votes.leaves, forest.votes.targets)
    for level in reversed(levels):
        first[level], last[level] = first[children[level]].min(1), last[children[level]].max(1)
    return None if (first[forest.roots] < last[forest.roots]).any() else last[forest.roots]


def _groups(trees: int, targets: Array | None, target_count: int) -> Array:
    """Arrange the trees' numbers by target and in groups. The number `trees` fills the gaps."""
    targets, forests = (
        (np.zeros(trees, np.int64), 1) if targets is None else (targets, target_count)
    )
    sizes = np.bincount(targets, minlength=forests)
    longest = max(int(sizes.max()), 1)
    groups = -(-longest // GROUP)
    table = np.full((forests, groups * -(-longest // groups)), trees)
    table[np.arange(table.shape[1]) < sizes[:, None]] = np.argsort(targets, kind="stable")
    return table.reshape(forests, groups, -1)


def _leaf_table(forest: Forest, combine: str, dtype: DType, by_target: bool) -> tuple[Array, Array]:
    """Return the distinct rows of weights, and each leaf's row. One more leaf has no votes."""
    votes = forest.votes
    shape = forest.leaf_count + 1, forest.target_count if by_target else 1
    table = np.full(shape, REDUCTIONS[combine](dtype), dtype)
    function = PRIMITIVES[combine].numpy
    assert isinstance(function, np.ufunc)
    places = votes.leaves * shape[1] + (votes.targets if by_target else 0)
    function.at(table.reshape(-1), places, votes.weights.astype(dtype))
    # Most leaves of a deep classifier are pure, so its few distinct rows stay in cache.
    whole = table.view(f"V{table[0].nbytes}" if by_target else f"u{dtype.itemsize}").ravel()
    _, firsts, rows = np.unique(whole, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return table[firsts[order]], np.argsort(order)[rows]
