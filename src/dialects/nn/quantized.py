"""The arithmetic of quantized tensors, in which `q` stands for `(q - zero_point) * scale`.

These formulas are its one definition. They use integers, and single float32 operations that IEEE
754 rounds alike everywhere. No product feeds a sum directly, so fusing the two changes nothing.
A scale for each channel is an operand that broadcasts.
"""

from __future__ import annotations

import math
from abc import ABC
from collections.abc import Sequence
from typing import Any

from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def

from nnopt.dialects.dtypes import F32, I32, I64, NAMES, U8, DType, highest, lowest, widened
from nnopt.dialects.formula import Checked, Literal, Scalar, Source, apply
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.nn.elementwise import ElementwiseOp
from nnopt.dialects.nn.sources import constant_blob
from nnopt.dialects.parameters import ElementType, Flag, Int, Real

MAX_SHIFT = 62

HIGH_WORD_SHIFT = 33
"""From this shift on, the low 32 bits of a product cannot change how it rounds."""

ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to a whole number, and leaves that in the low bits."""

ROUNDER_BITS = 0x4B400000


class QuantizedOp(TensorOp, ABC):
    """An op that takes or gives quantized values."""

    def encoding(self) -> dict[str, Any]:
        """Returns the op's `scale` and `zero_point`, as far as they are constants."""
        encoding: dict[str, Any] = {}
        for name in ("scale", "zero_point"):
            given = getattr(self, name, None)
            if isinstance(given, Real | Int):
                encoding[name] = given.data
            elif given and (blob := constant_blob(given)) and (values := blob.contents) is not None:
                values = values.astype(widened(values.dtype))
                encoding[name] = values.item() if values.size == 1 else values.ravel().tolist()
        return encoding


@irdl_op_definition
class QuantizeOp(ElementwiseOp, QuantizedOp):
    """round(x / scale) + zero_point, saturated. Halves go to even, and NaN to the lowest value."""

    name = "nn.quantize"
    input = operand_def(TensorType)
    scale = operand_def(TensorType)
    zero_point = operand_def(TensorType)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, scale, zero_point = operands
        require.that(x.dtype == scale.dtype == F32, "the input and the scale must be f32")
        _require_quantized(require, zero_point.dtype, bits=16)
        return super().infer(require, operands)

    def scalar(self, *args: Scalar) -> Scalar:
        x, scale, zero_point = args
        dtype = zero_point.dtype
        low, high = int(lowest(dtype)), int(highest(dtype))
        if isinstance(zero_point, Literal):
            return _nearest(x / scale, int(zero_point.value), low, high).cast(dtype)
        steps = _nearest(x / scale, 0, low - high, high - low)
        return _clamped(steps + zero_point.cast(I32), low, high).cast(dtype)


@irdl_op_definition
class DequantizeOp(ElementwiseOp, QuantizedOp):
    """(q - zero_point) * scale. The quantized values may also be the sums of a layer."""

    name = "nn.dequantize"
    input = operand_def(TensorType)
    scale = operand_def(TensorType)
    zero_point = opt_operand_def(TensorType)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        q, scale, *zero_point = operands
        require.that(scale.dtype == F32, "the scale must be f32")
        _require_quantized(require, widened(require.same_dtype(q, *zero_point)), bits=32)
        return super().infer(require, operands)

    def scalar(self, *args: Scalar) -> Scalar:
        q, scale, *zero_point = args
        steps = q.cast(I32) - zero_point[0].cast(I32) if zero_point else q.cast(I32)
        return steps.cast(F32) * scale

    def encoding(self) -> dict[str, Any]:
        return super().encoding() | ({"zero_point": 0} if self.zero_point is None else {})


@irdl_op_definition
class CentreOp(ElementwiseOp, QuantizedOp):
    """(q - zero_point) * factor in i32, where values can be added, multiplied and averaged."""

    name = "nn.centre"
    input = operand_def(TensorType)
    zero_point = prop_def(Int, default_value=Int(0))
    factor = prop_def(Int, default_value=Int(1))

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        dtype = _require_quantized(require, operands[0].dtype, bits=16)
        _require_inside(require, dtype, self.zero_point.data)
        _require_inside(require, I32, self.factor.data)
        return super().infer(require, operands)

    def scalar(self, *args: Scalar) -> Scalar:
        steps = args[0].cast(I32)
        steps = steps - self.zero_point.data if self.zero_point.data else steps
        return steps if self.factor.data == 1 else steps * self.factor.data


