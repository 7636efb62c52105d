"""The primitive that gives each iteration of an axis its own scratch, so that they can be lanes."""

from __future__ import annotations

from xdsl.rewriter import Rewriter

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState, cut_after, primitive, require


@primitive
def privatize(state: ScheduleState, axis: str) -> None:
    """Move the scratch of a loop out of its last axis, and add that axis to the scratch's own."""
    nest, extent = editing.for_of(state, axis), state.axis(axis).extent
    require(nest.names[1:][-1:] == [axis], f"{axis} must be the last of several axes")
    allocations = [op for op in nest.walk() if isinstance(op, loop.AllocOp)]
    shapes = [loop.buffer_type(op.result).shape for op in allocations]
    require(not any(index.variables(*x) for x in shapes), "the scratch's size depends on an axis")
    longest = index.substitute(extent, dict.fromkeys(index.variables(extent), 0))
    require(index.at_most(extent, longest, state.kernel.extents), "the first tile must be longest")
    place = cut_after(nest, nest.names[-2])
    for old, shape in zip(allocations, shapes, strict=True):
        new = loop.AllocOp.of(
            loop.BufferType.of(loop.buffer_type(old.result).dtype, [*shape, longest])
        )
        Rewriter.insert_op(new, place)
        for access in editing.accesses_to(old.result):
            editing.reindex(access, new.result, [*access.at.data, index.variable(axis)])
        Rewriter.erase_op(old)
