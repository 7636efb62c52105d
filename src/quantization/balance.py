"""Channel balancing: amplifying a tensor's quiet channels so that they span more steps.

A tensor has one scale, which its loudest channel decides. On a smooth picture a quiet channel then
rounds the same way everywhere, and no later sum averages that out. So the convolutions that make
such a channel amplify it, and those that read it make up for that. The model computes the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import nn
from nnopt.dialects.dtypes import Array
from nnopt.quantization.plan import QuantPlan, has_own_weights
from nnopt.quantization.ranges import Observed
from nnopt.transforms.equalize import scale_inputs, scale_outputs

MAX_GAIN = 4

MIN_SEEN = 1 << 12
"""A channel needs this many values. With fewer, it may be quiet only for lack of samples."""

MANY_CHANNELS = 128
HEADROOM = 1.25
"""The range is widened by this factor, since new inputs excite some rarely seen channels."""


@dataclass(frozen=True)
class ChannelGroup:
    """These tensors' channels can only be scaled together, as in a residual stage."""

    values: tuple[SSAValue, ...]
    makers: tuple[nn.ConvOp, ...]
    readers: tuple[nn.ConvOp, ...]

    @property
    def axis(self) -> int:
        return self.makers[0].channel_axis

    def balance(self, observed: Mapping[SSAValue, Observed]) -> None:
        """Change the weights, and what has been observed along with them."""
        seen = [observed[x] for x in self.values if x in observed]
        if min(x.seen_per_channel for x in seen) < MIN_SEEN:
            for tensor in seen:
                tensor.headroom = HEADROOM if tensor.peaks.size >= MANY_CHANNELS else 1
            return
        loudness = np.max([_shares(observed[x.input].peaks) for x in self.readers], 0)
        # The root leaves room for unseen inputs, and takes less from the readers' weights.
        gains = np.maximum(loudness, MAX_GAIN**-2) ** -0.5
        for layer in self.makers:
            scale_outputs(layer, gains)
        for layer in self.readers:
            scale_inputs(layer, 1 / gains)
        for tensor in seen:
            tensor.amplify(gains)


def find_channel_groups(plan: QuantPlan) -> Iterator[ChannelGroup]:
    convs = {op: None for op in plan.products if isinstance(op, nn.ConvOp) and has_own_weights(op)}
    visited: set[SSAValue] = set()
    for first in (op for op in convs if op.result not in visited):
        values: list[SSAValue] = [first.result]
        makers, readers, is_closed = list[nn.ConvOp](), list[nn.ConvOp](), True
        for value in values:  # The list grows.
            neighbours = [(use.operation, use.index) for use in value.uses]
            for op, position in ((value.owner, None), *neighbours):
                if isinstance(op, nn.ConvOp) and op in convs and not position:
                    is_closed &= op.channel_axis == first.channel_axis
                    (makers if position is None else readers).append(op)
                elif isinstance(op, nn.TensorOp) and _passes_gains(op, first.channel_axis):
                    linked = dict.fromkeys((op.result, *op.operands))
                    values += [x for x in linked if x not in values]
                else:
                    is_closed = False
        visited.update(values)
        if is_closed and readers:
            yield ChannelGroup(tuple(values), tuple(makers), tuple(readers))


def _passes_gains(op: nn.TensorOp, axis: int) -> bool:
    """Tell whether scaling the operands' channels scales the result's by the same factors."""
    if isinstance(op, nn.MaxPoolOp | nn.AveragePoolOp):
        return op.channel_axis == axis
    is_homogeneous = isinstance(op, nn.ReluOp | nn.AddOp | nn.SubOp)
    return is_homogeneous and all(x.type == op.result.type for x in op.operands)


def _shares(peaks: Array) -> Array:
    return peaks / peaks.max() if peaks.any() else np.ones_like(peaks)
