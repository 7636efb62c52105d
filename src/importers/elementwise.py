"""The elementwise operators that several formats define alike. Each format registers them."""

from __future__ import annotations

import operator
from collections.abc import Callable

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor, equal, where

UNARY: dict[str, type[nn.UnaryOp]] = {
    "Abs": nn.AbsOp,
    "Acos": nn.AcosOp,
    "Acosh": nn.AcoshOp,
    "Asin": nn.AsinOp,
    "Asinh": nn.AsinhOp,
    "Atan": nn.AtanOp,
    "Atanh": nn.AtanhOp,
    "Ceil": nn.CeilOp,
    "Cos": nn.CosOp,
    "Cosh": nn.CoshOp,
    "Exp": nn.ExpOp,
    "Expm1": nn.Expm1Op,
    "Floor": nn.FloorOp,
    "Log": nn.LogOp,
    "Log1p": nn.Log1pOp,
    "Neg": nn.NegOp,
    "Relu": nn.ReluOp,
    "Sigmoid": nn.SigmoidOp,
    "Sin": nn.SinOp,
    "Sinh": nn.SinhOp,
    "Sqrt": nn.SqrtOp,
    "Tan": nn.TanOp,
    "Tanh": nn.TanhOp,
}

BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Div": operator.truediv,
    "Greater": operator.gt,
    "Less": operator.lt,
    "Mul": operator.mul,
    "Sub": operator.sub,
}


def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


def is_nan(x: Tensor) -> Tensor:
    return ~equal(x, x)


def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(condition, a, b)


def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * slope, x)
