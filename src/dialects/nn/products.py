"""The convolution and the matrix product share the types in which they multiply and sum."""

from __future__ import annotations

from abc import ABC
from collections.abc import Sequence

from xdsl.irdl import prop_def

from nnopt.dialects.dots import DOT_TYPES
from nnopt.dialects.dtypes import BY_NAME, F32, I32, NAMES, DType
from nnopt.dialects.formula import Scalar
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.parameters import Flag


class ProductOp(TensorOp, ABC):
    """A sum of `input * weights`, plus an optional bias.

    With `widening`, the operands are small integers and the products, the bias and the sum are
    i32, which wraps and never saturates. Or one or both operands are f16, and the rest is f32.
    """

    widening = prop_def(Flag, default_value=Flag(False))

    def sum_dtype(self, require: Requirements, operands: Sequence[TensorType]) -> DType:
        if not self.widening.data:
            return require.same_dtype(*operands, kinds="fiu")
        if {x.dtype for x in operands[:2]} - {F32} == {BY_NAME["f16"]}:
            require.that(all(bias.dtype == F32 for bias in operands[2:]), "the bias must be f32")
            return F32
        for dtype in (x.dtype for x in operands[:2]):
            message = f"a widening product multiplies i8, ui8 or i16, not {NAMES[dtype]}"
            require.that(dtype in DOT_TYPES, message)
        for dtype in (bias.dtype for bias in operands[2:]):
            require.that(dtype == I32, f"the bias must be i32, not {NAMES[dtype]}")
        return I32

    def term(self, x: Scalar, weight: Scalar) -> Scalar:
        wide = I32 if x.dtype in DOT_TYPES else F32
        return x.cast(wide) * weight.cast(wide) if self.widening.data else x * weight