@irdl_op_definition
class RequantizeOp(ElementwiseOp, QuantizedOp):
    """round(sums * multiplier) + zero_point, kept within `low` and `high`.

    Alone, the multiplier is an f32, and halves go to even. With a `shift` from 1 to 62 it is an
    i32 that stands for `multiplier / 2**shift`, and halves go up. `double_rounding` rounds as
    LiteRT does: to 32 bits first, and then away from zero. No shift is below `least_shift`, and
    from 33 on that allows cheaper code. `scale` only says what the result means.
    """

    name = "nn.requantize"
    input = operand_def(TensorType)
    multiplier = operand_def(TensorType)
    shift = opt_operand_def(TensorType)
    to = prop_def(ElementType)
    scale = prop_def(Real)
    zero_point = prop_def(Int)
    low = prop_def(Int)
    high = prop_def(Int)
    least_shift = prop_def(Int, default_value=Int(1))
    double_rounding = prop_def(Flag, default_value=Flag(False))

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        types = [operand.dtype for operand in operands]
        require.that(
            types == [I32, I32, I32] or (types == [I32, F32] and not self.double_rounding.data),
            "it takes i32 sums with an f32 multiplier, or with an i32 multiplier and shift",
        )
        _require_quantized(require, self.to.data, bits=16 if self.shift is None else 32)
        _require_inside(require, self.to.data, self.zero_point.data, self.low.data, self.high.data)
        require.that(self.low.data <= self.high.data, "low cannot be above high")
        _require_scale(require, self.scale.data)
        if self.shift and (blob := constant_blob(self.shift)) and blob.contents is not None:
            least = max(self.least_shift.data, 1)
            inside = ((least <= blob.contents) & (blob.contents <= MAX_SHIFT)).all()
            require.that(bool(inside), f"the shifts must be from {least} to {MAX_SHIFT}")
        return super().infer(require, operands)

    def scalar(self, *args: Scalar) -> Scalar:
        zero_point, low, high = self.zero_point.data, self.low.data, self.high.data
        if self.shift is None:
            sums, multiplier = args
            return _nearest(sums.cast(F32) * multiplier, zero_point, low, high).cast(self.to.data)
        if self.least_shift.data >= HIGH_WORD_SHIFT:
            steps = _rounded_high_word(
                *args, twice=self.double_rounding.data, is_signed=low < zero_point
            )
        elif self.double_rounding.data:
            steps = _rounded_twice(*args, least_shift=self.least_shift.data)
        else:
            steps = _rounded_once(*args)
        return _clamped(steps + zero_point, low, high).cast(self.to.data)


@irdl_op_definition
class RescaleOp(ElementwiseOp, QuantizedOp):
    """The high word of `((sums << left) + offset) * multiplier`, plus `addend`, shifted `right`.

    The result is kept within `low` and `high`. Where the first factor is negative, `gap` is taken
    off it. This is what `fold-requantization` makes of `nn.requantize` for a 32-bit processor.
    """

    name = "nn.rescale"
    input = operand_def(TensorType)
    offset = operand_def(TensorType)
    multiplier = operand_def(TensorType)
    gap = opt_operand_def(TensorType)
    to = prop_def(ElementType)
    left = prop_def(Int, default_value=Int(0))
    addend = prop_def(Int, default_value=Int(0))
    right = prop_def(Int, default_value=Int(0))
    low = prop_def(Int, default_value=Int(-(2**31)))
    high = prop_def(Int, default_value=Int(2**31 - 1))

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        require.that(all(x.dtype == I32 for x in operands), "the operands must be i32")
        _require_quantized(require, self.to.data, bits=32)
        _require_inside(require, self.to.data, self.low.data, self.high.data)
        _require_inside(require, I32, self.addend.data, self.low.data, self.high.data)
        require.that(self.low.data <= self.high.data, "low cannot be above high")
        shifts = self.left.data, self.right.data
        require.that(all(0 <= x < 32 for x in shifts), "the shifts must be from 0 to 31")
        return super().infer(require, operands)

    def scalar(self, *args: Scalar) -> Scalar:
        sums, offset, multiplier, *gap = args
        x = apply("shl", sums, self.left.data) + offset
        x = x - apply("and", apply("shr", x, 31), gap[0]) if gap else x
        x = _high_word(x.cast(I64) * multiplier.cast(I64))
        x = x + self.addend.data if self.addend.data else x
        x = apply("shr", x, self.right.data) if self.right.data else x
        return _clamped(x, self.low.data, self.high.data).cast(self.to.data)


