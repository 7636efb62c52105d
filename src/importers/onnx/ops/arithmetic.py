"""Elementwise operators: arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import functools
import math
import operator

from nnopt.dialects import nn
from nnopt.dialects.dtypes import BOOL, F64
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    equal,
    full,
    maximum,
    minimum,
    where,
)
from nnopt.dialects.nn.decompositions.arithmetic import (
    floor_remainder,
    integer_power,
    sign,
    softplus,
)
from nnopt.dialects.nn.decompositions.quantization import widen_rounded
from nnopt.errors import ModelError
from nnopt.importers import elementwise
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.values import Value

_F32_MAX = 3.4028234663852886e38

_UNARY = elementwise.UNARY | {"Round": nn.RoundOp}
_BINARY = elementwise.BINARY | {
    "And": operator.and_,
    "Equal": equal,
    "GreaterOrEqual": operator.ge,
    "LessOrEqual": operator.le,
    "Or": operator.or_,
    "Xor": operator.xor,
}
_VARIADIC: dict[str, type[nn.BinaryOp]] = {"Max": nn.MaxOp, "Min": nn.MinOp, "Sum": nn.AddOp}


@converts(*_UNARY)
def unary(node: OnnxNode, x: Tensor) -> Tensor:
    return build(_UNARY[node.op_type], x)


@converts(*_BINARY)
def binary(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return _BINARY[node.op_type](a, b)


@converts(*_VARIADIC)
def variadic(node: OnnxNode, first: Tensor, *rest: Tensor) -> Tensor:
    return functools.reduce(functools.partial(build, _VARIADIC[node.op_type]), rest, first)


@converts("Mean")
def mean(first: Tensor, *rest: Tensor) -> Tensor:
    return sum(rest, first) / (1 + len(rest))


@converts("Identity", takes=Takes.ANYTHING)
def identity(x: Value) -> Value:
    return x


@converts("Not")
def logical_not(x: Tensor) -> Tensor:
    return build(nn.XorOp, x, True)


@converts("Erf")
def erf(x: Tensor) -> Tensor:
    real = x.cast(F64) if x.dtype.kind in "iu" else x  # Opset 9 allows integers.
    return build(nn.ErfOp, real).cast(x.dtype)


@converts("BitwiseNot")
def bitwise_not(x: Tensor) -> Tensor:
    if x.dtype.kind not in "iu":
        raise ModelError("the input must be integers")
    return ~x


@converts("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"direction must be 'LEFT' or 'RIGHT', not '{direction}'")
    last = 8 * x.dtype.itemsize - 1
    in_range = (count >= 0) & (count <= last)
    if direction == "RIGHT" and x.dtype.kind == "i":
        return x >> where(in_range, count, last)
    return where(in_range, x << count if direction == "LEFT" else x >> count, 0)


converts("IsNaN")(elementwise.is_nan)
converts("LeakyRelu")(elementwise.leaky_relu)
converts("PRelu")(elementwise.parametric_relu)
converts("Reciprocal")(elementwise.reciprocal)
converts("Where", takes=Takes.NARROW)(elementwise.select)
converts("Sign")(sign)
converts("Softplus")(softplus)


@converts("Pow")
def power(node: OnnxNode, base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        return integer_power(base, exponent, node.peek(exponent))
    dtype = base.dtype if base.dtype.kind == "f" else F64
    return build(nn.PowOp, base.cast(dtype), exponent.cast(dtype)).cast(base.dtype)


@converts("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod not in (0, 1):
        raise ModelError(f"fmod must be 0 or 1, not {fmod}")
    return a % b if fmod else floor_remainder(a, b)


@converts("IsInf", takes=Takes.NARROW)
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = widen_rounded(x)
    if x.dtype.kind != "f":
        raise ModelError("the input must be floats")
    if detect_negative and detect_positive:
        return equal(abs(x), math.inf)
    if detect_negative or detect_positive:
        return equal(x, math.inf if detect_positive else -math.inf)
    return full(x.shape, False, BOOL)


@converts("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -_F32_MAX, max: float = _F32_MAX) -> Tensor:
    return clip(x, constant(min, x.dtype), constant(max, x.dtype))


@converts("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else maximum(x, low.reshape(()))
    return x if high is None else minimum(x, high.reshape(()))


@converts("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, build(nn.Expm1Op, x) * alpha, x)


@converts("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@converts("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, build(nn.Expm1Op, x / alpha) * alpha, x)


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


@converts("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.dtype.kind == "f" else x.cast(F64)  # The attributes need not be whole.
    shrunk = where(real < -lambd, real + bias, where(real > lambd, real - bias, 0))
    return shrunk.cast(x.dtype)


@converts("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return minimum(maximum(x * alpha + beta, 0), 1)


@converts("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ModelError(f"approximate must be 'none' or 'tanh', not '{approximate}'")
    return build(nn.GeluOp, x, approximate=approximate == "tanh")


@converts("Mish")
def mish(x: Tensor) -> Tensor:
    return x * build(nn.TanhOp, softplus(x))


@converts("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * build(nn.SigmoidOp, x if alpha == 1 else x * alpha)
