"""Float requantization in integers, for cores on which every float operation is a library call.

`nn.requantize` rounds three times: the sum to float32, its product with the multiplier to float32,
and that to a whole number. The same three roundings are done here on the exact 64-bit product,
so no quantized value changes. It takes about a fifth of the instructions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, SSAValue
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint

from nnopt.dialects import loop
from nnopt.dialects.blob import Blob
from nnopt.dialects.dtypes import BY_NAME, F32, I32
from nnopt.dialects.formula import Known, Scalar, apply
from nnopt.dialects.loop.formula_writer import FormulaWriter
from nnopt.dialects.nn.quantized import ROUNDER, ROUNDER_BITS
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.schedules.apply import calls_by_kernel, constant_arguments
from nnopt.lowering.schedules.primitives.editing import erase_unused

U32, U64 = BY_NAME["ui32"], BY_NAME["ui64"]

MAX_STEPS = 1 << 17
"""This is beyond any quantized value of 16 bits, and far below where float32 loses halves."""


@dataclass(frozen=True)
class IntegerRoundingPass(StagePass):
    """Requantize with float multipliers in integer arithmetic, bit for bit, for lack of an FPU."""

    name = "integer-rounding"
    stage: ClassVar[Stage] = Stage.LOOP

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        calls = calls_by_kernel(op)
        for kernel in (x for x in op.ops if isinstance(x, loop.KernelOp)):
            pattern = RoundInIntegers(constant_arguments(calls[kernel.sym_name.data]))
            if PatternRewriteWalker(pattern, apply_recursively=False).rewrite_region(kernel.body):
                erase_unused(kernel)


@dataclass
class RoundInIntegers(RewritePattern):
    """bits(clamp(f32(sums) * multiplier) + ROUNDER), for constant multipliers from 0 to a half."""

    constants: Mapping[int, Sequence[Blob]]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: loop.ComputeOp, rewriter: PatternRewriter, /) -> None:
        if op.function.data != "bitcast" or loop.dtype_of(op.result) != I32:
            return
        value: SSAValue = op.args[0]
        numbers: list[float] = []
        for function in ("add", "min", "fmax"):
            args = _operands(value, function)
            if not args or not isinstance(literal := args[1].owner, loop.LiteralOp):
                return
            value, numbers = args[0], [*numbers, literal.value.data]
        rounder, high, low = numbers
        is_range = all(abs(x) <= MAX_STEPS and x == int(x) for x in (low, high))
        product = _operands(value, "mul")
        sums = product and _operands(product[0], "cast")
        if rounder != ROUNDER or not is_range or not sums or loop.dtype_of(sums[0]) != I32:
            return
        if not self._is_small(product[1]):
            return
        bits = int(max(abs(low), abs(high))).bit_length()
        steps = _rounded_product(Known(I32, sums[0]), Known(F32, product[1]), bits)
        clamped = apply("min", apply("max", steps, int(low)), int(high))
        result = FormulaWriter(block := Block(), {}).value(clamped + ROUNDER_BITS)
        rewriter.inline_block(block, InsertPoint.before(op))
        rewriter.replace(op, [], [result])

    def _is_small(self, multiplier: SSAValue) -> bool:
        match multiplier.owner:
            case loop.LiteralOp() as literal:
                arrays = [np.asarray(literal.value.data)]
            case loop.LoadOp(buffer=BlockArgument(index=position), fill=None):
                arrays = [blob.array for blob in self.constants.get(position, ())]
            case _:
                return False
        return bool(arrays) and all((~np.signbit(x) & (x < 0.5)).all() for x in arrays)


def _operands(value: SSAValue, function: str) -> Sequence[SSAValue]:
    """Returns the operands of a float32 value, if this primitive computes it."""
    op = value.owner
    if not isinstance(op, loop.ComputeOp) or op.function.data != function:
        return ()
    return op.args if loop.dtype_of(value) == F32 else ()


def _rounded_product(sums: Scalar, multiplier: Scalar, bits: int) -> Scalar:
    """The product may be off by one where it has more than `bits` bits, as it is then clamped."""
    sign = apply("shr", sums, 31)
    size = _as_float32((apply("xor", sums, sign) - sign).cast(U32))

    # The multiplier is digits / 2^(32 + shift). Past a shift of 31, every product rounds to 0.
    word = apply("bitcast", multiplier, dtype=U32)
    shift = 126 - apply("shr", word, 23)
    digits = apply("or", apply("shl", word, 8), 1 << 31) * (shift < 32).cast(U32)
    product = size.cast(U64) * digits.cast(U64)
    high, low = apply("shr", product, 32).cast(U32), product.cast(U32)
    whole = apply("shr", high, shift)
    fraction = apply("or", apply("shl", high, 32 - shift), apply("shr", low, shift))
    fraction = apply("or", fraction, (apply("shl", low, 32 - shift) > 0).cast(U32))

    # A fraction that float32 cannot tell from a half is a tie, and goes to the even side.
    half_ulp = apply("shl", _ones_below_top(whole, bits) + 1, 7)
    threshold = apply("xor", half_ulp, 0 - apply("and", whole, 1)) + (1 << 31)
    nearest = (whole + (fraction > threshold).cast(U32)).cast(I32)
    return apply("xor", nearest, sign) - sign


def _as_float32(size: Scalar) -> Scalar:
    """Rounds an integer to 24 significant bits, with a tie going to the even side."""
    dropped = _ones_below_top(apply("shr", size, 24), 8)
    is_odd = (apply("and", size, dropped + 1) > 0).cast(U32)
    rounded = size + apply("shr", dropped + is_odd, 1)
    return rounded - apply("and", rounded, dropped)


def _ones_below_top(x: Scalar, bits: int) -> Scalar:
    """Sets every bit below the highest set one. Not all these cores can count leading zeros."""
    for power in range(max(bits - 1, 0).bit_length()):
        x = apply("or", x, apply("shr", x, 1 << power))
    return x
