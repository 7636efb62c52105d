"""Versions of a loop nest, of which a dynamic size chooses one when the model runs."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.primitives.core import (
    ScheduleState,
    cut_after,
    map_indices,
    primitive,
    require,
)
from nnopt.lowering.schedules.primitives.editing import for_of, rename_axes


@primitive
def few_rows(state: ScheduleState, within: str, row: str) -> None:
    """Copy the loops after `within`, for the runs in which all the rows do not fill one tile.

    The copy's axes end in `_few`. The original goes into a loop `WITHIN_full` of at most one step,
    where work that pays only for many rows can be placed.
    """
    owner = state.loop_of(within)
    require(isinstance(owner, loop.ForOp), "a reduction cannot have versions")
    later = owner.names[owner.names.index(within) + 1 :]
    require(row in later, f"{row} must follow {within} in its loop")
    *between, tiles = later[: later.index(row)] or [""]
    extents = state.kernel.extents
    extent, height = extents[row], index.bounds(extents[row], extents).high
    shortens = tiles in index.variables(extent)
    is_overlapped = not isinstance(extent, int) and not index.variables(extent)
    require(
        bool(tiles) and (shortens or is_overlapped) and 0 < height < math.inf,
        f"{row} must be split off the axis before it, which must follow {within}",
    )
    # Only a `split` shows that a short first tile is the only one.
    kept = [*map(state.axis, between if shortens else [*between, tiles])]
    require(not shortens or index.variables(extent).isdisjoint(between), "the rows must not vary")
    first = index.substitute(extent, dict.fromkeys(index.variables(extent), 0))
    is_full, place = first // int(height), cut_after(owner, within)

    many = place.block.first_op
    assert isinstance(many, loop.ForOp)
    few = many.clone()
    count = len(between) + 2
    few.set_axes([loop.Axis(row, (1 - is_full) * first), *kept, *few.axes.data[count:]])
    if shortens:
        map_indices(few, lambda i: index.substitute(i, {tiles: 0}))
    rename_axes(few, "few")
    # Overlapping tiles are all full if the first is, so they need no code for a short one.
    axes = (replace(x, extent=int(height)) if x.name == row else x for x in many.axes.data)
    many.set_axes([loop.Axis(f"{within}_full", is_full), *(many.axes.data if shortens else axes)])
    Rewriter.insert_op(few, InsertPoint.after(many))


@primitive
def versions(state: ScheduleState, axis: str, *limits: int) -> None:
    """Replace an outermost loop with a copy for each range of an axis's extent.

    The ranges end at the `limits`, and the last has no end. The axes of copy `n` end in `_vn`, and
    its first, `AXIS_case_vn`, has one step if the extent is in its range and otherwise none.
    """
    nest, extent = for_of(state, axis), state.axis(axis).extent
    is_outermost = nest.parent_op() is state.kernel and not index.variables(extent)
    require(is_outermost, f"{axis} must be an independent axis of an outermost loop")
    rising = all(low < high for low, high in pairwise((0, *limits)))
    require(bool(limits), "give at least one limit")
    require(rising, "the limits must be positive and rise")
    require(f"{axis}_case" not in state.kernel.axes, "an axis of that name exists already")
    copies = [nest.clone() for _ in (0, *limits)]
    for number, (copy, low) in enumerate(zip(copies, (0, *limits), strict=True)):
        margin = extent - low
        if number < len(limits):
            margin = index.minimum(margin, limits[number] + 1 - extent)
        case = loop.Axis(f"{axis}_case", index.maximum(index.minimum(margin, 1), 0))
        copy.set_axes([case, *copy.axes.data])
        rename_axes(copy, f"v{number}")
    Rewriter.replace_op(nest, copies)
