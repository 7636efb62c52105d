"""Decision trees as a model describes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from nnopt.dialects.dtypes import Array


class Mode(IntEnum):
    """How a branch compares a feature with its threshold. The numbers are ONNX's."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


@dataclass(frozen=True)
class Branches:
    """Each array has an entry for every branch. A child is a branch's number, or `~leaf`."""

    features: Array
    modes: Array
    thresholds: Array
    missing_is_true: Array
    """Whether NaN passes the test, whatever the mode."""
    if_true: Array
    if_false: Array
    members: Mapping[int, Array] = field(default_factory=dict)
    """The set of each branch that has the mode `MEMBER`."""


@dataclass(frozen=True)
class Votes:
    """Each vote gives a weight to a target when a row reaches its leaf."""

    leaves: Array
    targets: Array
    weights: Array


@dataclass(frozen=True)
class Forest:
    roots: Array
    branches: Branches
    votes: Votes
    leaf_count: int
    target_count: int
