"""Elementwise arithmetic, comparisons, logic and conversions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import Array, DType, unsigned_like
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    equal,
    maximum,
    minimum,
    size_value,
    sizes,
    sqrt,
    where,
)
from nnopt.dialects.nn.control_builder import require_zero
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.arithmetic import (
    floor_quotient,
    floor_remainder,
    integer_power,
    sign,
)
from nnopt.dialects.nn.decompositions.quantization import widen_rounded
from nnopt.errors import ModelError
from nnopt.importers import elementwise
from nnopt.importers.checks import assert_all
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.registry import converts

_UNARY = elementwise.UNARY | {"Erf": nn.ErfOp, "Erfc": nn.ErfcOp}
_BINARY = elementwise.BINARY | {
    "AddV2": operator.add,
    "GreaterEqual": operator.ge,
    "LessEqual": operator.le,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "Maximum": maximum,
    "Minimum": minimum,
    "Mod": operator.mod,
    "RealDiv": operator.truediv,
    "TruncateMod": operator.mod,
}

converts("IsNan")(elementwise.is_nan)
converts("Reciprocal", "Inv")(elementwise.reciprocal)
converts("SelectV2", takes=Takes.NARROW)(elementwise.select)
converts("Sign")(sign)


@converts(*_UNARY)
def unary(node: Node, x: Tensor) -> Tensor:
    return build(_UNARY[node.op_type], x)


@converts(*_BINARY)
def binary(node: Node, x: Tensor, y: Tensor) -> Tensor:
    if node.op_type in ("Div", "Mod", "RealDiv", "TruncateMod"):
        _check_divisor(node, x, y)
    return _BINARY[node.op_type](x, y)


def _check_divisor(node: Node, x: Tensor, y: Tensor) -> None:
    """TensorFlow stops at an integer division by zero, unless there is nothing to divide."""
    if y.dtype.kind not in "iu":
        return
    message, known = "integer division by zero", node.context.values[y.value]
    if known is None:
        assert_all(node, ~equal(y, 0) | equal(size_value(x.size), 0), message)
    elif known.dtype == object or not known.all():
        for divisor in dict.fromkeys(known.ravel().tolist()):
            is_zero = 1 - index.minimum(index.maximum(divisor, -divisor), 1)
            require_zero(is_zero * index.minimum(x.size, 1), message)


@converts("AddN", "AccumulateNV2", ignores=["shape"])
def add_all(inputs: Sequence[Tensor]) -> Tensor:
    if not inputs:
        raise ModelError("there is nothing to add")
    return functools.reduce(operator.add, inputs)


@converts("Square")
def square(x: Tensor) -> Tensor:
    return x * x


@converts("SquaredDifference")
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    return square(x - y)


@converts("Rsqrt")
def reciprocal_root(x: Tensor) -> Tensor:
    return 1 / sqrt(x)


@converts("Round", "Rint")
def round_to_even(x: Tensor) -> Tensor:
    return build(nn.RoundOp, x) if x.dtype.kind == "f" else x


@converts("Pow")
def power(node: Node, x: Tensor, y: Tensor) -> Tensor:
    return build(nn.PowOp, x, y) if x.dtype.kind == "f" else integer_power(x, y, node.peek(y))


@converts("FloorDiv")
def floor_divide(node: Node, x: Tensor, y: Tensor) -> Tensor:
    _check_divisor(node, x, y)
    return _divided_sizes(node, operator.floordiv, x, y) or floor_quotient(x, y)


@converts("FloorMod")
def floor_modulo(node: Node, x: Tensor, y: Tensor) -> Tensor:
    _check_divisor(node, x, y)
    return _divided_sizes(node, operator.mod, x, y) or floor_remainder(x, y)


def _divided_sizes(
    node: Node, divide: Callable[[Array, Array], Array], x: Tensor, y: Tensor
) -> Tensor | None:
    """Arithmetic on symbolic sizes stays an index expression, so that shapes can use it."""
    if x.dtype.kind != "i":
        return None
    a, b = (node.context.values[operand.value] for operand in (x, y))
    if a is None or b is None or object not in (a.dtype, b.dtype):
        return None
    if not all(index.at_most(1, divisor) for divisor in b.ravel().tolist()):
        return None
    nn.Requirements().broadcast(x.shape, y.shape)
    result = np.array(divide(a.astype(object), b.astype(object)), object)
    return sizes(result.ravel().tolist(), result.shape)


@converts("TruncateDiv")
def truncate_divide(node: Node, x: Tensor, y: Tensor) -> Tensor:
    _check_divisor(node, x, y)
    quotient = x / y
    if x.dtype.kind != "f":
        return quotient
    return where(quotient < 0, build(nn.CeilOp, quotient), build(nn.FloorOp, quotient))


@converts("DivNoNan")
def divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    return where(equal(y, 0), 0, x / y)


@converts("MulNoNan")
def multiply_no_nan(x: Tensor, y: Tensor) -> Tensor:
    return where(equal(y, 0), 0, x * y)


@converts("Xdivy")
def x_divided_by_y(x: Tensor, y: Tensor) -> Tensor:
    return where(equal(x, 0), 0, x / y)


@converts("Xlogy", "Xlog1py")
def x_times_log_y(node: Node, x: Tensor, y: Tensor) -> Tensor:
    return where(equal(x, 0), 0, x * build(nn.LogOp if node.op_type == "Xlogy" else nn.Log1pOp, y))


@converts("Atan2")
def angle(y: Tensor, x: Tensor) -> Tensor:
    def is_negative(value: Tensor) -> Tensor:
        return (value < 0) | (1 / value < 0)  # The second catches -0.

    # Two zeros or two infinities have an angle, though they have no quotient.
    slope = where(equal(abs(y), abs(x)), (abs(y) > 0).cast(y.dtype), abs(y / x))
    acute = build(nn.AtanOp, slope)
    upper = where(is_negative(x), math.pi - acute, acute)
    return where(is_negative(y), -upper, upper)


@converts("ClipByValue")
def clip(t: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return maximum(minimum(t, high), low)


@converts("Equal", "NotEqual")
def compare(node: Node, x: Tensor, y: Tensor, *, incompatible_shape_error: bool) -> Tensor:
    try:
        same = equal(x, y)
    except ModelError:
        if incompatible_shape_error:
            raise
        same = constant(False)
    return same if node.op_type == "Equal" else ~same


@converts("ApproximateEqual")
def approximately_equal(x: Tensor, y: Tensor, *, tolerance: float) -> Tensor:
    return abs(x - y) <= tolerance


@converts("IsInf", takes=Takes.NARROW)
def is_infinite(x: Tensor) -> Tensor:
    return equal(abs(widen_rounded(x)), math.inf)


@converts("IsFinite", takes=Takes.NARROW)
def is_finite(x: Tensor) -> Tensor:
    return abs(widen_rounded(x)) < math.inf


@converts("LogicalNot", "Invert")
def invert(x: Tensor) -> Tensor:
    if x.dtype.kind not in "biu":
        raise ModelError(f"the input must be booleans or integers, not {x.dtype}")
    return ~x


@converts("LeftShift", "RightShift")
def shift(node: Node, x: Tensor, y: Tensor) -> Tensor:
    count = minimum(maximum(y, 0), 8 * x.dtype.itemsize - 1)
    return x << count if node.op_type == "LeftShift" else x >> count


@converts("Select", takes=Takes.NARROW)
def select_rows(condition: Tensor, t: Tensor, e: Tensor) -> Tensor:
    """Unlike in SelectV2, a vector of conditions goes with the first axis."""
    return where(condition.along(0, t.rank) if condition.rank == 1 else condition, t, e)


@converts("Cast", takes=Takes.NARROW)
def cast(x: Tensor, *, DstT: DType) -> Tensor:
    return x.cast(DstT)


@converts("Bitcast", takes=Takes.NARROW)
def bitcast(x: Tensor, *, type: DType) -> Tensor:
    """Between types of different sizes, a last axis holds the parts, the lowest first."""
    if x.dtype.itemsize == type.itemsize:
        return x.bitcast(type)
    part, whole = sorted(map(unsigned_like, (x.dtype, type)), key=lambda dtype: dtype.itemsize)
    shifts = constant(range(0, 8 * whole.itemsize, 8 * part.itemsize), whole)
    if x.dtype.itemsize > type.itemsize:
        return (x.bitcast(whole).unsqueeze([-1]) >> shifts).cast(part).bitcast(type)
    parts = with_shape(x, (*x.shape[:-1], shifts.size), "input").bitcast(part).cast(whole)
    return (parts << shifts).reduce("sum", [-1]).squeeze([-1]).bitcast(type)
