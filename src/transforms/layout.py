"""Layout propagation: keeping images channels-last wherever that is faster.

With channels last, the vector lanes of a convolution, a pool and an epilogue all run along the
channels. One sweep wraps each window op in a pair of transposes, and pushes the second of them
down through every op that can work in either layout, until it meets the next window op's first
transpose and the two cancel.

A layer with too few channels to fill a vector, or too little work to pay for its transposes, runs
channels-first, with the lanes along its rows. `layout_gains.py` weighs the two.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.nn.builder import Tensor, build, located, rebuild
from nnopt.dialects.nn.decompositions.normalization import standardized
from nnopt.transforms.canonicalize import VIEW_REWRITES, cse
from nnopt.transforms.fold import constant_folding
from nnopt.transforms.fuse import CostedPass
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.layout_gains import (
    FEW_CHANNELS,
    FOLLOWERS,
    LayoutGains,
    has_few_channels,
    to_first,
    to_last,
)
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import Rewrite, apply_rewrites
from nnopt.transforms.shuffles import Shuffle


@dataclass(frozen=True)
class LayoutPass(GraphPass, CostedPass):
    """Run convolutions and pools channels-last where that pays, and carry the layout along."""

    name = "layout"

    def transform(self, graph: nn.Graph) -> None:
        sweep = _LayoutSweep(LayoutGains(graph, self.known_lanes))
        rewrites = [
            Rewrite(sweep.convert, (nn.WindowOp,)),
            Rewrite(sweep.follow, FOLLOWERS),
            Rewrite(sweep.normalize, (nn.LayerNormOp,)),
            Rewrite(sweep.shuffle, (nn.ReshapeOp,)),
            Rewrite(sweep.regroup_pixels, (nn.ReshapeOp,)),
            Rewrite(sweep.note, (nn.TransposeOp,)),
        ]
        apply_rewrites(graph, [replace(r, keeps_sources=True) for r in rewrites], repeat=False)
        tidy_constants = replace(constant_folding(graph), matches=(nn.ReshapeOp, nn.TransposeOp))
        apply_rewrites(graph, [*VIEW_REWRITES, tidy_constants])
        cse(graph)


class _LayoutSweep:
    def __init__(self, gains: LayoutGains) -> None:
        self.gains = gains
        self.channels_last: dict[SSAValue, Tensor] = {}
        """This maps each transpose that restores the model's layout to the tensor before it."""

    def convert(self, op: nn.WindowOp) -> Tensor | None:
        x, changes = Tensor(op.input), dict[str, Any](channels_last=True)
        others, is_last = [*map(Tensor, op.operands[1:])], op.channels_last.data
        if not self.gains.prefers_last(
            op, has_last_input=is_last or op.input in self.channels_last
        ):
            if not is_last:
                return None
            result = rebuild(op, x.transpose(to_first(range(x.rank))), *others, channels_last=False)
            return _located(result, op).transpose(to_last(range(x.rank)))
        if isinstance(op, nn.ConvOp) and has_few_channels(op) and any(n != 0 for n in op.pads.data):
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
        if rank >= 4 and to_last(op.order.data) == tuple(range(rank)):
            self.channels_last[op.result] = Tensor(op.input)

    def follow(self, op: nn.TensorOp) -> Tensor | None:
        rank = len(op.type.shape)
        has_tables = isinstance(op, nn.BatchNormOp | nn.GatherOp | nn.LookupOp)
        images = op.operands[:1] if has_tables else op.operands
        if not any(x in self.channels_last and Tensor(x).rank == rank for x in images):
            return None
        operands = [self.enter(Tensor(x), rank) for x in images]
        operands += map(Tensor, op.operands[len(images) :])
        new_axis = to_last(range(rank)).index
        changes: dict[str, Any] = {}
        for name, value in op.parameters.items():
            if name == "axis":
                changes[name] = new_axis(value)
            elif name == "axes":
                changes[name] = tuple(sorted(map(new_axis, value)))
            elif name == "pads":
                changes[name] = to_last(value[:rank]) + to_last(value[rank:])
            elif name in ("starts", "sizes", "steps", "counts"):
                changes[name] = to_last(value)
        return self.leave(rebuild(op, *operands, **changes), op)

    def normalize(self, op: nn.LayerNormOp) -> Tensor | None:
        """An instance norm of a signal would otherwise transpose it twice, to reach its rows."""
        x = self.channels_last.get(op.input)
        if x is None or x.rank != 3 or index.size_hint(x.shape[2]) < FEW_CHANNELS:
            return None
        with located(op.location):
            result = standardized(x, 1, op.epsilon.data)
        return self.leave(result, op)

    def shuffle(self, op: nn.ReshapeOp) -> Tensor | None:
        """A pixel shuffle between two convolutions would otherwise transpose the image twice."""
        shuffle = Shuffle.ending_at(op)
        x = self.channels_last.get(shuffle.split.input) if shuffle else None
        if shuffle is None or x is None or not self.gains.is_wanted_last(op.result):
            return None
        with located(provenance.merged(shuffle.split, shuffle.turn, op)):
            return self.leave(shuffle.in_order(x, to_last(range(x.rank))), op)

    def regroup_pixels(self, op: nn.ReshapeOp) -> Tensor | None:
        """A vision transformer's tokens are a channels-last image, with the pixels in one axis."""
        source, shape = Tensor(op.input), op.type.shape
        if min(source.rank, len(shape)) < 3 or source.shape[:2] != shape[:2]:
            return None
        x, turn = self.channels_last.get(op.input), producer(op.input, nn.TransposeOp)
        if x is None and turn is not None and turn.order.data == (0, 2, 1):
            x = Tensor(turn.input)
        if x is None or not self.gains.is_wanted_last(op.result):
            return None
        return self.leave(build(nn.ReshapeOp, x, shape=to_last(shape)), op)

    def enter(self, x: Tensor, rank: int) -> Tensor:
        if x.value in self.channels_last and x.rank == rank:
            return self.channels_last[x.value]
        if x.size == 1:
            return x
        return x.reshape((1,) * (rank - x.rank) + x.shape).transpose(to_last(range(rank)))

    def leave(self, result: Tensor, original: nn.TensorOp) -> Tensor:
        restored = _located(result, original).transpose(to_first(range(result.rank)))
        self.channels_last[restored.value] = result
        return restored


def _located(tensor: Tensor, original: nn.TensorOp) -> Tensor:
    assert isinstance(tensor.value.owner, nn.TensorOp)
    tensor.value.owner.location = original.location
    return tensor
