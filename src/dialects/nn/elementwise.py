"""Ops that work element by element, broadcasting their operands as NumPy does."""

from __future__ import annotations

import math
from abc import ABC
from collections.abc import Sequence
from functools import cache
from typing import ClassVar

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from nnopt.dialects.dtypes import F64, I64
from nnopt.dialects.formula import Checked, Literal, Scalar, Source, apply
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.parameters import Dim, ElementType, Flag
from nnopt.errors import ModelError


class ElementwiseOp(TensorOp, ABC):
    PRIMITIVE: ClassVar[str] = ""

    def scalar(self, *args: Scalar) -> Scalar:
        """Computes one element, by default with the primitive that the op is named after."""
        return apply(self.PRIMITIVE or self.name.removeprefix("nn."), *args)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        dtype = self.scalar(*(Literal(operand.dtype, 0) for operand in operands)).dtype
        return TensorType.of(dtype, require.broadcast(*(operand.shape for operand in operands)))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        return self.scalar(*(operand.broadcast(at, self.type.shape) for operand in operands))


class UnaryOp(ElementwiseOp, ABC):
    input = operand_def(TensorType)


class BinaryOp(ElementwiseOp, ABC):
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)


@irdl_op_definition
class AddOp(BinaryOp):
    name = "nn.add"


@irdl_op_definition
class SubOp(BinaryOp):
    name = "nn.sub"


@irdl_op_definition
class MulOp(BinaryOp):
    name = "nn.mul"


@irdl_op_definition
class DivOp(BinaryOp):
    """Integers round towards zero, and give zero when divided by zero."""

    name = "nn.div"


@irdl_op_definition
class RemOp(BinaryOp):
    """The remainder with the sign of the dividend."""

    name = "nn.rem"


@irdl_op_definition
class PowOp(BinaryOp):
    name = "nn.pow"


@irdl_op_definition
class MaxOp(BinaryOp):
    name = "nn.max"


@irdl_op_definition
class MinOp(BinaryOp):
    name = "nn.min"


@irdl_op_definition
class AndOp(BinaryOp):
    name = "nn.and"


@irdl_op_definition
class OrOp(BinaryOp):
    name = "nn.or"


@irdl_op_definition
class XorOp(BinaryOp):
    name = "nn.xor"


@irdl_op_definition
class EqualOp(BinaryOp):
    name = "nn.equal"
    PRIMITIVE: ClassVar[str] = "eq"


@irdl_op_definition
class LessOp(BinaryOp):
    name = "nn.less"
    PRIMITIVE: ClassVar[str] = "lt"


@irdl_op_definition
class LessEqualOp(BinaryOp):
    name = "nn.less_equal"
    PRIMITIVE: ClassVar[str] = "le"


@irdl_op_definition
class NegOp(UnaryOp):
    name = "nn.neg"


@irdl_op_definition
class AbsOp(UnaryOp):
    name = "nn.abs"


@irdl_op_definition
class SqrtOp(UnaryOp):
    name = "nn.sqrt"


@irdl_op_definition
class FloorOp(UnaryOp):
    name = "nn.floor"


@irdl_op_definition
class CeilOp(UnaryOp):
    name = "nn.ceil"


@irdl_op_definition
class RoundOp(UnaryOp):
    """Halves go to the even neighbour."""

    name = "nn.round"


@irdl_op_definition
class ExpOp(UnaryOp):
    name = "nn.exp"


@irdl_op_definition
class LogOp(UnaryOp):
    name = "nn.log"


@irdl_op_definition
class TanhOp(UnaryOp):
    name = "nn.tanh"


@irdl_op_definition
class ErfOp(UnaryOp):
    name = "nn.erf"


@irdl_op_definition
class SinOp(UnaryOp):
    name = "nn.sin"


@irdl_op_definition
class CosOp(UnaryOp):
    name = "nn.cos"


@irdl_op_definition
class TanOp(UnaryOp):
    name = "nn.tan"


@irdl_op_definition
class AsinOp(UnaryOp):
    name = "nn.asin"


@irdl_op_definition
class AcosOp(UnaryOp):
    name = "nn.acos"


@irdl_op_definition
class AtanOp(UnaryOp):
    name = "nn.atan"


@irdl_op_definition
class SinhOp(UnaryOp):
    name = "nn.sinh"


@irdl_op_definition
class CoshOp(UnaryOp):
    name = "nn.cosh"


@irdl_op_definition
class AsinhOp(UnaryOp):
    name = "nn.asinh"


