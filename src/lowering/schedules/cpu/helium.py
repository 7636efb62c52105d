"""The schedules for Helium, the vector extension of Cortex-M: 8 registers of 16 bytes.

Its one dot product, `vmladava`, sums across a vector into a scalar register. So in a contraction
the lanes run along the sum, and four totals then make a vector for the epilogue. Other loops over
small integers get their lanes along the results. `llvm/byte_vectors.py` emits the sums.

Loops that these rules leave stay scalar. That includes all floats, since Helium flushes subnormals.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import BlockArgument

from nnopt.dialects import dots, index, loop
from nnopt.dialects.loop.nesting import MAX_TILE
from nnopt.lowering.analysis.byte_runs import (
    LANES,
    SHORTEST_RUN,
    VECTOR_BYTES,
    Run,
    run_loads,
    signed_byte_loads,
    step_of,
)
from nnopt.lowering.analysis.contractions import sole_contraction
from nnopt.lowering.analysis.word_arithmetic import looks_up_byte, stays_in_words
from nnopt.lowering.schedules.cpu.contiguity import contiguous_run
from nnopt.lowering.schedules.cpu.integer_products import (
    IntegerProduct,
    has_fixed_sizes,
    integer_product,
    whole_tiles,
)
from nnopt.lowering.schedules.cpu.microkernel import itemsize
from nnopt.lowering.schedules.cpu.vectorization import share_out
from nnopt.lowering.schedules.plan import CpuPlan, accesses, is_contiguous
from nnopt.lowering.schedules.primitives.core import ScheduleState, can_repeat, primitive, require
from nnopt.lowering.schedules.primitives.editing import reduction_of
from nnopt.lowering.schedules.primitives.peeling import padded_ends, peel_ends

ROW_COSTS = {1: 1.2, 2: 1.06, 3: 1.0}
"""The relative instructions for each result, by the rows of a tile."""

LONGEST_RUN = MAX_TILE // LANES

LINE = 8
"""So many pixels pay for loading a panel's weights before them."""

LARGEST_PATCH = 1280
"""The most bytes of scratch memory for the copies of a tile's windows."""


STRIP_COSTS = {16: 125, 8: 80, 4: 55}
"""About so many instructions compute this many channels of one pixel of a 3x3 depthwise layer."""

UNROLLED = 12
"""The most cells of a window, or vectors of a copy, that get code of their own."""

PEELED_RESULTS = 1000
"""Each pixel that is peeled off a row is a copy of the code, which so many results make up for."""


@primitive
def dot_across(state: ScheduleState, axis: str) -> None:
    """Run vectors along the last axis of a reduction, and sum across their lanes at every step."""
    reduction = reduction_of(state, axis)
    require(
        reduction.names[-1] == axis and run_loads(reduction, state.kernel.extents) is not None,
        f"{axis} must end an i32 sum of products of small integers, "
        f"and go through at least {SHORTEST_RUN} neighbouring elements of each",
    )
    state.replace_axes([axis], [replace(state.axis(axis), kind=loop.AxisKind.DOT)])


@primitive
def pair_products(state: ScheduleState, axis: str) -> None:
    """Unroll the last axis of a reduction, and add each two of its products in 16 bits."""
    reduction = reduction_of(state, axis)
    require(
        reduction.names[-1] == axis and _has_short_pairs(state, reduction),
        f"{axis} must end an i32 sum of signed bytes times constant bytes that are above -128",
    )
    state.replace_axes([axis], [replace(state.axis(axis), kind=loop.AxisKind.DOT16)])


def _has_short_pairs(state: ScheduleState, reduction: loop.ReduceOp) -> bool:
    """Of all pairs of products of signed bytes, only twice -128 times -128 overflows an i16."""
    buffers = (load.buffer for load in signed_byte_loads(reduction) or ())
    constants = (state.constants.get(x.index) for x in buffers if isinstance(x, BlockArgument))
    return any(x and all(blob.array.min(initial=0) > -128 for blob in x) for x in constants)


