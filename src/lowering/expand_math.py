"""float32 exp, erf and tanh as plain arithmetic, which vectorises on every target.

The coefficients are minimax fits for relative error, found with Lawson's iteration. Each result
is within 4e-7 of the true value, relatively, and NaN and the infinities keep their meaning.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint

from nnopt.dialects import loop
from nnopt.dialects.dtypes import F32, I32, WIDER
from nnopt.dialects.formula import Known, Literal, Scalar, apply
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.formula_writer import FormulaWriter
from nnopt.lowering.narrow_casts import narrow_cast


@dataclass(frozen=True)
class ExpandMathPass(StagePass):
    """Spell out float32 exp, erf and tanh, and casts of narrow types, so that they vectorise."""

    name = "expand-math"
    stage: ClassVar[Stage] = Stage.LOOP

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(ExpandMath(), apply_recursively=False).rewrite_module(op)


class ExpandMath(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: loop.ComputeOp, rewriter: PatternRewriter, /) -> None:
        source, target = loop.dtype_of(op.args[0]), loop.dtype_of(op.result)
        if op.function.data == "cast" and (source in WIDER or target in WIDER):
            value = narrow_cast(Known(source, op.args[0]), target)
        elif op.function.data in _EXPANSIONS and target == F32:
            value = _EXPANSIONS[op.function.data](Known(F32, op.args[0]))
        else:
            return
        block = Block()
        result = FormulaWriter(block, {}).value(value)
        rewriter.inline_block(block, InsertPoint.before(op))
        rewriter.replace(op, [], [result])


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Horner's rule; the constant term comes first."""
    value: Scalar = Literal(F32, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = apply("fma", value, x, coefficient)
    return value


_EXP = (1.0, 1.00000003, 0.499999942, 0.166664307, 0.0416680056, 0.00837420809, 0.00138435924)
_LN2_HIGH = 0.693359375  # So few bits that a product with n is exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the lowest bits.


def _exp(x: Scalar) -> Scalar:
    """exp(x) = 2^(n - 1) * 2 exp(r), where x = n ln 2 + r.

    Building 2^(n - 1) lets n reach 128. At the other end it makes the factor exactly zero, so
    results under 1.7e-38 become zero instead of subnormal, which would be 100 times slower.
    """
    clamped = apply("min", apply("max", x, -87.3), 89.0)
    biased = apply("fma", clamped, math.log2(math.e), _ROUNDER + 126)
    n = biased - (_ROUNDER + 126)
    r = apply("fma", n, _LN2_HIGH - math.log(2), apply("fma", n, -_LN2_HIGH, clamped))
    power = apply("bitcast", apply("shl", apply("bitcast", biased, dtype=I32), 23), dtype=F32)
    return _polynomial(r, [2 * coefficient for coefficient in _EXP]) * power


def _saturating_odd(
    limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Callable[[Scalar], Scalar]:
    """x p(x^2) / q(x^2), for an odd function that rounds to 1 beyond `limit`."""

    def expansion(x: Scalar) -> Scalar:
        size = abs(x)
        square = size * size
        ratio = size * _polynomial(square, numerator) / _polynomial(square, denominator)
        return apply("copysign", apply("select", size > limit, 1, apply("min", ratio, 1)), x)

    return expansion


_EXPANSIONS: dict[str, Callable[[Scalar], Scalar]] = {
    "exp": _exp,
    "erf": _saturating_odd(
        3.9,
        (1.12837915, 0.189667844, 0.0526682203, 0.00373839071, 0.00028506336, 2.06646741e-06),
        (1.0, 0.501421532, 0.113819382, 0.0149143661, 0.0011573873, 3.8270021e-05),
    ),
    "tanh": _saturating_odd(
        9.0,
        (0.999999979, 0.133810252, 0.0034955876, 2.06090747e-05, 1.33546526e-08),
        (1.0, 0.467143408, 0.0258769801, 0.000328563401, 7.77655433e-07),
    ),
}
