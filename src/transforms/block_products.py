"""Multiplying in integers where both the input and the packed weights are quantized by blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.dots import I8, I16, WORD, Dot
from nnopt.dialects.dtypes import F32, I32, U8, Array
from nnopt.dialects.nn.builder import Tensor, add, build, constant
from nnopt.dialects.nn.decompositions.integer_products import SIGN_BIT, integer_matmul
from nnopt.dialects.nn.known_values import constant_name, constant_value
from nnopt.dialects.nn.narrow_weights import MANY_WEIGHTS
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import Rewrite, rewrite
from nnopt.transforms.shrink_weights import exactly_f16

LONGEST_BLOCK = 1 << 16
"""So many products of two bytes cannot overflow an i32."""

BAND_BYTES = 1 << 17
"""This many bytes of weights are reordered at a time, so that the steps stay in cache."""


_SCALAR_PRODUCT = Dot("mul", I8, I8, I32, 1)
"""A core with no vectors needs no dot instruction to gain, least of all if it has no FPU."""


class MovedTables:
    """Tied embeddings: lookups in a product's weights follow them into their new form.

    The model would otherwise hold both forms. A lookup converts back just the rows that it reads.
    """

    def __init__(self) -> None:
        self._moved: dict[Blob, tuple[Blob, Callable[[Tensor], Tensor]]] = {}

    def note(self, old: SSAValue, new: Tensor, restore: Callable[[Tensor], Tensor]) -> None:
        """`restore` undoes the conversion on any rows of `new`."""
        before, after = nn.constant_blob(old), nn.constant_blob(new.value)
        is_table = any(isinstance(use.operation, nn.GatherOp) for use in old.uses)
        if before and after and is_table and before.shape == after.shape:
            self._moved[before] = after, restore

    def follow(self, op: nn.GatherOp) -> Tensor | None:
        table = nn.constant_blob(op.input)
        if table is None or table not in self._moved or op.axis.data != 0:
            return None
        blob, restore = self._moved[table]
        return restore(add(nn.ConstantOp.holding(blob))[0].take(Tensor(op.positions)))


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
        product = _block_product(x.in_blocks_of(length), w.in_blocks_of(length), dot)
        codes, scales, zero_points = map(Tensor, product.operands[3:])
        tables.note(op.codes, codes, partial(_in_plain_order, bits=w.bits))
        tables.note(op.scales, scales, lambda rows: rows.cast(F32))
        if w.bits < 8 or dot.input == U8:  # Otherwise they have moved with the weights' sign.
            tables.note(op.zero_points, zero_points, lambda rows: rows)
        return Tensor(product.result)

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


def _block_product(x: _Input, w: _Weights, dot: Dot) -> nn.BlockMatmulOp:
    """The input is the instruction's signed operand, so the weights take its other type."""
    codes, zero_points = w.codes, w.zero_points
    if w.bits < 8:  # A field is too small for its sign to matter.
        codes = _across_words(codes, w.bits).view(dot.input)
    elif dot.input != U8:
        codes = (codes ^ SIGN_BIT).view(I8)
        zero_points = zero_points.astype(F32) - SIGN_BIT
    sums = x.values.cast(I32).reduce("sum", [-1]).reshape(x.scales.shape)
    if zero_points.size > 1 or w.zero_points.dtype == F32:
        sums = sums.cast(F32)
    elif shared := int(zero_points.item()):
        # The one zero point is multiplied in once for each block, and not again for each column.
        sums, zero_points = sums * shared, np.ones((), U8)
    else:
        sums, zero_points = constant(0, I32), np.zeros((), U8)
    product = build(
        nn.BlockMatmulOp,
        x.values.cast(I16) if dot.input == I16 else x.values,
        x.scales,
        sums,
        constant(codes, name=w.name),
        w.constant(_narrowed(w.scales), "scales"),
        w.constant(zero_points, "zeros"),
        bits=w.bits,
    ).producer
    assert isinstance(product, nn.BlockMatmulOp)
    return product


def _narrowed(scales: Array) -> Array:
    """Keep scales by blocks in float16 if that is exact. A product of one row waits for memory."""
    if scales.shape[1] == 1 or scales.size < MANY_WEIGHTS:
        return scales
    halves = exactly_f16(scales)
    return scales if halves is None else halves


def _across_words(codes: Array, bits: int) -> Array:
    """Reorders the weights of each word, so that neighbours lie in one field of its four bytes."""
    fields = 8 // bits
    words = np.ascontiguousarray(codes).view("<u4")
    moved = np.zeros_like(words)
    for start in range(0, len(words), band := max(BAND_BYTES // codes[0].nbytes, 1)):
        source, target = words[start : start + band], moved[start : start + band]
        for weight in range(WORD * fields):
            field, byte = divmod(weight, WORD)
            target |= (source >> weight * bits & 2**bits - 1) << 8 * byte + field * bits
    return moved.view(U8)


def _in_plain_order(codes: Tensor, bits: int) -> Tensor:
    """Turn weights of `block_matmul` back into those of `packed_matmul`, as the model runs."""
    if bits == 8:
        return codes if codes.dtype == U8 else codes.bitcast(U8) ^ SIGN_BIT
    *lead, length = codes.shape
    shifts = constant(np.arange(0, 8, bits), U8)
    words = codes.bitcast(U8).reshape([*lead, length // WORD, 1, WORD])
    fields: Tensor = (words >> shifts.along(0, 2)) & (2**bits - 1)
    by_byte = fields.reshape([*lead, length, 8 // bits]) << shifts
    return by_byte.reduce("sum", [-1]).reshape(codes.shape)
