"""Convolutions whose windows lie largely in the padding, as widely dilated ones do.

If each register tile stays within one line of the image, it can skip the window's cells outside.
"""

from __future__ import annotations

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.schedules.cpu.microkernel import Contraction
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.core import can_repeat
from nnopt.lowering.schedules.primitives.trimming import padded_places, skippable_image, trim

MOST_KEPT = 0.85
"""Unless the work shrinks to this share, tiles do better to run on from one line into the next."""


def pays_to_trim(plan: CpuPlan, match: Contraction, rows: list[str], height: int) -> bool:
    """Whether tiles of this many neighbours in a line would skip enough of their windows."""
    if not match.a.is_padded or not rows or plan.size(rows[-1]) < height:
        return False
    if index.variables(*map(plan.extent, [*rows, *match.summed])):
        return False
    width = plan.size(rows[-1])
    kept = -(-width // height) * height / width
    for place, size in padded_places(match.a):
        kept *= _share_inside(plan, place, size, rows, height)
    if not kept <= MOST_KEPT or not can_repeat(plan.state.loop_of(rows[-1])):
        return False
    return skippable_image(plan.state, match.reduction) is match.a


def _share_inside(plan: CpuPlan, place: Index, size: Index, rows: list[str], height: int) -> float:
    """Gives the share of one side's cells that a tile needs, or infinity if it is no window's."""
    names = index.variables(place)
    results, cells = [*names.intersection(rows)], [*names.difference(rows)]
    if len(results) != 1 or len(cells) != 1:
        return float("inf")
    (result,), (cell,) = results, cells
    stride, dilation = (index.stride_along(place, name) for name in (result, cell))
    if not (isinstance(stride, int) and isinstance(dilation, int) and min(stride, dilation) > 0):
        return float("inf")
    tile = height if result == rows[-1] else 1
    origin = index.size_hint(index.substitute(place, {result: 0, cell: 0}))
    reach, tiles, inside = stride * (tile - 1), -(-plan.size(result) // tile), 0
    for start in range(origin, origin + dilation * plan.size(cell), dilation):
        first = max(-((start + reach) // (stride * tile)), 0)
        end = min((index.size_hint(size) - 1 - start) // (stride * tile) + 1, tiles)
        inside += max(end - first, 0)
    return inside / (tiles * plan.size(cell))


def tile_lines(plan: CpuPlan, rows: list[str], height: int) -> tuple[str, str]:
    """Cuts each line into tiles. Gives one axis for those of all the lines, and their rows."""
    tiles, row = plan.unused("along"), plan.unused("row")
    plan.step("overlap", rows[-1], height, tiles, row)
    return plan.merge([*rows[:-1], tiles], "tiles"), row


def trim_window(plan: CpuPlan, row: str) -> None:
    """Trims the sides of the window that are still loops, in the tile that has this row."""
    (reduction,) = (op for op in plan.state.loop_of(row).walk() if isinstance(op, loop.ReduceOp))
    (image,) = (op for op in reduction.walk() if isinstance(op, loop.LoadOp) and op.is_padded)
    for place, _ in padded_places(image):
        sides = [axis for axis in reduction.axes.data if axis.name in index.variables(place)]
        if sides and not sides[-1].in_registers:
            plan.step(trim.__name__, sides[-1].name)
