"""float32 exp, erf, tanh, sin and cos as plain arithmetic, which vectorises on every target.

The coefficients are minimax fits for relative error, found with Lawson's iteration. Each result
is within 4e-7 of the true value, relatively, and NaN and the infinities keep their meaning.

exp underflows gradually. Subnormal numbers are up to 100 times slower on some processors, so it
gives zero in their place in two hot cases: where 1 is added to it, which changes nothing, and in
the weights of attention, which would slow down a whole matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint

from nnopt.dialects import loop
from nnopt.dialects.dtypes import F32, I32, WIDER
from nnopt.dialects.formula import Known, Scalar, apply, polynomial
from nnopt.dialects.loop.formula_writer import FormulaWriter
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.analysis.softmax_kernels import SoftmaxKernels
from nnopt.lowering.math import trigonometry
from nnopt.lowering.math.narrow_casts import narrow_cast


@dataclass(frozen=True)
class ExpandMathPass(StagePass):
    """Spell out float32 exp, erf and tanh, and casts of narrow types, so that they vectorise."""

    name = "expand-math"
    stage: ClassVar[Stage] = Stage.LOOP

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pattern = ExpandMath(SoftmaxKernels.of(op))
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_module(op)


@dataclass
class ExpandMath(RewritePattern):
    softmaxes: SoftmaxKernels

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: loop.ComputeOp, rewriter: PatternRewriter, /) -> None:
        source, target = loop.dtype_of(op.args[0]), loop.dtype_of(op.result)
        if op.function.data == "cast" and (source in WIDER or target in WIDER):
            value = narrow_cast(Known(source, op.args[0]), target)
        elif op.function.data == "exp" and target == F32:
            value = self._choose_exp(op)(Known(F32, op.args[0]))
        elif op.function.data in _EXPANSIONS and target == F32:
            value = _EXPANSIONS[op.function.data](Known(F32, op.args[0]))
        elif op.function.data in _IN_VECTORS and target == F32 and _has_vectors(op):
            value = _IN_VECTORS[op.function.data](Known(F32, op.args[0]))
        else:
            return
        block = Block()
        result = FormulaWriter(block, {}).value(value)
        rewriter.inline_block(block, InsertPoint.before(op))
        rewriter.replace(op, [], [result])

    def _choose_exp(self, op: loop.ComputeOp) -> Callable[[Scalar], Scalar]:
        if all(_adds_one(use.operation) for use in op.result.uses):
            return _flushing_exp
        shifted, kernel = op.args[0].owner, _kernel_name(op)
        if not isinstance(shifted, loop.ComputeOp) or shifted.function.data != "sub":
            return _exp
        if kernel in self.softmaxes.attention:
            return _flushing_exp
        peak = shifted.args[1].owner
        is_peak = isinstance(peak, loop.ReduceOp) and peak.function.data == "fmax"
        return _exp_of_negative if is_peak and kernel in self.softmaxes.every else _exp


def _adds_one(op: Operation) -> bool:
    terms = op.args if isinstance(op, loop.ComputeOp) and op.function.data == "add" else ()
    return any(isinstance(x.owner, loop.LiteralOp) and x.owner.value.data == 1 for x in terms)


def _has_vectors(op: Operation) -> bool:
    loops = (x for x in loop.ancestors(op) if isinstance(x, loop.LoopOp))
    return any(axis.kind == loop.AxisKind.VECTOR for x in loops for axis in x.axes.data)


def _kernel_name(op: Operation) -> str | None:
    return next((x.sym_name.data for x in loop.ancestors(op) if isinstance(x, loop.KernelOp)), None)


_IN_VECTORS = {"sin": trigonometry.sin, "cos": trigonometry.cos}
"""For one number at a time, the C library is as fast, and needs no float64 on a board."""

_EXP = (1.0, 1.00000003, 0.499999942, 0.166664307, 0.0416680056, 0.00837420809, 0.00138435924)
_LN2_HIGH = 0.693359375  # So few bits that a product with n is exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the lowest bits.
_BIAS = 127
_OVERFLOWS = 89.0

_HEADROOM = 24
"""With this shift, the power of two is a normal number for every subnormal result."""

_VANISHES = -(_BIAS + _HEADROOM) * math.log(2)
"""Here the power of two is exactly zero, so a masked score costs no slow underflow."""


def _reduced(x: Scalar, shift: int) -> tuple[Scalar, Scalar]:
    """Split exp(x) into 2^(n + shift) and 2^-shift exp(r), where x = n ln 2 + r.

    The first comes as a float that has the power's biased exponent in its lowest bits.
    """
    offset = _ROUNDER + _BIAS + shift
    biased = apply("fma", x, math.log2(math.e), offset)
    n = biased - offset
    r = apply("fma", n, _LN2_HIGH - math.log(2), apply("fma", n, -_LN2_HIGH, x))
    return biased, polynomial(r, [coefficient * 2.0**-shift for coefficient in _EXP])


def _exponent_field(biased: Scalar) -> Scalar:
    return apply("shl", apply("bitcast", biased, dtype=I32), 23)


def _float(bits: Scalar) -> Scalar:
    return apply("bitcast", bits, dtype=F32)


def _exp(x: Scalar) -> Scalar:
    """Over the whole range, what the power of two cannot hold goes into the other factor."""
    biased, rest = _reduced(apply("min", apply("max", x, _VANISHES), _OVERFLOWS), _HEADROOM)
    power = _exponent_field(apply("min", biased, _ROUNDER + 2 * _BIAS))
    excess = _exponent_field(biased) - power
    return _float(apply("bitcast", rest, dtype=I32) + excess) * _float(power)


def _exp_of_negative(x: Scalar) -> Scalar:
    """For x <= 0, the power of two always fits."""
    biased, rest = _reduced(apply("max", x, _VANISHES), _HEADROOM)
    return rest * _float(_exponent_field(biased))


def _flushing_exp(x: Scalar) -> Scalar:
    """A shift of -1 lets n reach 128, and makes the results under 1.7e-38 exactly zero."""
    biased, rest = _reduced(apply("min", apply("max", x, -87.3), _OVERFLOWS), -1)
    return rest * _float(_exponent_field(biased))


def _saturating_odd(
    limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Callable[[Scalar], Scalar]:
    """x p(x^2) / q(x^2), for an odd function that rounds to 1 beyond `limit`."""

    def expansion(x: Scalar) -> Scalar:
        size = abs(x)
        square = size * size
        ratio = size * polynomial(square, numerator) / polynomial(square, denominator)
        return apply("copysign", apply("select", size > limit, 1, apply("min", ratio, 1)), x)

    return expansion


_EXPANSIONS: dict[str, Callable[[Scalar], Scalar]] = {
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