@irdl_op_definition
class AcoshOp(UnaryOp):
    name = "nn.acosh"


@irdl_op_definition
class AtanhOp(UnaryOp):
    name = "nn.atanh"


@irdl_op_definition
class Log1pOp(UnaryOp):
    name = "nn.log1p"


@irdl_op_definition
class Expm1Op(UnaryOp):
    name = "nn.expm1"


@irdl_op_definition
class ShlOp(BinaryOp):
    """The count wraps at the width of the type."""

    name = "nn.shl"


@irdl_op_definition
class ShrOp(BinaryOp):
    """The count wraps at the width of the type. Signed types keep their sign."""

    name = "nn.shr"


@irdl_op_definition
class ReluOp(UnaryOp):
    name = "nn.relu"

    def scalar(self, *args: Scalar) -> Scalar:
        return apply("max", args[0], 0)


@irdl_op_definition
class SigmoidOp(UnaryOp):
    name = "nn.sigmoid"

    def scalar(self, *args: Scalar) -> Scalar:
        # Where exp overflows to infinity the quotient is zero, which is the right limit.
        return 1 / (1 + apply("exp", -args[0]))


@irdl_op_definition
class ErfcOp(UnaryOp):
    """1 - erf(x), but accurate where that is tiny."""

    name = "nn.erfc"

    def scalar(self, *args: Scalar) -> Scalar:
        return erfc(*args)


def erfc(x: Scalar) -> Scalar:
    t = 2 / (2 + abs(x))
    centred = 2 * t - 1
    leading, *rest = _erfc_exponent(degree=24 if x.dtype == F64 else 10)
    exponent: Scalar = Literal(x.dtype, leading)
    for coefficient in rest:
        exponent = apply("fma", exponent, centred, coefficient)
    tail = t * apply("exp", exponent - x * x)
    return apply("select", x < 0, 2 - tail, tail)


@cache
def _erfc_exponent(degree: int) -> list[float]:
    """p, highest power first, such that erfc(x) = t exp(p(2t - 1) - x^2) with t = 2 / (2 + x)."""

    def exponent(centred: float) -> float:
        t = (centred + 1) / 2
        x = 2 / t - 2
        return math.log(math.erfc(x) / t) + x * x

    # At the lower end x is 26, where erfc is about to vanish even in float64.
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exponent), degree, domain=[-6 / 7, 1])
    return [float(c) for c in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]]


@irdl_op_definition
class GeluOp(UnaryOp):
    """`x` times the normal distribution function, or its customary approximation by tanh."""

    name = "nn.gelu"
    approximate = prop_def(Flag, default_value=Flag(False))

    CUBIC: ClassVar[float] = 0.044715

    def scalar(self, *args: Scalar) -> Scalar:
        (x,) = args
        if self.approximate.data:
            # (1 + tanh(u)) / 2 would cancel for negative u. It equals 1 / (1 + exp(-2u)).
            exponent = -2 * math.sqrt(2 / math.pi) * (x + self.CUBIC * x * x * x)
            return x / (1 + apply("exp", exponent))
        return x * apply("fma", apply("erf", x * math.sqrt(0.5)), 0.5, 0.5)


@irdl_op_definition
class CastOp(UnaryOp):
    """Floats round towards zero and saturate when they become integers; NaN becomes zero.

    An `implicit` cast only gives a result the type that the model declares for it. Later casts
    may read the value as it was before this one rounded it.
    """

    name = "nn.cast"
    to = prop_def(ElementType)
    implicit = prop_def(Flag, default_value=Flag(False))

    def scalar(self, *args: Scalar) -> Scalar:
        return args[0].cast(self.to.data)


@irdl_op_definition
class BitcastOp(UnaryOp):
    name = "nn.bitcast"
    to = prop_def(ElementType)

    def scalar(self, *args: Scalar) -> Scalar:
        return apply("bitcast", *args, dtype=self.to.data)


@irdl_op_definition
class CheckIndexOp(UnaryOp):
    """Positions on an axis of size `extent`, counted from its start. Out of range is an error."""

    name = "nn.check_index"
    extent = prop_def(Dim)

    def scalar(self, *args: Scalar) -> Scalar:
        if args[0].dtype.kind != "i":
            raise ModelError("the indices must be signed integers")
        return Checked(I64, args[0].cast(I64), self.extent.data)


@irdl_op_definition
class SelectOp(ElementwiseOp):
    name = "nn.select"
    condition = operand_def(TensorType)
    if_true = operand_def(TensorType)
    if_false = operand_def(TensorType)
