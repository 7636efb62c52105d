"""Operators that pick elements out by their values."""

from __future__ import annotations

from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.nn.builder import Tensor, equal, full, sizes
from nnopt.dialects.nn.recipes.addressing import checked, coordinate, true_positions
from nnopt.dialects.nn.recipes.extremes import position_of_extreme
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import Node, Takes, converts


@converts("ArgMax", "ArgMin")
def arg_extreme(
    node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis = x.axis(axis)
    kind = "max" if node.op_type == "ArgMax" else "min"
    position = position_of_extreme(x, kind, axis, last=bool(select_last_index))
    if not index.at_most(1, x.shape[axis]):  # An empty axis has no position to give.
        position = checked(position, x.shape[axis])
    return position if keepdims else position.squeeze([axis])


@converts("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = x.axis(axis)
    return equal(coordinate(x.shape, axis), position_of_extreme(x, "max", axis)).cast(x.dtype)


@converts("Hardmax")
def hardmax_over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
    first = x.axis(axis)
    return hardmax(x.reshape([*x.shape[:first], index.product(x.shape[first:])])).reshape(x.shape)


@converts("NonZero")
def non_zero(x: Tensor) -> Tensor:
    found = true_positions(x.cast(BOOL))
    if x.rank == 0:
        return full([0, found.size], 0, I64)
    if x.rank == 1:
        return found.unsqueeze([0])
    column = (x.rank, 1)
    return found / sizes(index.row_major_strides(x.shape), column) % sizes(x.shape, column)


@converts("Compress", takes=Takes.NARROW)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ModelError("the condition must be a vector of booleans")
    if axis is None:
        x, axis = x.reshape([x.size]), 0
    return x.take(true_positions(condition), axis)
