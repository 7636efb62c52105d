"""The schedule for integer depthwise convolutions on a core with no vectors.

The channels go outermost, so that one filter stays in registers while it slides along each row of
its channel. The rows whose windows reach into the padding get loops of their own.
"""

from __future__ import annotations

from dataclasses import replace

from nnopt.dialects import dots, index, loop
from nnopt.dialects.dtypes import I32
from nnopt.lowering.analysis.sliding_windows import SlidingWindow
from nnopt.lowering.schedules.cpu.vectorization import share_out
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.core import ScheduleState, primitive, require
from nnopt.lowering.schedules.primitives.peeling import padded_ends, peel_ends
from nnopt.lowering.schedules.primitives.trimming import padded_places

UNROLLED_PRODUCTS = 36
"""A trip of this many products hides the loop's own instructions. More would only cost flash."""

SHORT_ROW = 54
"""A row of up to this many products has no loop."""

MAX_BORDER = 2
"""With more padded rows than this, their copies would take too much flash."""

MAX_PENDING = 6
"""More unfinished sums would leave no register for anything else."""


@primitive
def slide(state: ScheduleState, axis: str, unroll: int, depth: int) -> None:
    """Slide a window along a loop's last axis, carrying the unfinished sums from step to step.

    A trip takes `unroll` steps. With a `depth` of 2, an instruction may sum two products.
    """
    nest, marked = state.loop_of(axis), state.axis(axis)
    window = SlidingWindow.of(nest, axis) if nest.names[-1] == axis else None
    require(window is not None, f"{axis} must end a loop and move a small window of integers")
    require(unroll > 0 and depth in (1, 2), "the count must be positive, and the depth 1 or 2")
    assert window is not None
    state.replace_axes([axis], [replace(marked, kind=loop.AxisKind.SLIDE, lanes=unroll)])
    for name in window.reduction.names:
        is_dot = depth == 2 and name == window.reduction.names[0]
        kind = loop.AxisKind.DOT if is_dot else loop.AxisKind.UNROLL
        state.replace_axes([name], [replace(state.axis(name), kind=kind)])


def schedule_sliding(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    extents = [axis.extent for axis in nest.axes.data]
    if (
        plan.machine.lanes(I32) > 1
        or len(extents) < 2
        or not all(isinstance(x, int) for x in extents)
    ):
        return False
    *places, along, channel = nest.names
    window = SlidingWindow.of(nest, along)
    if window is None or window.pending > MAX_PENDING or 0 in extents:
        return False
    if index.variables(*window.weights.indices) - {*window.reduction.names} != {channel}:
        return False
    if channel not in index.variables(*window.image.indices):
        return False  # The filters share their input, which a register tile makes more of.
    padded = index.variables(*(place for place, _ in padded_places(window.image)))
    lines = [name for name in places[-1:] if name in padded]
    plan.reorder([*places[:-1], channel, *places[-1:], along])
    share_out(plan, nest, [*places[:-1], channel])

    taps, depth = len(window.taps), 2 if dots.SMLAD in dots.dots_of(plan.machine.dot) else 1
    is_short = window.count * taps <= SHORT_ROW
    unroll = window.count if is_short else max(UNROLLED_PRODUCTS // taps, 1)
    first, last = padded_ends(plan.state, window.image, lines[0]) if lines else (0, 0)
    if 0 < first + last <= min(MAX_BORDER, plan.size(*lines) - 1):
        before = {*plan.kernel.axes}
        plan.step(peel_ends.__name__, lines[0], first, last)
        for copy in plan.kernel.loops():
            if isinstance(copy, loop.ForOp) and copy.names[-1] not in before:
                plan.step(slide.__name__, copy.names[-1], unroll if is_short else 1, depth)
    plan.step(slide.__name__, along, unroll, depth)
    return True
