"""Preparing a product for a scaled `Microkernel`, whose sums are 256 times too large and biased.

The epilogue adds a constant to each filter's sum anyway, and mostly shifts it left first. So the
bias goes into that constant and the scale into that shift, and undoing them takes no instruction.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.blob import Blob
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32, I64, Array, highest, lowest
from nnopt.dialects.index import Index
from nnopt.dialects.microkernels import PAIR_BIAS, SCALE_BITS, STEP
from nnopt.lowering.schedules.primitives.core import ScheduleState
from nnopt.lowering.schedules.primitives.editing import left_shifted, sole_user
from nnopt.lowering.schedules.primitives.packing import Packing


@dataclass(frozen=True)
class ScaledSums:
    """Describes the epilogue `(sums << left) + table[column]`, for weights that may be scaled."""

    shifted: SSAValue
    left: int
    table: int
    """This is the table's place among the kernel's arguments."""
    corrected: Mapping[Blob, Blob]

    @staticmethod
    def of(
        state: ScheduleState, total: loop.ReduceOp, x: loop.LoadOp, w: loop.LoadOp, column: str
    ) -> ScaledSums | None:
        """Returns None unless the results are sure to stay the same."""
        summed = [axis for axis in total.axes.data if axis.extent != 1]
        if loop.dtype_of(x.result) != I8 or not summed or summed[-1].extent % STEP != 0:
            return None
        is_padded_within = any(
            p.padded and summed[-1].name in index.variables(p.index or 0) for p in x.at.data
        )
        axes = (column, *total.names)
        if is_padded_within or not index.variables(w.offset) <= {*axes}:
            return None
        shifted, left = left_shifted(total.result)
        if (load := _added_load(shifted)) is None or load.offset != index.variable(column):
            return None
        table, weights = (_constant_argument(state, y) for y in (load, w))
        if table is None or weights is None or loop.dtype_of(w.result) != I8:
            return None
        shape = tuple(index.static_size(state.largest_extent(name)) for name in axes)
        filters = Packing(w.offset, axes, shape)
        corrected: dict[Blob, Blob] = {}
        for old, blob in zip(state.constants[table], state.constants[weights], strict=True):
            rows = filters.apply(blob).array.reshape(shape[0], -1)
            excess = _excess(rows, left)
            if excess is None or old.array.size != len(rows):
                return None
            new = (old.array - excess.reshape(old.shape)).astype(I32)  # It may wrap, as sums do.
            known = corrected.setdefault(old, Blob.of(new, f"{old.name}.scaled"))
            if not np.array_equal(known.array, new):
                return None
        return ScaledSums(shifted, left, table, corrected)

    def undo(self, state: ScheduleState, sums: SSAValue) -> None:
        """Makes the epilogue expect `sums` to be scaled."""
        (addition,) = (use.operation for use in self.shifted.uses)
        count = loop.LiteralOp.of(abs(self.left - SCALE_BITS), I32)
        function = "shl" if self.left >= SCALE_BITS else "shr"
        shift = loop.ComputeOp.of(function, [sums, count.result], I32)
        Rewriter.insert_op([count, shift], InsertPoint.before(addition))
        addition.operands[addition.operands.index(self.shifted)] = shift.result
        state.packings[self.table] = _Replacement(self.corrected)


def _excess(filters: Array, left: int) -> Array | None:
    """Gives what the bias adds to each filter's shifted sum.

    A left shift drops the bits that a scaled sum loses. Before a right shift, none may be lost.
    """
    if filters.min() == lowest(I8):  # A halfword could not borrow from it.
        return None
    bias: Array = PAIR_BIAS * filters[:, 1::2].sum(1, I64)
    if left >= SCALE_BITS:
        return bias << left - SCALE_BITS
    largest = (np.abs(filters).sum(1, I64) * -int(lowest(I8)) << SCALE_BITS) + np.abs(bias)
    return bias >> SCALE_BITS - left if largest.max() <= highest(I32) else None


def _added_load(value: SSAValue) -> loop.LoadOp | None:
    addition = sole_user(value, "add")
    loads = (x.owner for x in (addition.args if addition else ()) if x.has_one_use())
    return next((op for op in loads if isinstance(op, loop.LoadOp)), None)


def _constant_argument(state: ScheduleState, load: loop.LoadOp) -> int | None:
    if load.buffer not in state.kernel.args or not load.buffer.has_one_use():
        return None
    argument = state.kernel.args.index(load.buffer)
    is_plain = not (load.lookups or load.is_padded or argument in state.packings)
    return argument if is_plain and argument in state.constants else None


@dataclass(frozen=True)
class _Replacement:
    blobs: Mapping[Blob, Blob]

    def apply(self, blob: Blob) -> Blob:
        return self.blobs[blob]


@dataclass(frozen=True)
class InHalfwords:
    """Packs weights, and then joins each pair `u, v` along the last axis as `256 * u + v`."""

    packing: Packing

    def apply(self, blob: Blob) -> Blob:
        packed = self.packing.apply(blob)
        wide = packed.array.astype(I16)
        return Blob.of((wide[..., ::2] << SCALE_BITS) + wide[..., 1::2], packed.name)


def scaled_input(a: SSAValue, b: SSAValue, byte: Index) -> list[Operation]:
    """Builds the input that a scaled microkernel multiplies at `byte`, from its pair of bytes."""
    first, second = (loop.ComputeOp.of("cast", [x], I16) for x in (a, b))
    bits, bias = loop.LiteralOp.of(SCALE_BITS, I16), loop.LiteralOp.of(PAIR_BIAS, I16)
    high = loop.ComputeOp.of("shl", [second.result, bits.result], I16)
    less = loop.ComputeOp.of("sub", [high.result, first.result], I16)
    mixed = loop.ComputeOp.of("add", [less.result, bias.result], I16)
    chosen = loop.ChooseOp.of(byte % 2, [first.result, mixed.result])
    return [first, second, bits, bias, high, less, mixed, chosen]


def scaled_weight(halfword: SSAValue, byte: Index) -> list[Operation]:
    """Builds the weight for `byte`: first the whole halfword, and then its low byte."""
    low = loop.ComputeOp.of("cast", [halfword], I8)
    wide = loop.ComputeOp.of("cast", [low.result], I16)
    return [low, wide, loop.ChooseOp.of(byte % 2, [halfword, wide.result])]
