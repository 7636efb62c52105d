"""Operators that reduce or normalise along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64
from nnopt.dialects.nn.builder import Tensor, build, exp, log, sqrt
from nnopt.importers.onnx.registry import Node, converts


def _euclidean(x: Tensor, axes: Sequence[int]) -> Tensor:
    squares = (x * x).reduce("sum", axes)
    return sqrt(squares if x.dtype.kind == "f" else squares.cast(F64)).cast(x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: x.reduce("sum", axes),
    "ReduceMean": lambda x, axes: x.reduce("mean", axes),
    "ReduceProd": lambda x, axes: x.reduce("product", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("sum", axes),
    "ReduceL1": lambda x, axes: abs(x).reduce("sum", axes),
    "ReduceL2": _euclidean,
}


@converts(*_REDUCTIONS)
def reduce(
    node: Node,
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
    reduced = _REDUCTIONS[node.op_type](x, chosen)
    return reduced if keepdims else reduced.squeeze(chosen)


@converts("Softmax", "LogSoftmax", since=13)
def softmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    if node.op_type == "Softmax":
        return build(nn.SoftmaxOp, x, axis=x.axis(axis))
    shifted = x - x.reduce("max", [axis])
    return shifted - log(exp(shifted).reduce("sum", [axis]))


@converts("Softmax", "LogSoftmax")
def softmax_over_trailing_axes(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    first = x.axis(axis)
    rows = x.reshape([*x.shape[:first], index.product(x.shape[first:])])
    return softmax(node, rows).reshape(x.shape)
