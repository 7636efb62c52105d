"""Channel groups: the tensors that must all lose a channel if one of them does.

A group starts at dense layers, which give each channel by a filter of its own, and ends at dense
layers, which read each by a column of weights. Between them lie only ops that keep the channels
apart, such as activations, residual sums, pools and depthwise convolutions.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeGuard

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.nn.known_values import constant_value, is_replaceable

Layer = nn.ConvOp | nn.MatmulOp


def is_dense(op: object) -> TypeGuard[Layer]:
    """Matches a layer with constant weights of its own, whose filters read every channel."""
    if isinstance(op, nn.ConvOp):
        return op.groups.data == 1 and _has_constants(op)
    return isinstance(op, nn.MatmulOp) and _has_constants(op) and _rank(op.weights) == 2


def weight_axes(layer: Layer) -> tuple[int, int]:
    """Returns the weights' axes that run over the filters and over the input's channels."""
    return (0, 1) if isinstance(layer, nn.ConvOp) else (1, 0)


def channel_axis(op: nn.WindowOp | nn.MatmulOp) -> int:
    """Here an axis counts from the end, so that it stays the same under broadcasting."""
    return op.channel_axis - len(op.type.shape)


@dataclass
class ChannelGroup:
    axes: dict[SSAValue, int] = field(default_factory=dict)
    """The axis along which each tensor has the channels."""
    readers: dict[Layer, None] = field(default_factory=dict)
    is_closed: bool = True
    """Otherwise something needs all the channels, as an output of the model or a softmax does."""

    @staticmethod
    def around(value: SSAValue, axis: int) -> ChannelGroup:
        group, pending = ChannelGroup(), [(value, axis)]
        while pending:
            value, axis = pending.pop()
            if value in group.axes:
                group.is_closed &= group.axes[value] == axis
                continue
            group.axes[value] = axis
            pending += group._before(value.owner, axis)
            for use in value.uses:
                pending += group._after(use.operation, use.index, axis)
        return group

    def _before(self, op: object, axis: int) -> list[tuple[SSAValue, int]]:
        if is_dense(op) and axis == channel_axis(op):
            return []
        if isinstance(op, nn.ElementwiseOp) and not isinstance(op, nn.CheckIndexOp):
            given = (x for x in op.operands if constant_value(x) is None)
            return [(x, axis) for x in given if has_axis(x, axis)]
        if isinstance(op, nn.TensorOp) and op.operands:
            axes = range(-_rank(op.operands[0]), 0)
            if found := [(op.operands[0], x) for x in axes if _moved(op, x) == axis]:
                return found[:1]
        self.is_closed = False
        return []

    def _after(self, op: Operation, position: int, axis: int) -> list[tuple[SSAValue, int]]:
        if is_dense(op) and axis == channel_axis(op):
            self.readers[op] = None
            return []
        if isinstance(op, nn.ElementwiseOp):
            return [(op.result, axis)]
        if isinstance(op, nn.TensorOp) and position == 0 and (moved := _moved(op, axis)):
            return [(op.result, moved)]
        self.is_closed = False
        return []


def has_axis(value: SSAValue, axis: int) -> bool:
    """Whether an elementwise op's operand is not broadcast along an axis."""
    return _rank(value) >= -axis and nn.type_of(value).shape[axis] != 1


def _moved(op: nn.TensorOp, axis: int) -> int | None:
    """Says where an axis of the first operand ends up, if the op treats its positions alike."""
    before, after = nn.type_of(op.operands[0]).shape, op.type.shape
    match op:
        case nn.TransposeOp():
            return op.order.data.index(len(before) + axis) - len(after)
        case nn.ReshapeOp():
            place = before[axis], index.product(before[axis:])
            found = (
                x for x in range(-len(after), 0) if place == (after[x], index.product(after[x:]))
            )
            return next(found, None)
        case nn.ConvOp():
            is_depthwise = op.groups.data == before[axis] == after[axis]
            keeps = axis == channel_axis(op) and is_depthwise and _has_constants(op)
        case nn.PoolOp():
            keeps = axis == channel_axis(op)
        case nn.ReduceOp():
            keeps = len(before) + axis not in op.axes.data
        case nn.PadOp():
            keeps = op.pads.data[axis] == op.pads.data[len(before) + axis] == 0
        case _:
            keeps = isinstance(op, nn.LookupOp)
    return axis if keeps else None


def _has_constants(layer: Layer) -> bool:
    are_constant = all(isinstance(x.owner, nn.ConstantOp) for x in layer.operands[1:])
    return are_constant and is_replaceable(layer.weights)


def _rank(value: SSAValue) -> int:
    return len(nn.type_of(value).shape)
