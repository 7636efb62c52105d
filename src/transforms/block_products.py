"""Multiplying in integers where both the input and the packed weights are quantized by blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.dots import I8, I16, WORD, Dot
from nnopt.dialects.dtypes import F32, I32, U8, Array
from nnopt.dialects.nn.builder import Tensor, add, build, constant
from nnopt.dialects.nn.decompositions.integer_products import SIGN_BIT, integer_matmul
from nnopt.dialects.nn.known_values import constant_name, constant_value
from nnopt.transforms.block_storage import (
    BlockValues,
    Fields,
    Lookup,
    fit_two_parts,
    short_products,
)
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import Rewrite, rewrite

LONGEST_BLOCK = 1 << 16
"""So many products of two bytes cannot overflow an i32."""


_SCALAR_PRODUCT = Dot("mul", I8, I8, I32, 1)
"""A core with no vectors needs no dot instruction to gain, least of all if it has no FPU."""


Restore = Callable[[Lookup], Tensor]
"""Computes rows of a constant from the same rows of the constants that have replaced it."""


class MovedTables:
    """Tied embeddings: lookups in a product's weights follow them into their new form.

    The model would otherwise hold both forms. A lookup converts back just the rows that it reads.
    """

    def __init__(self) -> None:
        self._moved: dict[Blob, Restore] = {}

    def note(self, old: SSAValue, restore: Restore) -> None:
        is_table = any(isinstance(use.operation, nn.GatherOp) for use in old.uses)
        if is_table and (blob := nn.constant_blob(old)):
            self._moved[blob] = restore

    def follow(self, op: nn.GatherOp) -> Tensor | None:
        table = nn.constant_blob(op.input)
        if table is None or table not in self._moved or op.axis.data != 0:
            return None

        def look_up(new: Tensor) -> Tensor:
            blob = nn.constant_blob(new.value)
            assert blob is not None  # The product's own op may come later in the graph.
            return add(nn.ConstantOp.holding(blob))[0].take(Tensor(op.positions))

        return self._moved[table](look_up)


def multiply_blocks(instructions: Sequence[Dot], tables: MovedTables) -> Rewrite:
    """packed_matmul(dequantize(q), w)  ->  block_matmul(q, w), if one scale serves a block of q.

    The two may have blocks of different lengths. Integers are then summed for as long as neither
    changes its scale. Where that is a whole row of 8-bit weights, the product is a plain one.
    """

    def multiply(op: nn.PackedMatmulOp) -> Tensor | None:
        x, w, dot = _Input.of(op), _Weights.of(op), _best_dot(instructions, op.bits.data)
        if x is None or w is None or dot is None:
            return None
        length = math.gcd(x.length, w.length)
        if length > LONGEST_BLOCK:
            return None
        if w.bits == 8 and length == w.depth and w.zero_points.dtype == U8:
            return _row_product(x, w)
        if length * w.bits % (8 * WORD):
            return None
        blocks, of_fields = w.in_blocks_of(length), _best_dot(instructions, 4)
        if w.bits == 8 and of_fields and fit_two_parts(blocks.codes):
            dot, blocks = of_fields, replace(blocks, has_two_parts=True)
        product, restores = _block_product(x.in_blocks_of(length), blocks, dot)
        stored = blocks.codes, blocks.scales, blocks.zero_points
        for old, values, restore in zip(op.operands[1:], stored, restores, strict=True):
            if restore is not None and nn.type_of(old).shape == values.shape:
                tables.note(old, restore)
        return product

    return Rewrite(multiply, (nn.PackedMatmulOp,))


@rewrite
def compare_magnitudes_as_integers(op: nn.ReduceOp) -> Tensor | None:
    """max(abs(x)) takes the largest of the bits, which are ordered as the magnitudes are.

    NaN lies above infinity, so it is kept. For floats, keeping it triples the instructions.
    """
    source, shape = producer(op.input, nn.AbsOp), nn.type_of(op.input).shape
    if source is None or op.kind.data != "max" or op.type.dtype != F32:
        return None
    if not all(index.at_most(1, shape[axis]) for axis in op.axes.data):
        return None  # The maximum of no floats is minus infinity.
    magnitudes = Tensor(source.input).bitcast(I32) & 0x7FFFFFFF
    return magnitudes.reduce("max", op.axes.data).bitcast(F32)


def _best_dot(instructions: Sequence[Dot], bits: int) -> Dot | None:
    """A field of a few bits is small enough for any instruction, but a byte may saturate."""
    if not instructions:
        return _SCALAR_PRODUCT
    if bits < 8:
        return next((x for x in instructions if x.depth == WORD), None)
    return next((x for x in instructions if x.depth > 1 and not x.saturates), None)


@dataclass(frozen=True)
class _Input:
    values: Tensor
    """These bytes end in the blocks of a row and their elements."""
    scales: Tensor

    @staticmethod
    def of(op: nn.PackedMatmulOp) -> _Input | None:
        view = producer(op.input, nn.ReshapeOp)
        source = producer(view.input if view else op.input, nn.DequantizeOp)
        if source is None or source.zero_point is not None:
            return None
        q, scales, (*rows, depth) = (
            Tensor(source.input),
            Tensor(source.scale),
            Tensor(op.input).shape,
        )
        if q.dtype != I8 or q.rank == 0 or scales.shape != (*q.shape[:-1], 1):
            return None
        length = q.shape[-1]
        if (
            not isinstance(length, int)
            or not isinstance(depth, int)
            or not length
            or depth % length
        ):
            return None
        blocks = (*rows, depth // length)
        return _Input(q.reshape([*blocks, length]), scales.reshape(blocks))

    @property
    def length(self) -> int:
        return index.static_size(self.values.shape[-1])

    def in_blocks_of(self, length: int) -> _Input:
        if length == self.length:
            return self
        (*rows, count), parts = self.scales.shape, self.length // length
        scales = self.scales.unsqueeze([-1]).broadcast([*rows, count, parts])
        blocks = (*rows, count * parts)
        return _Input(self.values.reshape([*blocks, length]), scales.reshape(blocks))


@dataclass(frozen=True)
class _Weights:
    """Each parameter has an axis for columns and one for blocks, of size 1 if it does not vary."""

    codes: Array
    scales: Array
    zero_points: Array
    bits: int
    name: str
    has_two_parts: bool = False
    """Whether its bytes are to be stored as fields of 4 bits and their high bits."""

    @staticmethod
    def of(op: nn.PackedMatmulOp) -> _Weights | None:
        codes, scales, zero_points = map(constant_value, op.operands[1:])
        if codes is None or scales is None or zero_points is None or codes.size == 0:
            return None
        scales, zero_points = map(_without_repeats, (scales, zero_points))
        if scales.shape[1] == zero_points.shape[1] == 1:
            codes = codes.reshape(len(codes), 1, -1)
        return _Weights(codes, scales, zero_points, op.bits.data, constant_name(op.codes))

    @property
    def length(self) -> int:
        return int(self.codes.shape[2]) * 8 // self.bits

    @property
    def depth(self) -> int:
        return int(self.codes.shape[1]) * self.length

    def in_blocks_of(self, length: int) -> _Weights:
        parts = self.length // length
        scales, zero_points = (
            x.repeat(parts, 1) if x.shape[1] > 1 and parts > 1 else x
            for x in (self.scales, self.zero_points)
        )
        codes = self.codes.reshape(len(self.codes), self.depth // length, -1)
        return replace(self, codes=codes, scales=scales, zero_points=zero_points)

    def constant(self, values: Array, role: str) -> Tensor:
        single = values.size == 1
        return constant(values.reshape(()) if single else values, name=f"{self.name}.{role}")


def _without_repeats(parameter: Array) -> Array:
    parameter = np.atleast_2d(parameter)
    by_column = parameter[:, :1].copy() if (parameter == parameter[:, :1]).all() else parameter
    is_single = by_column.shape[1] == 1 and (by_column == by_column[0]).all()
    return by_column[:1] if is_single else by_column


def _row_product(x: _Input, w: _Weights) -> Tensor:
    matrix = constant(w.codes[:, 0].T, name=w.name)
    zero_points = w.constant(w.zero_points[:, 0], "zeros")
    sums = integer_matmul(x.values.squeeze([-2]), None, matrix, zero_points)
    return sums.cast(F32) * x.scales * w.constant(w.scales[:, 0], "scales")


def _block_product(x: _Input, w: _Weights, dot: Dot) -> tuple[Tensor, list[Restore | None]]:
    """The input is the instruction's signed operand, so the weights take its other type.

    It also gives the way back to each of the weights' three parts.
    """
    dtype, zero_points = U8 if dot.input == U8 else I8, w.zero_points
    if w.has_two_parts:
        fields = Fields.in_two_parts(w.codes, dtype, w.name)
    else:
        fields = Fields.of(w.codes, w.bits, dtype, w.name)
    if has_moved := fields.bits == 8 and dtype == I8:
        zero_points = zero_points.astype(F32) - SIGN_BIT
    scales = BlockValues.narrowed(w.scales, w.length, f"{w.name}.scales")
    scales = scales or BlockValues(w.constant(w.scales, "scales"))
    offsets = None if has_moved else _offsets(w, scales)
    sums = x.values.cast(I32).reduce("sum", [-1]).reshape(x.scales.shape)
    if zero_points.size > 1 or w.zero_points.dtype == F32:
        sums = sums.cast(F32)
    elif shared := int(zero_points.item()):
        # The one zero point is multiplied in once for each block, and not again for each column.
        sums, zero_points = sums * shared, np.ones((), U8)
    else:
        sums, zero_points = constant(0, I32), np.zeros((), U8)
    zeros = w.constant(zero_points, "zeros") if offsets is None else offsets.operand()
    product = build(
        nn.BlockMatmulOp,
        x.values.cast(I16) if dot.input == I16 else x.values,
        x.scales,
        sums,
        fields.codes,
        scales.operand(),
        zeros,
        *filter(None, [fields.high_bits]),
        bits=fields.bits,
        scaled_zeros=offsets is not None,
    )

    def plain_zeros(look_up: Lookup) -> Tensor:
        if offsets is None:
            return look_up(zeros)
        return offsets.plain_rows(look_up) / scales.plain_rows(look_up)

    is_table = w.scales.size > 1, zero_points.size > 1 and not has_moved
    restores = zip((scales.plain_rows, plain_zeros), is_table, strict=True)
    return product, [fields.plain_rows, *(x if wanted else None for x, wanted in restores)]


def _offsets(w: _Weights, scales: BlockValues) -> BlockValues | None:
    """Returns zero points times their scales, if those take less memory than the zero points."""
    if w.zero_points.dtype != F32 or w.zero_points.shape != w.scales.shape or not w.scales.all():
        return None
    products = short_products(w.zero_points, w.scales)
    found = (
        None if products is None else BlockValues.narrowed(products, w.length, f"{w.name}.zeros")
    )
    return found if found and found.stored.shape == scales.stored.shape else None
