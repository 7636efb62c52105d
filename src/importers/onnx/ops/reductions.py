"""Operators that reduce or normalise along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F64, I64
from nnopt.dialects.nn.builder import Tensor, build, exp, log, sqrt, where
from nnopt.dialects.nn.decompositions.logarithms import log_softmax
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.importers.onnx.registry import OnnxNode, converts


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else x.cast(F64)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    # The mean of 32-bit integers fits their type even when their sum does not.
    small = x.dtype.kind in "iu" and x.dtype.itemsize < I64.itemsize
    return (x.cast(I64) if small else x).reduce("mean", axes)


def _euclidean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Squares overflow long before their root does, so they get a wider type or a larger unit."""
    if x.dtype != F64:
        wide = x.cast(F64)
        return sqrt((wide * wide).reduce("sum", axes))
    peak = abs(x).reduce("max", axes)
    unit = where((peak > 0) & (peak < math.inf), peak, 1)
    scaled = x / unit
    return sqrt((scaled * scaled).reduce("sum", axes)) * unit


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = x.reduce("max", axes)
    shift = where(abs(peak) < math.inf, peak, 0)  # Infinity less itself would be NaN.
    return log(exp(x - shift).reduce("sum", axes)) + shift


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: x.reduce("sum", axes),
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: x.reduce("product", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("sum", axes),
    "ReduceL1": lambda x, axes: abs(x).reduce("sum", axes),
    "ReduceL2": _euclidean,
    "ReduceLogSum": lambda x, axes: log(_real(x).reduce("sum", axes)),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
}


@converts(*_REDUCTIONS)
def reduce(
    node: OnnxNode,
    x: Tensor,
    axes_input: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = node.ints(axes_input or axes, "axes")
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.rank))
    reduced = _REDUCTIONS[node.op_type](x, chosen).cast(x.dtype)
    return reduced if keepdims else reduced.squeeze(chosen)


@converts("Softmax", "LogSoftmax", since=13)
def softmax(node: OnnxNode, x: Tensor, *, axis: int = -1) -> Tensor:
    if node.op_type == "Softmax":
        return build(nn.SoftmaxOp, x, axis=x.axis(axis))
    return log_softmax(x, [axis])


@converts("Softmax", "LogSoftmax")
def softmax_over_trailing_axes(node: OnnxNode, x: Tensor, *, axis: int = 1) -> Tensor:
    return softmax(node, merge_last(x, x.rank - x.axis(axis))).reshape(x.shape)
