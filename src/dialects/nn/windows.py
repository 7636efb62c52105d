"""Convolution and pooling: ops that slide a window over an image of any number of axes."""

from __future__ import annotations

import functools
import operator
from abc import ABC
from collections.abc import Sequence

from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def

from nnopt.dialects import index
from nnopt.dialects.dtypes import Number, highest, lowest
from nnopt.dialects.formula import Padding, Scalar, Source, index_value, reduce
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.nn.products import ProductOp
from nnopt.dialects.parameters import Dims, Flag, Int, Ints
from nnopt.dialects.syntax import listed


class WindowOp(TensorOp, ABC):
    """Images are batch, channels, space, or with `channels_last`, batch, space, channels.

    `pads` lists the start of every spatial axis, then the end of every one.
    """

    input = operand_def(TensorType)
    strides = prop_def(Ints)
    pads = prop_def(Dims)
    dilations = prop_def(Ints)
    channels_last = prop_def(Flag, default_value=Flag(False))

    @property
    def channel_axis(self) -> int:
        return len(self.strides.data) + 1 if self.channels_last.data else 1

    def take_apart(self, image: Shape) -> tuple[Index, Index, Shape]:
        """Batch, channel and spatial parts of a shape or of an element's indices."""
        if self.channels_last.data:
            return image[0], image[-1], image[1:-1]
        return image[0], image[1], image[2:]

    def put_together(self, batch: Index, channel: Index, space: Sequence[Index]) -> Shape:
        return (batch, *space, channel) if self.channels_last.data else (batch, channel, *space)

    def space_names(self) -> list[str]:
        rank = len(self.strides.data)
        return list("dhw"[-rank:]) if rank <= 3 else [f"s{axis}" for axis in range(rank)]

    def axis_names(self) -> list[str]:
        space = self.space_names()
        return ["n", *space, "c"] if self.channels_last.data else ["n", "c", *space]

    def output_space(self, require: Requirements, image: Shape, window: Shape) -> Shape:
        rank = len(window)
        strides, pads, dilations = self.strides.data, self.pads.data, self.dilations.data
        require.that(
            rank > 0 and len(image) == rank + 2,
            f"a window of shape {listed(window)} does not suit an input of shape {listed(image)}",
        )
        require.that(
            (len(strides), len(dilations), len(pads)) == (rank, rank, 2 * rank),
            f"{rank} spatial axes need {rank} strides, {rank} dilations and {2 * rank} pads",
        )
        require.that(min(strides + dilations) > 0, "strides and dilations must be positive")
        require.computable(*strides, *dilations, *pads)
        for pad in pads:
            require.at_most(0, pad, "pads cannot be negative")
        sizes = []
        for axis, size in enumerate(self.take_apart(image)[2]):
            require.at_most(1, window[axis], "the window is empty")
            span = (window[axis] - 1) * dilations[axis] + 1
            padded = pads[axis] + size + pads[rank + axis]
            message = f"the window {listed(window)} is larger than the padded input {listed(image)}"
            require.at_most(span, padded, message)
            sizes.append((padded - span) // strides[axis] + 1)
        return tuple(sizes)

    def tap(self, x: Source, at: Shape, channel: Index, offsets: Shape, fill: Number) -> Scalar:
        """The input under one cell of the window that gives `result[at]`."""
        batch, _, space = self.take_apart(at)
        pads, rank = self.pads.data, len(space)
        source = [
            space[axis] * self.strides.data[axis] + offset * self.dilations.data[axis] - pads[axis]
            for axis, offset in enumerate(offsets)
        ]
        first = 1 if self.channels_last.data else 2
        padded = tuple(first + a for a in range(rank) if (pads[a], pads[rank + a]) != (0, 0))
        padding = Padding(padded, fill) if padded else None
        return x.read(self.put_together(batch, channel, source), padding)


@irdl_op_definition
class ConvOp(WindowOp, ProductOp):
    """Weights are output channels, input channels of one group, window, in either layout.

    The padding holds `fill`, which only a widening convolution may set.
    """

    name = "nn.conv"
    input = operand_def(TensorType)
    weights = operand_def(TensorType)
    bias = opt_operand_def(TensorType)
    groups = prop_def(Int, default_value=Int(1))
    fill = prop_def(Int, default_value=Int(0))

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, weights, *bias = operands
        groups = self.groups.data
        space = self.output_space(require, x.shape, weights.shape[2:])
        batch, channels, _ = self.take_apart(x.shape)
        filters, expected = weights.shape[0], weights.shape[1] * groups
        require.that(groups > 0, "the number of groups must be positive")
        message = f"the weights expect {expected} input channels, but the input has {channels}"
        require.equal(expected, channels, message)
        require.equal(filters % groups, 0, f"{filters} filters do not make {groups} equal groups")
        for given in bias:
            message = f"{filters} filters need a bias of that size, not {listed(given.shape)}"
            require.that(len(given.shape) == 1, message)
            require.equal(given.shape[0], filters, message)
        dtype = self.sum_dtype(require, operands)
        if fill := self.fill.data:
            require.that(self.widening.data, "only a widening convolution has a fill")
            fits = lowest(x.dtype) <= fill <= highest(x.dtype)
            require.that(fits, f"{fill} is not a value of the input's element type")
        return TensorType.of(dtype, self.put_together(batch, filters, space))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        x, weights, *bias = operands
        _, channel, _ = self.take_apart(at)
        filters, depth, *window = weights.shape
        group = channel // (filters // self.groups.data) if self.groups.data > 1 else 0

        def term(offsets: Shape, k: Index) -> Scalar:
            cell = self.tap(x, at, group * depth + k, offsets, self.fill.data)
            return self.term(cell, weights[(channel, k, *offsets)])

        # The innermost loop of the sum walks the input in memory order.
        names = [f"k{name}" for name in self.space_names()]
        if self.channels_last.data:
            total = reduce("add", [*names, "k"], (*window, depth), lambda i: term(i[:-1], i[-1]))
        else:
            total = reduce("add", ["k", *names], (depth, *window), lambda i: term(i[1:], i[0]))
        return total + bias[0][(channel,)] if bias else total


class PoolOp(WindowOp, ABC):
    window = prop_def(Ints)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        space = self.output_space(require, x.shape, self.window.data)
        batch, channels, _ = self.take_apart(x.shape)
        dtype = require.same_dtype(x, kinds="fiu")
        return TensorType.of(dtype, self.put_together(batch, channels, space))

    def over_window(self, function: str, x: Source, at: Shape, fill: Number) -> Scalar:
        names = [f"k{name}" for name in self.space_names()]
        channel = self.take_apart(at)[1]
        return reduce(
            function, names, self.window.data, lambda i: self.tap(x, at, channel, i, fill)
        )


@irdl_op_definition
class MaxPoolOp(PoolOp):
    name = "nn.max_pool"

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        return self.over_window("max", operands[0], at, lowest(operands[0].dtype))


@irdl_op_definition
class AveragePoolOp(PoolOp):
    """The divisor counts the cells of the input, and those within `counted_pads` of it."""

    name = "nn.average_pool"
    counted_pads = prop_def(Dims)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        same_length = len(self.counted_pads.data) == len(self.pads.data)
        require.that(same_length, "counted_pads needs as many entries as pads")
        require.that(not index.variables(*self.counted_pads.data), "pads hold no loop variables")
        return super().infer(require, operands)

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        space, sizes = self.take_apart(at)[2], self.take_apart(x.shape)[2]
        counts = (self._cells(axis, space[axis], size) for axis, size in enumerate(sizes))
        if x.dtype.kind == "f" and x.dtype.itemsize >= 4:
            # Each axis's count is then converted outside the loops of the others.
            divisor = functools.reduce(operator.mul, (index_value(n, x.dtype) for n in counts))
        else:
            divisor = index_value(index.product(counts), x.dtype)
        return self.over_window("add", x, at, 0) / divisor

    def _cells(self, axis: int, position: Index, size: Index) -> Index:
        window, dilation = self.window.data[axis], self.dilations.data[axis]
        ends = slice(axis, None, len(self.window.data))
        if self.pads.data[ends] == self.counted_pads.data[ends]:
            return window
        before, after = self.counted_pads.data[ends]
        start = position * self.strides.data[axis] - self.pads.data[axis]
        first = index.maximum(index.ceil_div(-before - start, dilation), 0)
        return index.minimum(index.ceil_div(size + after - start, dilation), window) - first