def _applies(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    is_loop = isinstance(nest, loop.ForOp) and bool(nest.names)
    return plan.machine.dot == dots.HELIUM and is_loop and has_fixed_sizes(nest)


# Contractions


def schedule_helium_product(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Schedule a convolution or a matrix product of small integers with `vmladava`."""
    if not _applies(plan, nest) or (layer := integer_product(plan, nest)) is None:
        return False
    reduction, batch, rows, column = layer.reduction, layer.batch, layer.rows, layer.column
    run = _run_of(plan, layer)
    copies = bool(rows) and _pays_to_copy(plan, layer, run)
    if not copies and plan.size(*run) < SHORTEST_RUN:
        return False
    epilogue = [access for access in accesses(nest) if access.parent_op() is nest]
    has_vectors = stays_in_words(nest) and all(is_contiguous(x, column) for x in epilogue)
    plan.reorder([*batch, *rows, column])
    if plan.can_pack(layer.w):
        used, position = index.variables(layer.w.offset), plan.argument_of(layer.w)
        assert position is not None
        plan.step("pack", position, *(name for name in plan.kernel.axes if name in used))

    summed = reduction.names if copies else run
    cover = Run.of(length := _piece_of(plan.size(*summed)), (layer.x, layer.w))
    if length < SHORTEST_RUN:
        return False
    steps = len(list(cover.last_steps()))
    is_whole = has_vectors and len(summed) == len(reduction.names)
    panel, lane = whole_tiles(plan, column, LANES, "panel", "lane")
    if is_whole and steps == 1 and not (cover.rounds or copies) and plan.size(*rows[-1:]) >= LINE:
        plan.reorder([panel, rows[-1], lane])  # The panel's weights then stay in registers.
        share_out(plan, nest, [*batch, *rows[:-1], panel])
    elif rows:
        line = plan.merge(contiguous_run(plan, nest, rows), "rows")
        patch_bytes = cover.length * itemsize(layer.x) * copies
        # A long sum takes its columns two at a time. A short one keeps its rows in registers.
        tallest = 3 if cover.rounds else 2 if steps <= 2 else 1
        tallest = min(tallest, LONGEST_RUN // length)
        height = _tile_height(plan.size(line), tallest if is_whole else 1, patch_bytes)
        tiles, row = whole_tiles(plan, line, height, "tiles", "row")
        plan.reorder([tiles, panel, row, lane])
        share_out(plan, nest, nest.names[:-3])
        if copies:
            _copy_windows(plan, layer.x, tiles, [row, *summed], run)
        plan.step("unroll", row)
    else:
        share_out(plan, nest, [*batch, panel])
    flat = plan.merge(summed, "flat")
    if length < plan.size(flat):
        _, flat = plan.split(flat, length, "pieces", "piece")
    plan.step(dot_across.__name__, flat)
    plan.step("vectorize", lane, LANES if has_vectors else 1)
    return True


def _run_of(plan: CpuPlan, layer: IntegerProduct) -> list[str]:
    """Gives the last axes of the sum, as far as they go through neighbours in both operands."""
    fixed = [layer.x] if plan.can_pack(layer.w) else [layer.x, layer.w]
    run: list[str] = []
    for name in reversed(layer.reduction.names):
        if any(step_of(x, name, plan.kernel.extents) != plan.size(*run) for x in fixed):
            break
        run.insert(0, name)
    return run


def _pays_to_copy(plan: CpuPlan, layer: IntegerProduct, run: Sequence[str]) -> bool:
    """A copy of a window is one long run, and is tested for padding once for all the filters."""
    names = layer.reduction.names
    can_copy = plan.can_pack(layer.w) and plan.argument_of(layer.x) is not None
    if not can_copy or plan.kernel.is_tiled or not {*names} <= index.variables(layer.x.offset):
        return False
    is_ragged = plan.size(*run) * itemsize(layer.x) % VECTOR_BYTES != 0
    fits = SHORTEST_RUN <= plan.size(*names) <= LARGEST_PATCH // itemsize(layer.x)
    return fits and len(run) < len(names) and (is_ragged or layer.x.is_padded)


def _piece_of(length: int) -> int:
    """A run that is too long for a register tile is cut into equal pieces."""
    return next(n for n in range(min(length, LONGEST_RUN), 0, -1) if length % n == 0)


def _tile_height(rows: int, tallest: int, patch_bytes: int) -> int:
    fitting = (n for n in ROW_COSTS if n <= min(rows, tallest) and n * patch_bytes <= LARGEST_PATCH)
    return min(fitting, key=lambda n: math.ceil(rows / n) * n * ROW_COSTS[n])


def _copy_windows(
    plan: CpuPlan, image: loop.LoadOp, tiles: str, axes: Sequence[str], run: Sequence[str]
) -> None:
    position, length = plan.argument_of(image), plan.size(*run)
    assert position is not None
    plan.step("cache", position, tiles, *axes)
    names = [f"{name}_copy{position}" for name in axes]
    if run:
        lanes = min(VECTOR_BYTES // itemsize(image), 1 << length.bit_length() - 1)
        names, along = names[: -len(run)], plan.merge(names[-len(run) :], "run")
        strip, lane = whole_tiles(plan, along, lanes, "strip", "lane")
        plan.step("vectorize", lane, lanes)
        names.append(strip)
    _unroll_last(plan, names)


def _unroll_last(plan: CpuPlan, names: Sequence[str]) -> None:
    """Unrolls as many of the last axes as stay within `UNROLLED` steps together."""
    if short := [name for n, name in enumerate(names) if plan.size(*names[n:]) <= UNROLLED]:
        plan.step("unroll", *short)


# Lanes along the results


def schedule_helium_lanes(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """Run the lanes along the last axis of a depthwise layer, a pool or an elementwise loop."""
    if not _applies(plan, nest) or not stays_in_words(nest):
        return False
    is_copy = all(isinstance(op, loop.AccessOp) for op in nest.body.block.ops)
    pixels = nest.names[-2:-1] if is_copy and plan.size(nest.names[-1]) < VECTOR_BYTES else []
    if pixels and (ends := _border(plan, nest, *pixels)):  # A row then is one run.
        plan.step(peel_ends.__name__, *pixels, *ends)
        nest = plan.state.loop_of(*pixels)
    # A window's loads outnumber the stores, which may be scattered if the result is transposed.
    windows = [x for x in accesses(nest) if x.parent_op() is not nest]
    along = [n for n in nest.names if windows and index.stride_along(windows[0].offset, n) == 1]
    plan.reorder([*(name for name in nest.names if name not in along[-1:]), *along[-1:]])
    run = contiguous_run(plan, nest, nest.names)
    kept = (x for x in accesses(nest) if not (along and isinstance(x, loop.StoreOp)))
    strided = [x for x in kept if not is_contiguous(x, run[-1])]
    loads = [x for x in strided if isinstance(x, loop.LoadOp) and plan.can_pack(x)]
    padded = index.variables(*(p.index or 0 for x in accesses(nest) for p in x.at.data if p.padded))
    if plan.size(*run) < LANES or loads != strided or not padded.isdisjoint(run):
        return False
    column = plan.merge(run, "flat")
    if _interleave_windows(plan, nest, column):
        return True
    values = [x for op in nest.body.walk() for x in op.results]
    lanes = max(VECTOR_BYTES // max((loop.dtype_of(x).itemsize for x in values), default=4), LANES)
    _, lane = whole_tiles(plan, column, lanes, "strip", "lane")
    for reduction in (op for op in nest.walk() if isinstance(op, loop.ReduceOp)):
        _unroll_last(plan, reduction.names)
    for load in loads:
        plan.pack(load, lane)
    if not (pixels and ends):
        share_out(plan, nest, nest.names[:-1])
    plan.step("vectorize", lane, lanes)
    return True


def _border(plan: CpuPlan, nest: loop.LoopOp, axis: str) -> tuple[int, int] | None:
    """Counts the pixels at each end of a row that meet the padding, if peeling them pays."""
    padded = [x for x in accesses(nest) if isinstance(x, loop.LoadOp) and x.is_padded]
    if len(padded) != 1 or plan.kernel.axes[axis].kind != loop.AxisKind.PLAIN:
        return None
    ends = padded_ends(plan.state, padded[0], axis)
    is_large = plan.size(*nest.names) >= PEELED_RESULTS * sum(ends)
    return ends if 0 < sum(ends) <= plan.size(axis) // 4 and is_large else None


def _interleave_windows(plan: CpuPlan, nest: loop.LoopOp, column: str) -> bool:
    """Lets a depthwise layer load whole vectors of channels, if it has enough of them."""
    reduction, size = sole_contraction(nest), plan.size(column)
    if reduction is None or not reduction.names or not _has_short_pairs(plan.state, reduction):
        return False
    operands, epilogue = accesses(reduction), [x for x in accesses(nest) if x.parent_op() is nest]
    weights = [x for x in operands if isinstance(x, loop.LoadOp) and plan.can_pack(x)]
    steps = [(x in weights, step_of(x, column, plan.kernel.extents)) for x in operands]
    if not all(step != 0 if is_packed else step == 1 for is_packed, step in steps):
        return False
    fitting = (width for width in STRIP_COSTS if width <= max(size, LANES))
    width = min(fitting, key=lambda width: math.ceil(size / width) * STRIP_COSTS[width])
    is_short = plan.size(reduction.names[-1]) <= UNROLLED
    if width == LANES or not is_short or not _can_interleave(plan, epilogue, column):
        return False
    pixels = nest.names[-2:-1]
    _, channel = whole_tiles(plan, column, width, "strip", "channel")
    share_out(plan, nest, nest.names[:-1])
    for load in weights:
        plan.pack(load, channel)
    cells = reduction.names if plan.size(*reduction.names) <= UNROLLED else reduction.names[-1:]
    plan.step(pair_products.__name__, plan.merge(cells, "cells"))
    _interleave(plan, epilogue, channel)
    if pixels and (ends := _border(plan, nest, *pixels)):
        plan.step(peel_ends.__name__, *pixels, *ends)
    return True


def _can_interleave(plan: CpuPlan, epilogue: Sequence[loop.AccessOp], column: str) -> bool:
    """Tells whether an epilogue stores bytes, and reads by channel only what can be packed."""

    def fits(access: loop.AccessOp) -> bool:
        step = step_of(access, column, plan.kernel.extents)
        if isinstance(access, loop.LoadOp):
            return step == 0 or plan.can_pack(access) or looks_up_byte(access)
        return step == 1 and loop.buffer_type(access.buffer).dtype.itemsize == 1

    return can_repeat(plan.state.loop_of(column)) and all(map(fits, epilogue))


def _interleave(plan: CpuPlan, epilogue: Sequence[loop.AccessOp], channel: str) -> None:
    """Deals the channels out among the vectors in turn, so that those narrow into one."""
    lane, part = plan.split(channel, plan.size(channel) // LANES, "lane", "part")
    plan.reorder([part, lane])
    for table in epilogue:
        if isinstance(table, loop.LoadOp) and lane in index.variables(table.offset):
            plan.pack(table, lane)
    plan.step("unroll", part)
    plan.step("vectorize", lane, LANES)
