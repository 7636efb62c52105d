"""Follows tied operands back, to find the tensors whose memory a tensor could take over."""

from __future__ import annotations

from collections.abc import Container, Iterator

from xdsl.ir import Block, Operation, OpResult, SSAValue

from nnopt.dialects import nn


def updater(op: Operation | Block) -> nn.TensorOp | None:
    """The op that writes the result of an op or a group, if it has a tied operand."""
    last: Operation | None = nn.last_member(op) if isinstance(op, Operation) else None
    return last if isinstance(last, nn.TensorOp) and last.tied_operand() is not None else None


def overwrites(op: nn.TensorOp) -> bool:
    """Whether an op in place changes elements of its tied operand, and not just their number."""
    return not isinstance(op, nn.ConcatOp | nn.SliceOp)


def lineage(value: SSAValue) -> Iterator[SSAValue]:
    """Yields a tensor, the one that it is an update or a reshape of, and so on."""
    current: SSAValue | None = value
    while current is not None:
        yield current
        current = _predecessor(current) if isinstance(current, OpResult) else None


def _predecessor(result: OpResult) -> SSAValue | None:
    op = result.op
    if isinstance(op, nn.ReshapeOp):
        return op.input
    if isinstance(op, nn.LoopOp):
        return op.initial[result.index] if result.index < len(op.initial) else None
    if isinstance(op, nn.IfOp):
        values = (nn.yielded(region.block)[result.index] for region in op.regions)
        outer = (x for value in values for x in lineage(value) if not op.is_ancestor(x.owner))
        return next(outer, None)
    return last.tied_operand() if (last := updater(op)) else None


def carried_origin(value: SSAValue, shared: Container[SSAValue] = ()) -> SSAValue | None:
    """The argument of a loop's body or the `shared` input that a tensor descends from, if any."""
    *_, origin = lineage(value)
    is_carried = isinstance(origin.owner, Block) and isinstance(origin.owner.parent_op(), nn.LoopOp)
    return origin if is_carried or origin in shared else None
