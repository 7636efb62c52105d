"""The matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def

from nnopt.dialects import index
from nnopt.dialects.dots import I8, I16, WORD
from nnopt.dialects.dtypes import F32, I32, U8
from nnopt.dialects.formula import (
    Literal,
    Scalar,
    Source,
    apply,
    broadcast_indices,
    index_value,
    reduce,
)
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.nn.products import ProductOp
from nnopt.dialects.parameters import Flag, Int
from nnopt.dialects.syntax import listed


@irdl_op_definition
class MatmulOp(ProductOp):
    """The last two axes multiply and the others broadcast. The bias has one entry per column."""

    name = "nn.matmul"
    input = operand_def(TensorType)
    weights = operand_def(TensorType)
    bias = opt_operand_def(TensorType)

    @property
    def channel_axis(self) -> int:
        return len(self.type.shape) - 1

    def axis_names(self) -> list[str]:
        return [*super().axis_names()[:-2], "m", "n"]

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        a, b, *bias = (operand.shape for operand in operands)
        message = f"cannot multiply matrices of shapes {listed(a)} and {listed(b)}"
        require.that(min(len(a), len(b)) >= 2, message)
        require.equal(a[-1], b[-2], message)
        for given in bias:
            message = f"{b[-1]} columns need a bias of that size, not {listed(given)}"
            require.that(len(given) == 1, message)
            require.equal(given[0], b[-1], message)
        batch = require.broadcast(a[:-2], b[:-2])
        return TensorType.of(self.sum_dtype(require, operands), (*batch, a[-2], b[-1]))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        a, b, *bias = operands
        row, column = at[-2:]

        def entry(x: Source, i: Index, j: Index) -> Scalar:
            batch = slice(len(at) - len(x.shape), -2)
            return x[(*broadcast_indices(at[batch], x.shape[:-2], self.type.shape[batch]), i, j)]

        def term(k: Shape) -> Scalar:
            return self.term(entry(a, row, k[0]), entry(b, k[0], column))

        total = reduce("add", ["k"], a.shape[-1:], term)
        return total + bias[0][(column,)] if bias else total


@irdl_op_definition
class PackedMatmulOp(TensorOp):
    """Floats times weights of `bits` bits each, which stay packed until they are in registers.

    `codes` are columns, blocks along the sum, and the bytes of a block, lowest bits first. A weight
    is `(code - zero_point) * scale`; both of those broadcast to columns by blocks.
    """

    name = "nn.packed_matmul"
    input = operand_def(TensorType)
    codes = operand_def(TensorType)
    scales = operand_def(TensorType)
    zero_points = operand_def(TensorType)
    bits = prop_def(Int)

    def axis_names(self) -> list[str]:
        return [*super().axis_names()[:-1], "n"]

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, codes, scales, zero_points = operands
        require.that(
            self.bits.data in (2, 4, 8), f"a weight has 2, 4 or 8 bits, not {self.bits.data}"
        )
        require.that(codes.dtype == U8 and len(codes.shape) == 3, "the codes must be ui8 of rank 3")
        require.that(x.dtype == scales.dtype == F32, "the input and the scales must be f32")
        require.that(zero_points.dtype in (U8, F32), "the zero points must be ui8 or f32")
        columns, blocks, length = codes.shape
        depth = blocks * length * (8 // self.bits.data)
        message = f"the weights expect rows of {depth}, but the input is {listed(x.shape)}"
        require.that(len(x.shape) > 0, message)
        require.equal(x.shape[-1], depth, message)
        for parameter in (scales, zero_points):
            require.broadcasts_to(parameter.shape, (columns, blocks))
        return TensorType.of(F32, (*x.shape[:-1], columns))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        x, codes, scales, zero_points = operands
        bits, column = self.bits.data, at[-1]
        steps = (*codes.shape[1:], 8 // bits)

        def term(k: Shape) -> Scalar:
            block, byte, field = k
            code = codes[column, block, byte].cast(I32)
            if bits < 8:
                code = apply("and", apply("shr", code, index_value(field * bits, I32)), 2**bits - 1)
            zero, scale = (
                y.broadcast((column, block), codes.shape[:2]) for y in (zero_points, scales)
            )
            centred = code.cast(F32) - zero if zero.dtype == F32 else code - zero.cast(I32)
            return x[(*at[:-1], index.linearize(k, steps))] * (centred.cast(F32) * scale)

        return reduce("add", ["group", "byte", "field"], steps, term)


@irdl_op_definition
class BlockMatmulOp(TensorOp):
    """Bytes times weights of `bits` bits, summed in integers within each block and then scaled.

    `input` ends in blocks and their elements; `input_scales` and `input_sums` have one number for
    each block. The weights are as in `packed_matmul`, but for the order within a word of 4 bytes:
    field `f` of byte `j` is weight `4 * f + j`. One mask thus gives four neighbouring weights.

    A block's sum is corrected by `zero_point * input_sum`, in the type of the sums. Weights of
    8 bits have the sign of their type, and their input may have been widened to i16.

    Scales and zero points of rank 3 have their blocks grouped into superblocks. `high_bits` are
    one word for each block, laid out as the codes are, and extend weights of 4 bits to 5 or 6.
    """

    name = "nn.block_matmul"
    input = operand_def(TensorType)
    input_scales = operand_def(TensorType)
    input_sums = operand_def(TensorType)
    codes = operand_def(TensorType)
    scales = operand_def(TensorType)
    zero_points = operand_def(TensorType)
    high_bits = opt_operand_def(TensorType)
    bits = prop_def(Int)
    scaled_zeros = prop_def(Flag, default_value=Flag(False))
    """Whether the zero points have been multiplied by their scales."""

    def axis_names(self) -> list[str]:
        return [*super().axis_names()[:-1], "n"]

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, x_scales, x_sums, codes, scales, zero_points, *high_bits = operands
        bits = self.bits.data
        require.that(bits in (2, 4, 8), f"a weight has 2, 4 or 8 bits, not {bits}")
        is_input = x.dtype == I8 or (x.dtype == I16 and bits == 8)
        require.that(is_input and codes.dtype in (I8, U8), "it multiplies bytes")
        require.that(x_scales.dtype == scales.dtype == F32, "it scales in f32")
        require.that(x_sums.dtype in (I32, F32), "the input's sums must be i32 or f32")
        is_zero_point = zero_points.dtype in (U8, x_sums.dtype)
        require.that(is_zero_point, "the zero points must be ui8, or of the sums' type")
        require.that(len(codes.shape) == 3 and len(x.shape) >= 2, "both must come in blocks")
        columns, blocks, length = codes.shape
        message = f"the weights {listed(codes.shape)} do not suit the input {listed(x.shape)}"
        require.equal(length % WORD, 0, "a block must be whole words")
        require.equal(x.shape[-2], blocks, message)
        require.equal(x.shape[-1], length * (8 // bits), message)
        for parameter in (x_scales, x_sums):
            require.broadcasts_to(parameter.shape, x.shape[:-1])
        groups = _groups(codes.shape, scales.shape)
        require.equal(index.product(groups), blocks, "the superblocks must hold all the blocks")
        for parameter in (scales, zero_points):
            by = groups if len(parameter.shape) == 3 else (blocks,)
            require.broadcasts_to(parameter.shape, (columns, *by))
        require.that(x_sums.dtype == F32 or not self.scaled_zeros.data, "scaled zeros take f32")
        for high in high_bits:
            fits = bits == 4 and length in (8, 16) and high.shape == (columns, blocks, WORD)
            require.that(fits and high.dtype == codes.dtype, "the high bits must fill one word")
        return TensorType.of(F32, (*x.shape[:-2], columns))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        x, x_scales, x_sums, codes, scales, zero_points, *high_bits = operands
        (*row, column), groups = at, _groups(codes.shape, scales.shape)
        scales_by_block = scales.shape[-1:] not in ((), (1,)) or len(groups) > 1
        scales_by_block |= self.scaled_zeros.data

        def of_weights(parameter: Source, k: Shape) -> Scalar:
            if len(parameter.shape) == 3:
                return parameter.broadcast((column, *k), (codes.shape[0], *groups))
            return parameter.broadcast((column, index.linearize(k, groups)), codes.shape[:2])

        def scaled_sum(k: Shape) -> Scalar:
            block, zero_point = index.linearize(k, groups), of_weights(zero_points, k)
            x_scale, x_sum = (y.broadcast((*row, block), x.shape[:-1]) for y in (x_scales, x_sums))
            total = self._block_sum(x, [codes, *high_bits], at, block).cast(x_sum.dtype)
            if self.scaled_zeros.data:
                return _corrected(total * of_weights(scales, k), zero_point, x_sum) * x_scale
            total = _corrected(total, zero_point, x_sum).cast(F32)
            return total * (x_scale * of_weights(scales, k) if scales_by_block else x_scale)

        total = reduce("add", ["superblock", "group"][-len(groups) :], groups, scaled_sum)
        return total if scales_by_block else total * of_weights(scales, (0,))

    def _block_sum(self, x: Source, parts: Sequence[Source], at: Shape, block: Index) -> Scalar:
        bits, (*row, column), (codes, *high_bits) = self.bits.data, at, parts
        steps = (codes.shape[2] // WORD, 8 // bits, WORD)

        def byte_term(within: Shape) -> Scalar:
            return x[(*row, block, *within)].cast(I32) * codes[(column, block, *within)].cast(I32)

        def field_term(within: Shape) -> Scalar:
            word, field, byte = within
            weight = _field(codes[column, block, WORD * word + byte], field, bits)
            for high in high_bits:
                width = 8 // index.static_size(steps[0] * steps[1])
                upper = _field(high[column, block, byte], word * steps[1] + field, width)
                weight = apply("or", weight, apply("shl", upper, bits))
            return x[(*row, block, index.linearize(within, steps))].cast(I32) * weight.cast(I32)

        if bits == 8:
            return reduce("add", ["k"], codes.shape[2:], byte_term)
        return reduce("add", ["words", "field", "word"], steps, field_term)


def _groups(codes: Shape, scales: Shape) -> Shape:
    """Gives the number of blocks, or of superblocks and of the blocks in each."""
    return scales[1:] if len(scales) == 3 else codes[1:2]


def _field(byte: Scalar, number: Index, bits: int) -> Scalar:
    return apply("and", apply("shr", byte, index_value(number * bits, byte.dtype)), 2**bits - 1)


def _corrected(total: Scalar, zero_point: Scalar, x_sum: Scalar) -> Scalar:
    """Takes a zero point's share off a sum. In integers, a 0 or a 1 needs no multiplication."""
    if x_sum.dtype == I32 and isinstance(zero_point, Literal) and zero_point.value in (0, 1):
        return total - x_sum if zero_point.value else total
    if x_sum.dtype == F32:
        return apply("fma", apply("neg", zero_point.cast(F32)), x_sum, total)
    return total - zero_point.cast(I32) * x_sum
