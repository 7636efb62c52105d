"""Elementwise operators: arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import functools

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F64
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    equal,
    exp,
    maximum,
    minimum,
    where,
)
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import Node, Takes, converts
from nnopt.importers.onnx.tensors import element_type
from nnopt.importers.onnx.values import Value

_F32_MAX = 3.4028234663852886e38

_UNARY: dict[str, type[nn.UnaryOp]] = {
    "Abs": nn.AbsOp,
    "Ceil": nn.CeilOp,
    "Cos": nn.CosOp,
    "Erf": nn.ErfOp,
    "Exp": nn.ExpOp,
    "Floor": nn.FloorOp,
    "Log": nn.LogOp,
    "Neg": nn.NegOp,
    "Relu": nn.ReluOp,
    "Round": nn.RoundOp,
    "Sigmoid": nn.SigmoidOp,
    "Sin": nn.SinOp,
    "Sqrt": nn.SqrtOp,
    "Tanh": nn.TanhOp,
    "Tan": nn.TanOp,
    "Asin": nn.AsinOp,
    "Acos": nn.AcosOp,
    "Atan": nn.AtanOp,
    "Sinh": nn.SinhOp,
    "Cosh": nn.CoshOp,
    "Asinh": nn.AsinhOp,
    "Acosh": nn.AcoshOp,
    "Atanh": nn.AtanhOp,
    "Log1p": nn.Log1pOp,
    "Expm1": nn.Expm1Op,
}
_BINARY: dict[str, type[nn.BinaryOp]] = {
    "Add": nn.AddOp,
    "And": nn.AndOp,
    "Div": nn.DivOp,
    "Equal": nn.EqualOp,
    "Less": nn.LessOp,
    "LessOrEqual": nn.LessEqualOp,
    "Mul": nn.MulOp,
    "Or": nn.OrOp,
    "Sub": nn.SubOp,
    "Xor": nn.XorOp,
}
_SWAPPED: dict[str, type[nn.BinaryOp]] = {"Greater": nn.LessOp, "GreaterOrEqual": nn.LessEqualOp}
_VARIADIC: dict[str, type[nn.BinaryOp]] = {"Max": nn.MaxOp, "Min": nn.MinOp, "Sum": nn.AddOp}


@converts(*_UNARY)
def unary(node: Node, x: Tensor) -> Tensor:
    return build(_UNARY[node.op_type], x)


@converts(*_BINARY)
def binary(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return build(_BINARY[node.op_type], a, b)


@converts(*_SWAPPED)
def greater(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return build(_SWAPPED[node.op_type], b, a)


@converts(*_VARIADIC)
def variadic(node: Node, first: Tensor, *rest: Tensor) -> Tensor:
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


@converts("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@converts("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    dtype = base.dtype if base.dtype.kind == "f" else F64
    return build(nn.PowOp, base.cast(dtype), exponent.cast(dtype)).cast(base.dtype)


@converts("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    remainder = build(nn.RemOp, a, b)
    if fmod or a.dtype.kind == "u":
        return remainder
    # Without fmod the result has the divisor's sign.
    wrong_side = where(b < 0, remainder > 0, remainder < 0)
    return where(wrong_side, remainder + b, remainder)


@converts("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return logical_not(equal(x, x))


@converts("Where", takes=Takes.NARROW)
def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(condition, a, b)


@converts("Cast", takes=Takes.NARROW)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(element_type(to))  # The other attributes concern only 8-bit floats.


@converts("CastLike", takes=Takes.NARROW)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(like.dtype)


@converts("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -_F32_MAX, max: float = _F32_MAX) -> Tensor:
    return clip(x, constant(min, x.dtype), constant(max, x.dtype))


@converts("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else maximum(x, low.reshape(()))
    return x if high is None else minimum(x, high.reshape(()))


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@converts("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * slope, x)


@converts("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, build(nn.Expm1Op, x) * alpha, x)


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return minimum(maximum(x * alpha + beta, 0), 1)


@converts("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@converts("Softplus")
def softplus(x: Tensor) -> Tensor:
    # log(1 + exp(x)) overflows for large x; this form does not.
    return maximum(x, 0) + build(nn.Log1pOp, exp(-abs(x)))


@converts("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ModelError(f"approximate must be 'none' or 'tanh', not '{approximate}'")
    return build(nn.GeluOp, x, approximate=approximate == "tanh")
