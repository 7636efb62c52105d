"""Register tiles for pools and depthwise convolutions, in either layout.

Neighbouring results read mostly the same cells. So a few of them make a tile, and the window's side
along that axis is unrolled: each cell is then loaded, and tested for padding, once for the tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnopt.dialects import index, loop
from nnopt.lowering.schedules.plan import CpuPlan, accesses
from nnopt.lowering.schedules.primitives.trimming import padded_places, skippable_image, trim

MAX_ROWS = 8

DYNAMIC_ROWS = 7
"""The smallest feature maps of common networks are this wide, and should still fill a tile."""

SHORT_ROW = 16
"""A row of fewer vectors ends in a short strip so often that its tile is better tall than wide."""

SHORT_SIDE = 3
"""Along a longer side, more rows save more loads than a second vector saves addresses."""

UNROLLED_SIDE = 9
"""A longer side is unrolled in pieces."""


@dataclass(frozen=True)
class WindowTile:
    axis: str
    """The rows of the tile are neighbours along this axis of the results."""
    sides: frozenset[str]
    """The window extends along the rows by these axes of the reductions."""
    vectors: int

    @staticmethod
    def of(
        plan: CpuPlan, reductions: Sequence[loop.ReduceOp], axis: str, column: str, lanes: int
    ) -> WindowTile | None:
        summed = {name for op in reductions for name in op.names}
        places = [
            index.variables(place.index or 0)
            for op in reductions
            for access in accesses(op)
            for place in access.at.data
        ]
        sides = {name for place in places if axis in place for name in place & summed}
        across = any(column in place and place & summed for place in places)
        is_image = across and plan.size(axis) >= MAX_ROWS and plan.size(column) < SHORT_ROW * lanes
        if not (sides or is_image or any(len(op.names) > 1 for op in reductions)):
            return None
        is_wide = plan.machine.vector_registers >= 32 and plan.size(column) % (2 * lanes) == 0
        is_wide &= not across and plan.size(*sides) <= SHORT_SIDE
        return WindowTile(axis, frozenset(sides), 2 if is_wide else 1)

    def split_rows(self, plan: CpuPlan) -> tuple[str, str]:
        """Takes as many results as leave registers for their sums and inputs."""
        registers = plan.machine.vector_registers
        most = max(min((registers - 2 * self.vectors) // (2 * self.vectors), MAX_ROWS), 1)
        if not isinstance(size := plan.extent(self.axis), int):
            return plan.tile(self.axis, min(most, DYNAMIC_ROWS), "tile", "row")
        rows = min(range(most, most // 2, -1), key=lambda rows: size % rows != 0)
        return plan.split(self.axis, rows, "tile", "row")

    def unroll_side(self, plan: CpuPlan, reduction: loop.ReduceOp) -> None:
        axes = [axis for axis in reduction.axes.data if not axis.is_dot]
        side = next((axis for axis in axes if axis.name in self.sides), axes[-1])
        if not isinstance(side.extent, int):
            return
        if side is not axes[-1]:
            plan.reorder([*(axis.name for axis in axes if axis is not side), side.name])
        if side.extent <= UNROLLED_SIDE:
            plan.step("unroll", side.name)
        elif side.name in self.sides:
            plan.step("unroll", plan.split(side.name, MAX_ROWS, "steps", "step")[1])


def skip_padded_lines(plan: CpuPlan, reduction: loop.ReduceOp) -> None:
    """Lets a large window's loop leave out the lines of padding, so that no load tests for them.

    In an image of dynamic size, those tests take more instructions than the arithmetic.
    """
    is_large = plan.size(*reduction.names) > SHORT_SIDE**2
    if not is_large or not index.symbols(*(access.offset for access in accesses(reduction))):
        return
    image = skippable_image(plan.state, reduction)
    axes = plan.kernel.axes
    for place, _ in padded_places(image) if image else []:
        names = index.variables(place)
        sides = names.intersection(reduction.names)
        if len(sides) == 1 and not any(axes[name].in_registers for name in names):
            (side,) = sides
            step = index.stride_along(place, side)
            if isinstance(step, int) and step > 0:
                plan.step(trim.__name__, side)
