"""Ops that make a tensor larger by repeating its own elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from nnopt.dialects import index
from nnopt.dialects.formula import Scalar, Source, Write, fresh_axes
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType, type_of
from nnopt.dialects.nn.movement import replaced
from nnopt.dialects.parameters import Dims, Ints, Word

Border = Literal["edge", "wrap", "reflect", "symmetric"]
"""How an axis goes on past its ends. The names are those of NumPy's `pad`."""


@irdl_op_definition
class ExtendOp(TensorOp):
    """Pad the input with its own elements. `pads` is as in `nn.pad`, but none is negative."""

    name = "nn.extend"
    input = operand_def(TensorType)
    pads = prop_def(Dims)
    border = prop_def(Word)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        pads, rank, borders = self.pads.data, len(x.shape), get_args(Border)
        require.that(len(pads) == 2 * rank, f"a tensor of rank {rank} needs {2 * rank} pads")
        require.that(self.border.data in borders, f"the border must be one of {', '.join(borders)}")
        for pad in pads:
            require.at_most(0, pad, "a pad cannot be negative")
        growths = [pads[axis] + pads[rank + axis] for axis in range(rank)]
        for growth, size in zip(growths, x.shape, strict=True):
            require.at_most(index.minimum(growth, 1), size, "an empty axis has nothing to repeat")
        return TensorType.of(x.dtype, [a + b for a, b in zip(x.shape, growths, strict=True)])

    @property
    def padded_axes(self) -> list[int]:
        pads, rank = self.pads.data, len(self.type.shape)
        return [axis for axis in range(rank) if (pads[axis], pads[rank + axis]) != (0, 0)]

    def source_position(self, axis: int, position: Index) -> Index:
        """Where on an axis of the input a position of the result comes from."""
        length, border = type_of(self.input).shape[axis], self.border.data
        position -= self.pads.data[axis]
        if border == "edge":
            return index.maximum(index.minimum(position, length - 1), 0)
        if border == "wrap":
            return position % index.maximum(length, 1)
        last = 2 * length - (2 if border == "reflect" else 1)
        phase = position % index.maximum(last if border == "reflect" else last + 1, 1)
        return index.minimum(phase, last - phase)

    def writes(self, operands: Sequence[Source], axis_names: Sequence[str]) -> list[Write]:
        """The last padded axis is cut in three, so that its middle is a plain copy."""
        (x,), shape, padded = operands, self.type.shape, self.padded_axes
        if not padded:
            axes, at = fresh_axes(axis_names, shape)
            return [Write(axes, at, x[at])]
        cut = padded[-1]
        before, after = self.pads.data[cut], self.pads.data[len(shape) + cut]

        def piece(start: Index, size: Index, is_middle: bool = False) -> Write:
            axes, within = fresh_axes(axis_names, replaced(shape, cut, size))
            at, source = replaced(within, cut, start + within[cut]), list(within)
            for axis in padded[:-1] if is_middle else padded:
                source[axis] = self.source_position(axis, at[axis])
            return Write(axes, at, x[source])

        length = x.shape[cut]
        pieces = piece(0, before), piece(before, length, True), piece(before + length, after)
        return [write for write in pieces if 0 not in write.axes.values()]


@irdl_op_definition
class RepeatOp(TensorOp):
    """Repeat each element `counts` times along each axis, as NumPy's `repeat` does."""

    name = "nn.repeat"
    input = operand_def(TensorType)
    counts = prop_def(Ints)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,), counts = operands, self.counts.data
        require.that(len(counts) == len(x.shape), "there must be one count for each axis")
        require.that(all(count > 0 for count in counts), "the counts must be positive")
        return TensorType.of(x.dtype, [a * b for a, b in zip(x.shape, counts, strict=True)])

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        return operands[0][[a // b for a, b in zip(at, self.counts.data, strict=True)]]
