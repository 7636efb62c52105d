"""Layout propagation: keeping images channels-last through the whole graph.

With channels last, the vector lanes of a convolution, a pool and an epilogue all run along the
channels. One sweep wraps each window op in a pair of transposes, and pushes the second of them
down through every op that can work in either layout, until it meets the next window op's first
transpose and the two cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.nn.builder import Tensor, build, located, rebuild
from nnopt.dialects.nn.decompositions.normalization import standardized
from nnopt.transforms.canonicalize import VIEW_REWRITES, cse
from nnopt.transforms.fold import constant_folding
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.rewriting import Rewrite, apply_rewrites

T = TypeVar("T")

FEW_CHANNELS = 8
"""Below this many input channels, one window cell is too little work to pay for a bounds check."""

_FOLLOWERS = (
    nn.ElementwiseOp,
    nn.BatchNormOp,
    nn.ConcatOp,
    nn.GatherOp,
    nn.LookupOp,
    nn.PadOp,
    nn.ReduceOp,
    nn.SliceOp,
    nn.SoftmaxOp,
)


@dataclass(frozen=True)
class LayoutPass(GraphPass):
    """Run convolutions and pools channels-last, and carry that layout through the graph."""

    name = "layout"

    def transform(self, graph: nn.Graph) -> None:
        sweep = _LayoutSweep()
        rewrites = [
            Rewrite(sweep.convert, (nn.WindowOp,)),
            Rewrite(sweep.follow, _FOLLOWERS),
            Rewrite(sweep.normalize, (nn.LayerNormOp,)),
            Rewrite(sweep.note, (nn.TransposeOp,)),
        ]
        apply_rewrites(graph, [replace(r, keeps_sources=True) for r in rewrites], repeat=False)
        tidy_constants = replace(constant_folding(graph), matches=(nn.ReshapeOp, nn.TransposeOp))
        apply_rewrites(graph, [*VIEW_REWRITES, tidy_constants])
        cse(graph)


def _to_last(items: Sequence[T]) -> tuple[T, ...]:
    """Put the per-axis data of a channels-first image in channels-last order."""
    return (items[0], *items[2:], items[1])


class _LayoutSweep:
    def __init__(self) -> None:
        self.channels_last: dict[SSAValue, Tensor] = {}
        """This maps each transpose that restores the model's layout to the tensor before it."""

    def convert(self, op: nn.WindowOp) -> Tensor | None:
        x, changes = Tensor(op.input), dict[str, Any](channels_last=True)
        others, is_last = [*map(Tensor, op.operands[1:])], op.channels_last.data
        if isinstance(op, nn.ConvOp) and _pads_better_in_memory(op):
            spatial = x.rank - 2
            ends = op.pads.data[:spatial], op.pads.data[spatial:]
            changes["pads"] = (0,) * 2 * spatial
            if op.input in self.channels_last and not is_last:
                x, is_last = self.channels_last[op.input], True
            pads = tuple(n for end in ends for n in ((0, *end, 0) if is_last else (0, 0, *end)))
            x = _located(build(nn.PadOp, x, pads=pads, fill=op.fill.data), op)
        elif is_last:
            return None
        result = rebuild(op, x if is_last else self.enter(x, x.rank), *others, **changes)
        return _located(result, op) if op.channels_last.data else self.leave(result, op)

    def note(self, op: nn.TransposeOp) -> None:
        """A model may work channels-last itself, and turn its images around for a convolution."""
        rank = len(op.order.data)
        if rank >= 4 and _to_last(op.order.data) == tuple(range(rank)):
            self.channels_last[op.result] = Tensor(op.input)

    def follow(self, op: nn.TensorOp) -> Tensor | None:
        rank = len(op.type.shape)
        has_tables = isinstance(op, nn.BatchNormOp | nn.GatherOp | nn.LookupOp)
        images = op.operands[:1] if has_tables else op.operands
        if not any(x in self.channels_last and Tensor(x).rank == rank for x in images):
            return None
        operands = [self.enter(Tensor(x), rank) for x in images]
        operands += map(Tensor, op.operands[len(images) :])
        new_axis = _to_last(range(rank)).index
        changes: dict[str, Any] = {}
        for name, value in op.parameters.items():
            if name == "axis":
                changes[name] = new_axis(value)
            elif name == "axes":
                changes[name] = tuple(sorted(map(new_axis, value)))
            elif name == "pads":
                changes[name] = _to_last(value[:rank]) + _to_last(value[rank:])
            elif name in ("starts", "sizes", "steps"):
                changes[name] = _to_last(value)
        return self.leave(rebuild(op, *operands, **changes), op)

    def normalize(self, op: nn.LayerNormOp) -> Tensor | None:
        """An instance norm of a signal would otherwise transpose it twice, to reach its rows."""
        x = self.channels_last.get(op.input)
        if x is None or x.rank != 3 or index.size_hint(x.shape[2]) < FEW_CHANNELS:
            return None
        with located(op.location):
            result = standardized(x, 1, op.epsilon.data)
        return self.leave(result, op)

    def enter(self, x: Tensor, rank: int) -> Tensor:
        if x.value in self.channels_last and x.rank == rank:
            return self.channels_last[x.value]
        if x.size == 1:
            return x
        return x.reshape((1,) * (rank - x.rank) + x.shape).transpose(_to_last(range(rank)))

    def leave(self, result: Tensor, original: nn.TensorOp) -> Tensor:
        restored = _located(result, original).transpose(
            (0, result.rank - 1, *range(1, result.rank - 1))
        )
        self.channels_last[restored.value] = result
        return restored


def _located(tensor: Tensor, original: nn.TensorOp) -> Tensor:
    assert isinstance(tensor.value.owner, nn.TensorOp)
    tensor.value.owner.location = original.location
    return tensor


def _pads_better_in_memory(conv: nn.ConvOp) -> bool:
    few = index.size_hint(nn.type_of(conv.input).shape[conv.channel_axis]) < FEW_CHANNELS
    return few and conv.groups.data == 1 and any(pad != 0 for pad in conv.pads.data)
