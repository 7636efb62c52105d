"""The statistics of a batch, and normalising by neighbouring channels."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64
from nnopt.dialects.nn.builder import Tensor, build, sqrt


def channel_moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of each channel, in float64. The other axes have size 1."""
    others = [other for other in range(x.rank) if other != axis]
    # Rows are averaged first, so that all threads take part and each reads straight on.
    rows = others[axis:] or others[-1:]
    return moments(x, rows, others[: len(others) - len(rows)])


def moments(x: Tensor, first: Sequence[int], then: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """The mean and biased variance in float64, averaged over some axes and `then` over others."""

    def average(terms: Tensor) -> Tensor:
        return terms.reduce("mean", first).reduce("mean", then)

    mean = average(x.cast(F64))
    # A second pass, as the mean of squares cancels when the mean is large. It subtracts in the
    # order that normalising does not, so that the difference is not shared and never stored.
    centre = mean.cast(x.dtype)
    deviation, rounding = (centre - x).cast(F64), mean - centre.cast(F64)
    return mean, average(deviation * deviation) - rounding * rounding


def standardized(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """Give an axis zero mean and unit variance, with vectors that run along the later axes."""
    mean, variance = moments(x, [axis])
    return (x - mean.cast(x.dtype)) * (1 / sqrt(variance + epsilon)).cast(x.dtype)


def local_response(
    x: Tensor, reach: tuple[int, int], bias: float, alpha: float, beta: float
) -> Tensor:
    """x / (bias + alpha * s)^beta, where s adds up the squares within `reach` on the last axis."""
    *pixels, channels = x.shape
    if isinstance(channels, int):  # Further out are only zeros.
        furthest = max(channels - 1, 0)
        reach = min(reach[0], furthest), min(reach[1], furthest)
    # A pool along the channels, with the pixels as its batch.
    squares, width = (x * x).reshape([index.product(pixels), 1, channels]), sum(reach) + 1
    geometry = {"window": (width,), "strides": (1,), "dilations": (1,), "pads": reach}
    mean_square = build(nn.AveragePoolOp, squares, counted_pads=reach, **geometry)
    base = mean_square.reshape(x.shape) * (alpha * width) + bias
    # Nearly every model has one of these exponents, and roots are far cheaper than a power.
    if beta == 0.5:
        return x / sqrt(base)
    return x / (sqrt(base) * sqrt(sqrt(base)) if beta == 0.75 else build(nn.PowOp, base, beta))
