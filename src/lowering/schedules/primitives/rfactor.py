"""The primitives that cut a reduction into parts that run side by side: rfactor, or split-K."""

from __future__ import annotations

from xdsl.ir import Block
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import PRIMITIVES, ScheduleState, primitive, require


@primitive
def sink(state: ScheduleState, axis: str) -> None:
    """Make a reduction compute for itself the values that it takes from the loop around it."""
    reduction = editing.reduction_of(state, axis)
    around = reduction.parent_op()
    assert around is not None
    needed = [op for op in editing.sources(reduction.result, around) if op is not reduction]
    loads = (op for op in needed if isinstance(op, loop.LoadOp))
    steady = not any(editing.is_written(op.buffer) for op in loads)
    require(steady and not any(op.regions for op in needed), "the values cannot be computed again")
    copies = Block()
    twin = editing.copy_value(reduction.result, around, copies).owner
    assert isinstance(twin, loop.ReduceOp)
    copies.detach_op(twin)
    Rewriter.inline_block(copies, InsertPoint.at_start(twin.body.block))
    Rewriter.replace_op(reduction, twin)
    editing.erase_unused(around)


def rfactor(state: ScheduleState, axis: str) -> None:
    """Make the first axis of a reduction an axis of results, as in split-K.

    Its loop then only stores partial results. A second one, whose axes end in `_sum`, combines
    them and does the rest.
    """
    reduction, slices = editing.reduction_of(state, axis), state.axis(axis)
    require(reduction.names[0] == axis, f"{axis} must lead its reduction")
    require(
        can_factor(state, reduction),
        "the reduction lies too deep, or uses a value from the loop around it",
    )
    around = reduction.parent_op()
    nest = around if isinstance(around, loop.ForOp) else None
    axes = [slices, *map(state.axis, nest.names if nest else [])]
    require(not index.variables(*(x.extent for x in axes)), "the extents must be fixed")

    shape, at = [x.extent for x in axes], editing.variables_of(axes)
    results = loop.AllocOp.of(loop.BufferType.of(loop.dtype_of(reduction.result), shape))
    share = reduction.clone()
    share.set_axes(share.axes.data[1:])
    first = loop.ForOp.of(axes, Block([share, loop.StoreOp.of(share.result, results.result, at)]))
    Rewriter.insert_op([results, first], InsertPoint.before(nest or reduction))
    term = loop.LoadOp.of(results.result, at)
    total = loop.ReduceOp.of(reduction.function.data, [slices], Block([term]), term.result)
    Rewriter.replace_op(reduction, total)
    editing.rename_axes(nest or total, "sum")


def can_factor(state: ScheduleState, reduction: loop.ReduceOp) -> bool:
    """Whether a reduction is in at most one loop, and takes no value from that loop's body."""
    nest = reduction.parent_op()
    if nest is not state.kernel:
        if not isinstance(nest, loop.ForOp) or nest.parent_op() is not state.kernel:
            return False
        if editing.sources(reduction.result, nest) != [reduction]:
            return False
    return not any(editing.is_written(op.buffer) for op in editing.loads_in(reduction))


PRIMITIVES["partial"] = rfactor  # Stored schedules know it by this name.
