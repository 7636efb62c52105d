"""Lays a loop-carried tensor out with its growing axis outermost, so that it grows in place."""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor, concat, located
from nnopt.transforms.insertion import building_before
from nnopt.transforms.matching import producer


def append_outermost(graph: nn.Graph) -> None:
    """loop(x): yield concat(x, y, axis)  ->  loop(x'): yield concat(x', y', 0).

    Here x' is x with that axis moved to the front. Readers get it moved back, which fuses into
    them. So a KV cache of shape [batch, heads, time, size] is not copied in each step.
    """
    for loop in graph.ops(nn.LoopOp):
        for position in range(len(loop.initial)):
            if appends := _inner_appends(loop, position):
                _move_outermost(loop, position, appends)


def _inner_appends(loop: nn.LoopOp, position: int) -> list[nn.ConcatOp]:
    """The concats, last first, that extend a carried value along an axis that is not outermost."""
    value, appends = nn.yielded(loop.body.block)[position], []
    while (op := producer(value, nn.ConcatOp)) is not None:
        appends.append(op)
        value = op.inputs[0]
    if value is not loop.carried[position] or len({op.axis.data for op in appends}) != 1:
        return []
    return appends if appends[0].tied_operand() is None else []


def _move_outermost(loop: nn.LoopOp, position: int, appends: list[nn.ConcatOp]) -> None:
    axis, block = appends[0].axis.data, loop.body.block
    assert block.first_op and block.last_op and loop.next_op
    with building_before(loop), located(appends[0].location):
        moved = Tensor(loop.initial[position]).move_axis(axis, 0)
    loop.operands[position] = moved.value
    _retype(loop.results[position], axis, loop.next_op, appends[0])
    stored = _retype(loop.carried[position], axis, block.first_op, appends[0])
    for op in reversed(appends):
        with building_before(op), located(op.location):
            stored = concat([stored, *(Tensor(x).move_axis(axis, 0) for x in op.inputs[1:])], 0)
            op.result.replace_all_uses_with(stored.move_axis(0, axis).value)
        Rewriter.erase_op(op)
    block.last_op.operands[position] = stored.value


def _retype(value: SSAValue, axis: int, first_reader: Operation, source: Operation) -> Tensor:
    """Move an axis of an argument or a result to the front, and back again for its readers."""
    old, uses = nn.type_of(value), list(value.uses)
    shape = (old.shape[axis], *nn.replaced(old.shape, axis))
    stored = Tensor(Rewriter.replace_value_with_new_type(value, old.of(old.dtype, shape)))
    with building_before(first_reader), located(source.location):
        restored = stored.move_axis(0, axis)
    for use in uses:
        use.operation.operands[use.index] = restored.value
    return stored
