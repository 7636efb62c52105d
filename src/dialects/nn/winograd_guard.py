"""The run-time check that tells whether an image is safe for Winograd's float convolution.

The transforms mix all the inputs of a tile, so each result's rounding error follows the largest
of them, and one NaN spoils them all. That is harmless if the tile's inputs are finite and no part
of it is far larger than the 3x3 window of any one result.

To check this cheaply, the padded image is cut into blocks of 2 cells along each axis. A tile is a
whole number of blocks and every window contains one, so the least energy among a tile's blocks is a
lower bound for each of its windows. Energy is the measure because rounding errors add as squares.

Energy alone would let one large value, or one channel, vouch for a block, though a filter may
happen to give it next to no weight. So the least is taken of a floor that no one channel can raise.
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC
from collections.abc import Sequence

from xdsl.ir import Operation
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL
from nnopt.dialects.formula import Scalar, Source, apply, reduce
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.nn.control import IfOp
from nnopt.dialects.nn.fused import FusedOp
from nnopt.dialects.parameters import Dims, Int, Real
from nnopt.dialects.syntax import listed

BLOCK = 2
"""The number of cells in a block, along each axis."""


class BlockOp(TensorOp, ABC):
    """Measures x * scale over the channels and cells of each block of a channels-last image.

    The first block begins `starts` cells before the image, and there are `counts` of them along
    each axis. A cell outside the image stands for the nearest one inside.
    """

    input = operand_def(TensorType)
    scales = operand_def(TensorType)
    starts = prop_def(Dims)
    counts = prop_def(Dims)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (*_, x, scales), starts, counts = operands, self.starts.data, self.counts.data
        message = f"{listed(x.shape)} needs a start and a count for each of one or two spatial axes"
        require.that(len(x.shape) - 2 == len(starts) == len(counts) in (1, 2), message)
        require.that(scales.shape == x.shape[-1:], "it takes one scale for each channel")
        require.computable(*starts)
        for size in x.shape[1:-1]:
            require.at_most(1, size, f"the image {listed(x.shape)} is empty")
        return TensorType.of(require.same_dtype(x, scales, kinds="f"), [x.shape[0], *counts])

    def axis_names(self) -> list[str]:
        return ["n", *"hw"[-len(self.counts.data) :]]

    def cells(self, x: Source, at: Shape, channel: Shape) -> list[Scalar]:
        def cell(axis: int, step: Index) -> Index:
            position = BLOCK * at[1 + axis] + step - self.starts.data[axis]
            return index.minimum(index.maximum(position, 0), x.shape[1 + axis] - 1)

        block = itertools.product(range(BLOCK), repeat=len(at) - 1)
        return [x[(at[0], *itertools.starmap(cell, enumerate(s)), *channel)] for s in block]


@irdl_op_definition
class BlockEnergyOp(BlockOp):
    """Sums (x * scale)^2 over each block."""

    name = "nn.block_energy"

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        x, scales = operands

        def term(channel: Shape) -> Scalar:
            first, *others = (value * scales[channel] for value in self.cells(x, at, channel))
            return functools.reduce(lambda total, y: apply("fma", y, y, total), others, first**2)

        return reduce("add", ["k"], x.shape[-1:], term)


@irdl_op_definition
class BlockFloorOp(BlockOp):
    """Caps each block's `energy` at (gain * spread)^2.

    The spread is the sum of |x * scale|, less the most that one channel with that energy could
    add to it, or else 0. So all the channels but any one hold at least the spread between them.
    """

    name = "nn.block_floor"
    energy = operand_def(TensorType)
    gain = prop_def(Real)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        result = super().infer(require, operands)
        require.that(operands[0] == result, "it takes one energy for each block")
        return result

    @property
    def cell_count(self) -> int:
        return int(BLOCK ** len(self.counts.data))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        energy, x, scales = operands

        def term(channel: Shape) -> Scalar:
            first, *others = (apply("abs", value) for value in self.cells(x, at, channel))
            return sum(others, first) * apply("abs", scales[channel])

        total = reduce("add", ["k"], x.shape[-1:], term)
        spread = apply("max", total - apply("sqrt", energy[at] * self.cell_count), 0)
        return apply("min", energy[at], (spread * self.gain.data) ** 2)


@irdl_op_definition
class RangeCheckOp(TensorOp):
    """Tells whether max(upper) is at most `limit`, and `ratio` * min(lower), in every window.

    The window slides over every axis but the first. The answer is false if any element is NaN.
    """

    name = "nn.range_check"
    upper = operand_def(TensorType)
    lower = operand_def(TensorType)
    window = prop_def(Int)
    ratio = prop_def(Real)
    limit = prop_def(Real)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x, lower), window = operands, self.window.data
        require.same_dtype(x, kinds="f")
        require.that(x == lower, "the two operands must have one type")
        require.that(len(x.shape) in (2, 3), "it takes a batch and one or two spatial axes")
        require.that(1 <= window <= 3, "the window is 1, 2 or 3")
        for size in x.shape[1:]:
            require.at_most(window, size, f"the window is larger than {listed(x.shape)}")
        return TensorType.of(BOOL, ())

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (batch, *space), window = operands[0].shape, self.window.data

        def is_narrow(corner: Shape) -> Scalar:
            axes = ([start + step for step in range(window)] for start in corner[1:])
            cells = [(corner[0], *cell) for cell in itertools.product(*axes)]
            high, low = (
                functools.reduce(functools.partial(apply, extreme), (x[cell] for cell in cells))
                for extreme, x in zip(("max", "min"), operands, strict=True)
            )
            return high <= apply("min", low * self.ratio.data, self.limit.data)

        corners = (batch, *(size - window + 1 for size in space))
        return reduce("min", ["n", *"hw"[-len(space) :]], corners, is_narrow)


def is_fallback(op: Operation) -> bool:
    """Tells whether an op stands in the arm of a branch that runs when a range check fails."""
    if isinstance(group := op.parent_op(), FusedOp):
        op = group
    branch = op.parent_op()
    if not isinstance(branch, IfOp) or op.parent_region() is not branch.if_false:
        return False
    return isinstance(branch.condition.owner, RangeCheckOp)
