"""The primitive that keeps memory busy while one of several passes over a row computes."""

from __future__ import annotations

from xdsl.ir import BlockArgument
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.primitives.core import CACHE_LINE, ScheduleState, primitive, require


@primitive
def prefetch_rows(state: ScheduleState, axis: str) -> None:
    """During the loop over `axis`, fetch the row that its neighbours write and the next to read.

    In a softmax, the first pass waits for its input and the last for its output, while the
    exponentials between them leave memory idle.
    """
    busy = state.loop_of(axis)
    around = busy.parent_op()
    require(isinstance(around, loop.ForOp) and len(busy.names) == 2, "it must be a row in strips")
    assert isinstance(around, loop.ForOp)
    strip, width = index.variable(busy.names[0]), index.static_size(state.largest_extent(axis))
    rows = {}
    for access in (op for op in around.walk() if isinstance(op, loop.AccessOp)):
        own, buffer = access.parent_op(), loop.buffer_type(access.buffer)
        if own is around or not isinstance(own, loop.LoopOp) or own.parent is not busy.parent:
            continue
        start = index.substitute(access.offset, dict.fromkeys(own.names, 0))
        is_row = own.names and index.stride_along(access.offset, own.names[-1]) == 1
        step = index.stride_along(start, around.names[-1])
        if is_row and step and isinstance(access.buffer, BlockArgument) and not access.lookups:
            ahead = step if isinstance(access, loop.LoadOp) else 0
            rows[access.buffer, start + ahead] = CACHE_LINE // buffer.dtype.itemsize
    hints = [
        loop.PrefetchOp.of(buffer, start + width * strip + at)
        for (buffer, start), line in rows.items()
        for at in range(0, width, line)
    ]
    Rewriter.insert_op(hints, InsertPoint.at_start(busy.body.block))
