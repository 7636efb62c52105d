"""Ops that build their result step by step, each step seeing the ones before it."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64
from nnopt.dialects.formula import Checked, Earlier, Source, Write, apply, fresh_axes
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.nn.movement import replaced
from nnopt.dialects.parameters import Flag, Int, Word
from nnopt.dialects.primitives import PRIMITIVES, REDUCTIONS
from nnopt.dialects.syntax import listed


@irdl_op_definition
class ScatterOp(TensorOp):
    """The input, with `updates[i]` put into or combined with slice `positions[i]` of axis 0."""

    name = "nn.scatter"
    input = operand_def(TensorType)
    positions = operand_def(TensorType)
    updates = operand_def(TensorType)
    combine = prop_def(Word, default_value=Word("replace"))
    commutes = prop_def(Flag, default_value=Flag(False))
    """Promises that the positions differ, or that updates which replace one slice are equal."""
    parallel = prop_def(Flag, default_value=Flag(False))
    """Whether to make use of that promise. On a CPU, threads would fight over cache lines."""

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, positions, updates = operands
        require.axis(0, len(x.shape))
        require.that(positions.dtype.kind == "i", "the indices must be signed integers")
        wanted = (*positions.shape, *x.shape[1:])
        message = f"the updates must have the shape {listed(wanted)}, not {listed(updates.shape)}"
        require.that(len(wanted) == len(updates.shape), message)
        for a, b in zip(wanted, updates.shape, strict=True):
            require.equal(a, b, message)
        require.at_most(index.minimum(positions.size, 1), x.shape[0], "the axis is empty")
        dtype = require.same_dtype(x, updates)
        if self.combine.data != "replace":
            _check_combiner(require, self.combine.data, x)
        require.that(self.commutes.data or not self.parallel.data, "parallel updates must commute")
        return TensorType.of(dtype, x.shape)

    def tied_operand(self) -> SSAValue:
        return self.input

    def writes(self, operands: Sequence[Source], axis_names: Sequence[str]) -> list[Write]:
        x, positions, updates = operands
        all_axes, everywhere = fresh_axes(axis_names, x.shape)
        axes, at = fresh_axes([f"u{axis}" for axis in range(len(updates.shape))], updates.shape)
        which, within = at[: len(positions.shape)], at[len(positions.shape) :]
        target = (Checked(I64, positions[which].cast(I64), x.shape[0]), *within)
        value, ordered = updates[at], index.variables(*which)
        if self.combine.data != "replace":
            before = Earlier(x.dtype, self.result, x.shape, target, ordered=ordered)
            value = apply(self.combine.data, before, value)
        ordered = frozenset() if self.parallel.data else ordered
        return [Write(all_axes, everywhere, x[everywhere]), Write(axes, target, value, ordered)]


@irdl_op_definition
class CumulativeOp(TensorOp):
    """Each element combined with all those before it on an axis."""

    name = "nn.cumulative"
    input = operand_def(TensorType)
    combine = prop_def(Word)
    axis = prop_def(Int)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        require.axis(self.axis.data, len(operands[0].shape))
        _check_combiner(require, self.combine.data, operands[0])
        return operands[0]

    def writes(self, operands: Sequence[Source], axis_names: Sequence[str]) -> list[Write]:
        (x,), axis = operands, self.axis.data
        starts = index.minimum(x.shape[axis], 1)
        first_axes, first = fresh_axes(axis_names, replaced(x.shape, axis, starts))
        axes, behind = fresh_axes(axis_names, replaced(x.shape, axis, x.shape[axis] - starts))
        at, ordered = replaced(behind, axis, behind[axis] + 1), index.variables(behind[axis])
        before = Earlier(x.dtype, self.result, x.shape, behind, ordered=ordered)
        rest = Write(axes, at, apply(self.combine.data, before, x[at]), ordered)
        return [Write(first_axes, first, x[first]), rest]


def _check_combiner(require: Requirements, name: str, x: TensorType) -> None:
    require.that(name in REDUCTIONS, f"elements combine with one of {', '.join(REDUCTIONS)}")
    PRIMITIVES[name].result_dtype([x.dtype, x.dtype])
