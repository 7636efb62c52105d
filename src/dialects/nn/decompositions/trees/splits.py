"""Reducing every kind of branch to one test: is an unsigned key above a limit?

Keys are ordered like the floats that they stand for, and neighbouring floats have neighbouring
keys. So `x < t` is `key(x) <= key(t) - 1`, and a set is a few ranges. NaN has either the lowest
key or the highest, whichever sends it the right way.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnopt.dialects.dtypes import Array, DType, unsigned_like
from nnopt.dialects.nn.decompositions.trees.forest import Branches, Mode


@dataclass(frozen=True)
class Splits:
    """The branches under their own numbers, and then the further splits that sets need."""

    features: Array
    nan_is_high: Array
    limits: Array
    children: Array
    """Each split has the child for keys up to its limit, and then the one for keys above."""


def _constant_keys(values: Array) -> Array:
    """Give what `nn.order_key` gives, for numbers that are not NaN."""
    bits = values.view(unsigned_like(values.dtype))
    sign = bits.dtype.type(1 << 8 * bits.itemsize - 1)
    return np.where(values < 0, -bits, bits | sign)


def as_splits(branches: Branches, dtype: DType) -> Splits:
    """`dtype` is the float type in which features and thresholds are compared."""
    modes, thresholds = branches.modes, branches.thresholds.astype(dtype)
    true_is_above = np.isin(modes, (Mode.GTE, Mode.GT))
    limits = _constant_keys(thresholds) - np.isin(modes, (Mode.LT, Mode.GTE))
    pairs = np.stack([branches.if_true, branches.if_false], axis=1)
    splits = Splits(
        branches.features,
        branches.missing_is_true == true_is_above,
        limits,
        np.where(true_is_above[:, None], pairs[:, ::-1], pairs),
    )
    tests_sets = np.flatnonzero((modes >= Mode.EQ) | np.isnan(thresholds))
    return _with_searches(splits, branches, tests_sets, dtype) if tests_sets.size else splits


def _with_searches(splits: Splits, branches: Branches, numbers: Array, dtype: DType) -> Splits:
    """Turn the branches that test for a set into binary searches among its ranges."""
    count, infinity = len(splits.limits), _constant_keys(np.array([np.inf], dtype)).item()
    owners: list[int] = []
    limits: list[int] = []
    children: list[tuple[int, int]] = []

    def search(owner: int, ends: list[int], outcomes: list[int]) -> int:
        if not ends:
            return outcomes[0]
        middle = len(ends) // 2
        below = search(owner, ends[:middle], outcomes[: middle + 1])
        above = search(owner, ends[middle + 1 :], outcomes[middle + 1 :])
        owners.append(owner)
        limits.append(ends[middle])
        children.append((below, above))
        return count + len(owners) - 1

    for number in numbers.tolist():
        mode = branches.modes[number]
        members = branches.members.get(number, branches.thresholds[number : number + 1])
        keys = set(_constant_keys(members[~np.isnan(members)].astype(dtype)).tolist())
        ends = keys ^ {key - 1 for key in keys}
        if branches.missing_is_true[number] and mode != Mode.NEQ:
            ends ^= {infinity}  # NaN lies above it, and counts as a member.
        sides = [int(branches.if_false[number]), int(branches.if_true[number])]
        outcomes = [sides[(n + (mode == Mode.NEQ)) % 2] for n in range(len(ends) + 1)]
        search(number, sorted(ends) or [infinity], outcomes if ends else outcomes * 2)
        owners.pop()  # The first split of the search takes the branch's own place.
        splits.limits[number], splits.children[number] = limits.pop(), children.pop()
    splits.nan_is_high[numbers] = True
    return Splits(
        np.concatenate([splits.features, splits.features[owners]]),
        np.concatenate([splits.nan_is_high, np.ones(len(owners), bool)]),
        np.concatenate([splits.limits, np.array(limits, splits.limits.dtype)]),
        np.concatenate([splits.children, np.array(children, np.int64).reshape(-1, 2)]),
    )
