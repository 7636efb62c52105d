"""The primitives that give each iteration of an axis its own scratch, to run them together."""

from __future__ import annotations

from xdsl.rewriter import Rewriter

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState, cut_after, primitive, require


@primitive
def privatize(state: ScheduleState, axis: str) -> None:
    """Move the scratch of a loop out of its last axis, and add that axis to the scratch's own."""
    extent = state.axis(axis).extent
    longest = index.substitute(extent, dict.fromkeys(index.variables(extent), 0))
    require(index.at_most(extent, longest, state.kernel.extents), "the first tile must be longest")
    _add_to_scratch(state, axis, longest, is_last=True)


@primitive
def jam(state: ScheduleState, axis: str) -> None:
    """Unroll the last axis of a loop into the loops inside it, each copy with its own scratch."""
    _add_to_scratch(state, axis, state.largest_extent(axis), is_last=False)
    state.step("unroll", axis)


def _add_to_scratch(state: ScheduleState, axis: str, longest: index.Index, is_last: bool) -> None:
    nest = editing.for_of(state, axis)
    require(nest.names[1:][-1:] == [axis], f"{axis} must be the last of several axes")
    allocations = [op for op in nest.walk() if isinstance(op, loop.AllocOp)]
    shapes = [loop.buffer_type(op.result).shape for op in allocations]
    require(not any(index.variables(*x) for x in shapes), "the scratch's size depends on an axis")
    place = cut_after(nest, nest.names[-2])
    for old, shape in zip(allocations, shapes, strict=True):
        dtype, at = loop.buffer_type(old.result).dtype, len(shape) * is_last
        new = loop.AllocOp.of(loop.BufferType.of(dtype, [*shape[:at], longest, *shape[at:]]))
        Rewriter.insert_op(new, place)
        for access in editing.accesses_to(old.result):
            own = loop.Position(index.variable(axis))
            positions = [*access.at.data[:at], own, *access.at.data[at:]]
            editing.reindex(access, new.result, positions)
        Rewriter.erase_op(old)
