"""Pixel shuffles, channel shuffles and their inverses, which can work in any layout.

Each splits an image's axes, transposes the parts, and merges them into as many axes again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation

from nnopt.dialects import nn
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.movement import matching_runs
from nnopt.transforms.matching import producer


@dataclass(frozen=True)
class Shuffle:
    split: nn.ReshapeOp
    turn: nn.TransposeOp
    merge: nn.ReshapeOp
    parts_in: Sequence[range]
    """Each axis of the input is split into these axes."""
    parts_out: Sequence[range]
    """Each axis of the result is merged from these axes of the transposed tensor."""

    @staticmethod
    def ending_at(merge: Operation) -> Shuffle | None:
        if not isinstance(merge, nn.ReshapeOp) or not (
            turn := producer(merge.input, nn.TransposeOp)
        ):
            return None
        split = producer(turn.input, nn.ReshapeOp)
        if split is None or not (turn.input.has_one_use() and merge.input.has_one_use()):
            return None
        parts_in = _parts(nn.type_of(split.input).shape, split.type.shape)
        parts_out = _parts(merge.type.shape, turn.type.shape)
        if not parts_in or not parts_out or len(parts_in) != len(parts_out):
            return None
        return Shuffle(split, turn, merge, parts_in, parts_out)

    @staticmethod
    def starting_at(op: Operation) -> Shuffle | None:
        if not isinstance(op, nn.ReshapeOp):
            return None
        turns = (use.operation for use in op.result.uses)
        ends = (use.operation for turn in turns for x in turn.results for use in x.uses)
        return next((x for x in map(Shuffle.ending_at, ends) if x and x.split is op), None)

    def in_order(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Shuffles an input whose axes are in another order, which the result keeps."""
        before = [part for axis in order for part in self.parts_in[axis]]
        after = [self.turn.order.data[part] for axis in order for part in self.parts_out[axis]]
        parts = x.reshape(self.split.type.shape[part] for part in before)
        turned = parts.transpose(map(before.index, after))
        return turned.reshape(self.merge.type.shape[axis] for axis in order)


def _parts(whole: Shape, split: Shape) -> list[range] | None:
    """Gives the axes of `split` that each axis of `whole` consists of, unless two share one."""
    runs = [range(len(split))[new] for _, new in matching_runs(whole, split)]
    return runs if len(runs) == len(whole) else None