@irdl_op_definition
class LookupOp(QuantizedOp):
    """The entry of a table of 256 that the bits of each value pick: any function of one byte.

    `scale` and `zero_point` say what the result means.
    """

    name = "nn.lookup"
    input = operand_def(TensorType)
    table = operand_def(TensorType)
    scale = prop_def(Real)
    zero_point = prop_def(Int)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        q, table = operands
        _require_quantized(require, q.dtype, bits=8)
        require.that(table.shape == (256,), "the table must be a vector of 256 entries")
        _require_inside(require, _require_quantized(require, table.dtype, 32), self.zero_point.data)
        _require_scale(require, self.scale.data)
        return TensorType.of(table.dtype, q.shape)

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        q, table = operands
        return table[(Checked(I64, q[at].cast(U8).cast(I64), 256),)]


def _nearest(steps: Scalar, zero_point: int, low: int, high: int) -> Scalar:
    """Rounds to an i32. Clamping first keeps the number small enough for `ROUNDER`."""
    inside = apply("min", apply("fmax", steps, float(low - zero_point)), float(high - zero_point))
    return apply("bitcast", inside + ROUNDER, dtype=I32) + (zero_point - ROUNDER_BITS)


def _clamped(q: Scalar, low: int, high: int) -> Scalar:
    q = q if low == lowest(q.dtype) else apply("max", q, low)
    return q if high == highest(q.dtype) else apply("min", q, high)


def _high_word(product: Scalar) -> Scalar:
    """A 32-bit processor has one instruction for this half of a product."""
    return apply("shr", product, 32).cast(I32)


def _rounded_high_word(*args: Scalar, twice: bool, is_signed: bool) -> Scalar:
    """Rounding twice is rounding once, after the product has moved 2^30 away from zero.

    Unless `is_signed`, a negative result only has to stay at or below zero.
    """
    sums, multiplier, shift = args
    product = sums.cast(I64) * multiplier.cast(I64)
    if twice and is_signed:
        sign = apply("and", apply("xor", sums, multiplier), -(1 << 31))
        product += apply("or", sign, 1 << 30).cast(I64)
    elif twice:
        product += 1 << 30
    right = (shift.value if isinstance(shift, Literal) else shift) - HIGH_WORD_SHIFT
    return apply("shr", apply("shr", _high_word(product), right) + 1, 1)


def _rounded_once(*args: Scalar) -> Scalar:
    sums, multiplier, shift = args
    halves = apply("shr", sums.cast(I64) * multiplier.cast(I64), (shift - 1).cast(I64))
    return apply("shr", halves + 1, 1)


def _rounded_twice(*args: Scalar, least_shift: int) -> Scalar:
    sums, multiplier, shift = args
    if isinstance(shift, Literal) and shift.value <= 31:  # Nothing is left to round again.
        sums = apply("shl", sums, 31 - shift.value) if shift.value < 31 else sums
        return apply("shr", sums.cast(I64) * multiplier.cast(I64) + (1 << 30), 31).cast(I32)
    right = shift - 31
    if least_shift < 31:
        sums, right = apply("shl", sums, apply("max", -right, 0)), apply("max", right, 0)
    high = apply("shr", sums.cast(I64) * multiplier.cast(I64) + (1 << 30), 31).cast(I32)
    mask = apply("shl", 1, right) - 1
    threshold = apply("shr", mask, 1) - apply("shr", high, 31)
    return apply("shr", high, right) + (apply("and", high, mask) > threshold).cast(I32)


def _require_quantized(require: Requirements, dtype: DType, bits: int) -> DType:
    fits = dtype.kind in "iu" and 8 * dtype.itemsize <= bits
    require.that(fits, f"quantized values are integers of at most {bits} bits, not {NAMES[dtype]}")
    return dtype


def _require_inside(require: Requirements, dtype: DType, *numbers: int) -> None:
    for number in numbers:
        require.that(lowest(dtype) <= number <= highest(dtype), f"{number} is no {NAMES[dtype]}")


def _require_scale(require: Requirements, scale: float) -> None:
    require.that(0 < scale < math.inf, f"the scale must be positive and finite, not {scale}")
