"""The logarithm of a softmax, accurate for a near certainty too."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.nn.builder import Tensor, build, equal, exp, where

NARROW = 8
"""A row of up to this many elements would leave too many lanes of a vector idle."""


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    if [x.axis(axis) for axis in axes] == [x.rank - 1] and not index.at_most(x.shape[-1], NARROW):
        return build(nn.LogSoftmaxOp, x)
    # As ops of their own, these steps run in vectors across the rows.
    shifted = x - x.reduce("max", axes)
    is_peak = equal(shifted, 0)  # `nn.log_softmax` says why the peaks are summed apart.
    ties = is_peak.cast(x.dtype).reduce("sum", axes) - 1
    rest = where(is_peak, 0, exp(shifted)).reduce("sum", axes)
    return shifted - build(nn.Log1pOp, rest + ties)
