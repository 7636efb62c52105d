"""How many cycles each convolution and pool would gain from running channels-last.

One sweep from the outputs back to the inputs, as in the Viterbi algorithm, finds what the rest of
the model gains if a tensor comes channels-last. An op gains what its own kernel does, and what the
readers of its result do. A tensor's gain is never more than a transpose costs, in either direction,
since a transpose would give the readers the layout that they want.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import TypeVar

from xdsl.ir import Operation, SSAValue

from nnopt.costs.formulas import transpose_cycles
from nnopt.dialects import index, nn
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.narrow_weights import are_fixed
from nnopt.support.memo import Memo
from nnopt.transforms.fusion_probes import window_cycles
from nnopt.transforms.shuffles import Shuffle

T = TypeVar("T")

FOLLOWERS = (
    nn.ElementwiseOp,
    nn.BatchNormOp,
    nn.ConcatOp,
    nn.ExtremesOp,
    nn.ExtendOp,
    nn.GatherOp,
    nn.LookupOp,
    nn.PadOp,
    nn.ReduceOp,
    nn.RepeatOp,
    nn.SliceOp,
    nn.SoftmaxOp,
)
"""These ops work in the layout that their operands have."""

MARGIN = 1.1
"""Channels-first must win by this factor, as it depends more on sizes that may be guesses."""

FEW_CHANNELS = 8
"""Below this many input channels, one window cell is too little work to pay for a bounds check."""

MASKED_LANES = 8
"""Processors with narrower vectors have no masked loads, which a row's padding needs."""

_kernel_gains = Memo[float]()


def to_last(items: Sequence[T]) -> tuple[T, ...]:
    """Put the per-axis data of a channels-first image in channels-last order."""
    return (items[0], *items[2:], items[1])


def to_first(items: Sequence[T]) -> tuple[T, ...]:
    """Put the per-axis data of a channels-last image in channels-first order."""
    return (items[0], items[-1], *items[1:-1])


def has_few_channels(op: nn.WindowOp) -> bool:
    """Tell whether an op reads its image as well in either layout, as a first layer does."""
    few = index.size_hint(nn.type_of(op.input).shape[op.channel_axis]) < FEW_CHANNELS
    return few and isinstance(op, nn.ConvOp) and op.groups.data == 1


class LayoutGains:
    def __init__(self, graph: nn.Graph, lanes: int) -> None:
        self._lanes = lanes
        self._turns = cache(partial(_turns, lanes=lanes))
        self._gains: dict[Operation, float] = {}
        ops = [op for op in graph.block.walk() if isinstance(op, (nn.WindowOp, *FOLLOWERS))]
        if lanes >= MASKED_LANES and any(isinstance(op, nn.WindowOp) for op in ops):
            for op in reversed(ops):
                self._gains[op] = self._of_op(op)

    def prefers_last(self, op: nn.WindowOp, has_last_input: bool) -> bool:
        if op not in self._gains:
            return True
        shape = nn.type_of(op.input).shape
        into_last, into_first = self._turns(to_first(shape) if op.channels_last.data else shape)
        if has_few_channels(op):
            into_last = 0
        return self._gains[op] + (into_first if has_last_input else -into_last) >= 0

    def is_wanted_last(self, value: SSAValue) -> bool:
        return self._of_tensor(value) > 0

    def _of_op(self, op: nn.TensorOp) -> float:
        if not isinstance(op, nn.WindowOp):
            return self._of_tensor(op.result) if len(op.type.shape) >= 3 else 0
        if op.type.dtype.kind != "f":  # Dot instructions need the channels side by side.
            return float("inf")
        facts = (self._lanes, index.hints_in_force(), *map(are_fixed, op.operands))
        key = (signature := op.signature) and (signature, *facts)
        own = _kernel_gains.recall(key, lambda: self._of_kernel(op))
        if op.channels_last.data:
            return own + self._turns(to_first(op.type.shape))[0]
        return own + self._of_tensor(op.result)

    def _of_kernel(self, op: nn.WindowOp) -> float:
        axes = range(len(op.type.shape))
        first, last = (to_first(axes), axes) if op.channels_last.data else (axes, to_last(axes))
        return MARGIN * window_cycles(op, first, self._lanes) - window_cycles(op, last, self._lanes)

    def _of_tensor(self, value: SSAValue) -> float:
        into_last, into_first = self._turns(nn.type_of(value).shape)
        gain = 0.0
        for reader in dict.fromkeys(use.operation for use in value.uses):
            if reader in self._gains:
                gain += self._gains[reader]
            elif (shuffle := Shuffle.starting_at(reader)) and (
                after := self._of_tensor(shuffle.merge.result)
            ) > 0:
                gain += after
            elif isinstance(reader, nn.TransposeOp | nn.ReshapeOp) and _turns_to_last(reader):
                gain += into_last
            else:
                gain -= into_first
        return min(max(gain, -into_first), into_last)


def _turns_to_last(view: nn.TransposeOp | nn.ReshapeOp) -> bool:
    """Tell whether the model moves the channels last itself, perhaps after merging the pixels."""
    if isinstance(view, nn.TransposeOp):
        return view.order.data[-1] == 1
    readers = [use.operation for use in view.result.uses]
    return any(isinstance(op, nn.TransposeOp) and _turns_to_last(op) for op in readers)


def _turns(shape: Shape, lanes: int) -> tuple[float, float]:
    """Prices turning an image of this channels-first shape channels-last, and back."""
    axes = range(len(shape))
    there = transpose_cycles(shape, to_last(axes), lanes)
    return there, transpose_cycles(to_last(shape), to_first(axes), lanes)
