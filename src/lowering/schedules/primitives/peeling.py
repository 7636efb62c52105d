"""Loop peeling: the last iterations get a loop of their own, so the others need no tests."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import I64, Array
from nnopt.dialects.primitives import PRIMITIVES
from nnopt.lowering.schedules.primitives.core import ScheduleState, cut_after, primitive, require
from nnopt.lowering.schedules.primitives.editing import (
    erase_unused,
    for_of,
    inner_loops,
    literal,
    rename_axes,
    static_extent,
    substitute,
)
from nnopt.lowering.schedules.primitives.trimming import padded_places


@primitive
def peel(state: ScheduleState, axis: str, start: int, tail: str) -> None:
    """Move the iterations from `start` on to a second loop, whose axis is `tail`.

    In each of the two, the selections and the padding that its range decides are resolved.
    """
    head, extent = for_of(state, axis), static_extent(state, axis)
    require(head.names == [axis] and not inner_loops(head), f"{axis} must be an innermost loop")
    require(0 < start < extent, f"the start must lie between 0 and {extent}")
    require(tail not in state.kernel.axes, "an axis of that name exists already")
    Rewriter.insert_op(rest := head.clone(), InsertPoint.after(head))
    head.set_axes([loop.Axis(axis, start)])
    rest.set_axes([loop.Axis(tail, extent - start)])
    extents = state.kernel.extents
    for part, position in ((head, index.variable(axis)), (rest, index.variable(tail) + start)):
        substitute(part, {axis: position}, extents)
        _resolve_padding(part, extents)
        _resolve_selections(part)
        erase_unused(part)


@primitive
def peel_ends(state: ScheduleState, axis: str, first: int, last: int) -> None:
    """Give each of the `first` and `last` iterations a copy of the loops inside the axis.

    The axes of the copy for iteration `n` end in `_atn`.
    """
    nest, extent = for_of(state, axis), static_extent(state, axis)
    require(min(first, last) >= 0 and first + last < extent, "an iteration must be left")
    if (place := nest.names.index(axis)) > 0:
        cut_after(nest, nest.names[place - 1])
        nest = for_of(state, axis)
    require(len(nest.names) > 1, f"{axis} must not be the last axis of its loop")
    for value in (*range(first), *reversed(range(extent - last, extent))):
        copy = nest.clone()
        copy.set_axes(nest.axes.data[1:])
        substitute(copy, {axis: value}, state.kernel.extents)
        rename_axes(copy, f"at{value}")
        Rewriter.insert_op(copy, (InsertPoint.before if value < first else InsertPoint.after)(nest))
    middle = loop.Axis(axis, extent - first - last)
    state.replace_axes([axis], [middle], {axis: index.variable(axis) + first})
    for load in (op for op in nest.walk() if isinstance(op, loop.LoadOp) and op.is_padded):
        _drop_needless_tests(load, state.kernel.extents)


def _drop_needless_tests(load: loop.LoadOp, extents: index.Extents) -> None:
    inside = [
        at
        for at, size in padded_places(load)
        if index.at_most(0, at, extents) and index.at_most(at + 1, size, extents)
    ]
    places = (replace(x, padded=x.padded and x.index not in inside) for x in load.at.data)
    load.at = loop.PositionsAttr(tuple(places))
    if not load.is_padded:
        load.fill = None


def padded_ends(state: ScheduleState, load: loop.LoadOp, axis: str) -> tuple[int, int]:
    """Counts the first and the last iterations at which a load may reach into the padding."""
    places = [x for x in padded_places(load) if axis in index.variables(x[0])]
    extents, count = state.kernel.extents, static_extent(state, axis)

    def is_inside(value: int) -> bool:
        reaches = ((index.substitute(at, {axis: value}), size) for at, size in places)
        return all(
            index.at_most(0, at, extents) and index.at_most(at + 1, size, extents)
            for at, size in reaches
        )

    ends = range(count), reversed(range(count))
    first, last = (
        next((n for n, x in enumerate(values) if is_inside(x)), count) for values in ends
    )
    return first, last


def _resolve_padding(nest: loop.ForOp, extents: index.Extents) -> None:
    for load in list(nest.body.block.ops):
        if not isinstance(load, loop.LoadOp) or len(load.at.data) != 1 or load.fill is None:
            continue
        (position,), (size,) = load.at.data, loop.buffer_type(load.buffer).shape
        if position.index is None or not isinstance(size, int):
            continue
        reach = index.bounds(position.index, extents)
        if reach.low >= size:
            Rewriter.replace_op(load, literal(load.fill.data, loop.dtype_of(load.result)))
        elif reach.low >= 0 and reach.high < size:
            Rewriter.replace_op(
                load, loop.LoadOp.of(load.buffer, [replace(position, padded=False)])
            )


def _resolve_selections(nest: loop.ForOp) -> None:
    for op in list(nest.body.block.ops):
        is_select = isinstance(op, loop.ComputeOp) and op.function.data == "select"
        if is_select and (condition := _constant(op.operands[0])) is not None:
            Rewriter.replace_op(op, [], [op.operands[1 if condition else 2]])


def _constant(value: SSAValue) -> Array | None:
    """Evaluates a literal, an index with no variables, or a comparison of those."""
    match op := value.owner:
        case loop.LiteralOp():
            return np.asarray(op.value.data, loop.dtype_of(value))
        case loop.IndexOp() if isinstance(op.value.data, int):
            return np.asarray(op.value.data, I64)
        case loop.ComputeOp() if (function := PRIMITIVES[op.function.data]).compares:
            a, b = map(_constant, op.args)
            return None if a is None or b is None else function.numpy(a, b)
    return None
