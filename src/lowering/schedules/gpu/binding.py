"""The primitives that hand a kernel's iterations to blocks and threads."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from xdsl.ir import Operation

from nnopt.dialects import index, loop
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState, primitive, require

MAX_INLINE_PASSES = 16
"""A thread's passes over an axis are written out up to this many, and are a loop beyond."""


def _mark(state: ScheduleState, name: str, kind: AxisKind) -> None:
    state.replace_axes([name], [replace(state.axis(name), kind=kind)])


def _before(state: ScheduleState, name: str) -> list[Axis]:
    owner = state.loop_of(name)
    return [*loop.axes_around(owner), *owner.axes.data[: owner.names.index(name)]]


def require_whole_block(state: ScheduleState, name: str) -> None:
    """Threads can only be forked where all those of a block or a team are in step."""
    in_step = (AxisKind.BLOCK, AxisKind.TEAM, AxisKind.PLAIN, AxisKind.ORDERED)
    outside = all(axis.kind in in_step for axis in _before(state, name))
    inside = editing.has_kind(state.loop_of(name), AxisKind.THREAD)
    require(outside and not inside, f"{name} must lie outside thread and register axes")


@primitive
def block(state: ScheduleState, *axes: str) -> None:
    """Make the leading axes of an outermost loop the grid of a launch."""
    for name in axes:
        leads = all(axis.kind == AxisKind.BLOCK for axis in _before(state, name))
        outermost = editing.for_of(state, name).parent_op() is state.kernel
        fixed = not index.variables(state.axis(name).extent)
        require(leads and outermost and fixed, f"{name} must lead an outermost loop")
        _mark(state, name, AxisKind.BLOCK)


@primitive
def thread(state: ScheduleState, axis: str) -> None:
    """Give each iteration to one thread of the block."""
    editing.for_of(state, axis)
    require_whole_block(state, axis)
    require(isinstance(state.largest_extent(axis), int), f"the extent of {axis} has no bound")
    _mark(state, axis, AxisKind.THREAD)


@primitive
def team(state: ScheduleState, axis: str) -> None:
    """Give each iteration to an equal share of the block's threads, such as a warp."""
    editing.static_extent(state, axis)
    require(editing.for_of(state, axis).names[-1] == axis, f"{axis} must end its loop")
    _mark(state, axis, AxisKind.TEAM)


@primitive
def lead(state: ScheduleState, within: str) -> None:
    """Leave to the first thread the stores in `within` that no thread loop holds."""
    for alone, ops in groupby(list(editing.for_of(state, within).body.block.ops), needs_lead):
        if alone:
            name = loop.unused_name("first", state.kernel.axes)
            editing.wrap(list(ops), Axis(name, 1, AxisKind.THREAD))


def needs_lead(op: Operation) -> bool:
    return bool(editing.stores_in(op)) and not editing.has_kind(op, AxisKind.THREAD)


@primitive
def spread(state: ScheduleState, axis: str, threads: int, lanes: int) -> None:
    """Deal an axis out to threads, `lanes` iterations at a time, so that accesses coalesce.

    It becomes `AXIS_t`, `AXIS_pass` and `AXIS_lane`. In a reduction, the threads' totals are
    then combined.
    """
    extent = state.axis(axis).extent
    require(threads > 0 and threads & (threads - 1) == 0, "the threads must be a power of two")
    require(
        lanes > 0 and editing.divides(lanes, extent), f"the lanes must divide the extent of {axis}"
    )
    require_whole_block(state, axis)
    own = Axis(f"{axis}_t", threads, AxisKind.THREAD)
    left = index.ceil_div(editing.quotient(extent, lanes) - index.variable(own.name), threads)
    few = index.at_most(extent, MAX_INLINE_PASSES * threads * lanes)
    passes = Axis(
        f"{axis}_pass",
        index.substitute(left, {}, {own.name: threads}),
        AxisKind.INLINE if few else AxisKind.PLAIN,
    )
    axes = [own, passes]
    value = threads * index.variable(passes.name) + index.variable(own.name)
    if lanes > 1:
        axes.append(Axis(f"{axis}_lane", lanes, AxisKind.VECTOR, lanes))
        value = lanes * value + index.variable(axes[-1].name)
    state.replace_axes([axis], axes, {axis: value})


@primitive
def pad(state: ScheduleState, axis: str, multiple: int) -> None:
    """Round an extent up. The extra iterations repeat the last ones, and store nothing.

    All tiles are then full and no load needs a test, so a block's threads stay in step.
    """
    owner, extent = editing.for_of(state, axis), state.axis(axis).extent
    require(multiple > 0, "the multiple must be positive")
    stores = [op for op in editing.stores_in(owner) if not editing.is_inside(op.buffer, owner)]
    results = {op.buffer for op in stores}
    rereads = any(op.buffer in results for op in editing.loads_in(owner))
    require(not rereads, "an iteration cannot safely run twice")
    position, grain = index.variable(axis), editing.grain_of(extent)
    while multiple % grain:
        grain //= 2
    longer = Axis(axis, index.ceil_div(extent, multiple) * multiple)
    inside = editing.clamped(position, extent, grain)
    kept = [store.at for store in stores]
    state.replace_axes([axis], [longer], {axis: inside})
    for store, at in zip(stores, kept, strict=True):
        store.at = at
        name = loop.unused_name(f"{axis}_in", state.kernel.axes)
        editing.wrap(
            [store], editing.guard(name, editing.quotient(extent, grain) - position // grain)
        )


@primitive
def hoist(state: ScheduleState, axis: str) -> None:
    """Move an axis ahead of the ordered ones of its loop, if each iteration has its own memory."""
    owner, moved = editing.for_of(state, axis), state.axis(axis)
    require(can_hoist(owner, moved), f"the iterations of {axis} may share memory")
    others = [other for other in owner.axes.data if other.name != axis]
    ordered = (n for n, x in enumerate(owner.axes.data) if x.kind == AxisKind.ORDERED)
    place = min(next(ordered, len(others)), owner.names.index(axis))
    owner.set_axes([*others[:place], moved, *others[place:]])


def can_hoist(nest: loop.LoopOp, axis: Axis) -> bool:
    """Whether the axis alone indexes one dimension of every buffer that the loop changes."""
    own = loop.Position(index.variable(axis.name))
    for buffer in {op.buffer for op in editing.stores_in(nest)}:
        places = [op.at.data for op in editing.accesses_to(buffer) if nest.is_ancestor(op)]
        separate = any(set(column) == {own} for column in zip(*places, strict=True))
        if not separate and not editing.is_inside(buffer, nest):
            return False
    return not index.variables(axis.extent)


@primitive
def enclose(state: ScheduleState, axis: str) -> None:
    """Put the whole kernel in a loop of one iteration, so that it can be one launch."""
    require(axis not in state.kernel.axes, "an axis of that name exists already")
    ops = [op for op in state.kernel.body.block.ops if not isinstance(op, loop.LiteralOp)]
    require(bool(ops), "the kernel is empty")
    nest = editing.wrap(ops, Axis(axis, 1))
    state.kernel.body.block.add_op(editing.detached(nest))


@primitive
def unmark(state: ScheduleState) -> None:
    """Undo what was marked for another machine: kinds of axis, memory spaces and prefetches."""
    editing.unmark(state.kernel)
