"""The logarithm of a softmax, accurate for a near certainty too."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor, build, equal, exp, where


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - x.reduce("max", axes)
    # The largest term is exactly 1. Left in the sum, it would round away the small ones, which
    # are all there is to the logarithm of a near certainty.
    is_peak = equal(shifted, 0)
    ties = is_peak.cast(x.dtype).reduce("sum", axes) - 1
    rest = where(is_peak, 0, exp(shifted)).reduce("sum", axes)
    return shifted - build(nn.Log1pOp, rest + ties)
