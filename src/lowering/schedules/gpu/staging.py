"""The primitives that bring the operands of a sum of products through shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.analysis.contractions import narrow_operands, operands_of
from nnopt.lowering.schedules.gpu.placing import allocate
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState, cut_after, primitive, require
from nnopt.lowering.schedules.primitives.recomputation import scratch_stored_by

MOST_PRELOADED = 20
"""These elements are a bias and a residual for a thread's tile of 4 by 4."""


@primitive
def stage(
    state: ScheduleState, within: str, a0: str, a1: str, b0: str, b1: str, multiple: int
) -> None:
    """In each iteration of `within`, compute a sum's operands into `a[a0, a1]` and `b[b0, b1]`.

    The axis that both name is the sum's. Zeros fill it up to its full extent and to a `multiple`.
    The loops that fill them have axes ending in `_a` and `_b`. Narrow operands stay narrow.
    """
    common = {a0, a1} & {b0, b1}
    require(len(common) == 1 and a0 != a1 and b0 != b1, "the tiles must share one axis")
    (depth,) = common
    reduction, owner = editing.reduction_of(state, depth), editing.for_of(state, within)
    operands = operands_of(reduction)
    require(bool(operands) and reduction.names == [depth], f"{depth} must be a sum of products")
    require(owner.is_ancestor(reduction), f"the sum must lie inside {within}")
    place = cut_after(owner, within)
    owner = editing.for_of(state, within)
    outer = {axis.name for axis in loop.axes_around(owner)} | {*owner.names}
    if not editing.axes_used(operands[0], owner) <= outer | {a0, a1}:
        operands.reverse()
    values = narrow_operands(operands) or operands

    longest = state.largest_extent(depth)
    require(multiple > 0 and isinstance(longest, int), f"{depth} must have a fixed largest extent")
    staged: list[SSAValue] = []
    body, full = Block(), Axis(depth, index.ceil_div(longest, multiple) * multiple)
    for value, axes, suffix in zip(values, ((a0, a1), (b0, b1)), "ab", strict=True):
        require(
            editing.axes_used(value, owner) <= outer | {*axes}, "list every axis of each operand"
        )
        tile = _fill_tile(state, value, owner, axes, full, suffix, place)
        body.add_op(load := loop.LoadOp.of(tile, [*map(index.variable, axes)]))
        staged.append(load.result)
    if values is not operands:
        staged = [_compute(body, "cast", [x], reduction.result) for x in staged]
    product = _compute(body, "mul", staged, reduction.result)
    Rewriter.replace_op(reduction, loop.ReduceOp.of("add", [full], body, product))
    editing.erase_unused(owner)


def _compute(body: Block, function: str, args: list[SSAValue], like: SSAValue) -> SSAValue:
    body.add_op(op := loop.ComputeOp.of(function, args, loop.dtype_of(like)))
    return op.result


def _fill_tile(
    state: ScheduleState,
    value: SSAValue,
    owner: loop.ForOp,
    names: tuple[str, str],
    terms: Axis,
    suffix: str,
    place: InsertPoint,
) -> SSAValue:
    ops = editing.sources(value, owner)
    loads = [op for op in ops if isinstance(op, loop.LoadOp)]
    depth, length, full = terms.name, state.axis(terms.name).extent, terms.extent
    at: list[Index] = [*map(index.variable, names)]
    if ops == loads and loads and editing.is_inside(loads[0].buffer, owner):
        require(loads[0].indices == at and length == full, "the operand is in scratch already")
        return loads[0].buffer
    require(editing.can_recompute(ops), "an operand cannot be computed ahead")
    axes = [Axis(n, full if n == depth else editing.static_extent(state, n)) for n in names]

    body, dtype = Block(), loop.dtype_of(value)
    element = editing.copy_value(value, owner, body)
    if length != full:
        k = index.variable(depth)
        inside = editing.clamped(k, length, editing.grain_of(length))
        for op in body.ops:
            editing.substitute(op, {depth: inside}, state.kernel.extents | {depth: full})
        zero, past = editing.literal(0, dtype), index.maximum(k - length + 1, 0)
        choice = loop.ChooseOp.of(past, [element, zero[-1].results[0]])
        body.add_ops([*zero, choice])
        element = choice.result
    tile = loop.AllocOp.of(loop.BufferType.of(dtype, [axis.extent for axis in axes]))
    tile.result.name_hint = f"{suffix}_tile"
    body.add_op(loop.StoreOp.of(element, tile.result, at))
    filling = loop.ForOp.of(axes, body)
    editing.rename_axes(filling, suffix)
    used = editing.free_axes(filling)
    serial = all(axis.kind == AxisKind.ORDERED for axis in owner.axes.data)
    once = serial and used.isdisjoint(owner.names) and owner.parent_op() is not state.kernel
    Rewriter.insert_op([tile, filling], InsertPoint.before(owner) if once else place)
    return tile.result


@primitive
def pipeline(state: ScheduleState, axis: str) -> None:
    """Double buffering, for a loop that fills shared tiles and then has one thread loop use them.

    Each step loads the next tiles into registers, computes on the present ones while the loads
    are under way, and stores into the other half of shared memory. It needs only one barrier.
    """
    steps = editing.for_of(state, axis)
    ops = list(steps.body.block.ops)
    tiles = [op for op in ops if isinstance(op, loop.AllocOp)]
    nests = [op for op in ops if isinstance(op, loop.ForOp) and op.names]
    shaped = steps.names == [axis] and len(nests) > 1 and len(tiles) + len(nests) == len(ops)
    require(shaped, f"{axis} must hold only tiles, the loops that fill them and one more")
    *fillings, work = nests
    threads = work.axes.data[0]
    alike = all(x.axes.data[0] == Axis(x.names[0], threads.extent, AxisKind.THREAD) for x in nests)
    require(alike and isinstance(threads.extent, int), "the loops must have the same threads")
    filled = [tile for filling in fillings for tile in scratch_stored_by(filling)]
    ahead = all(_can_run_ahead(filling) for filling in fillings) and filled == tiles
    require(ahead and {*tiles}.isdisjoint(scratch_stored_by(work)), "a tile cannot be filled ahead")

    step, count, extents = index.variable(axis), steps.axes.data[0].extent, state.kernel.extents
    for tile in tiles:
        both = allocate(tile.result, [2, *loop.buffer_type(tile.result).shape], "shared")
        Rewriter.insert_op(both, InsertPoint.before(steps))
        for access in editing.accesses_to(tile.result):
            editing.reindex(access, both.result, [step % 2, *access.at.data])
        Rewriter.erase_op(tile)
    for filling in fillings:
        steps.body.block.detach_op(filling)
        editing.substitute(filling, {filling.names[0]: index.variable(threads.name)}, extents)
        filling.set_axes([*map(_written_out, filling.axes.data[1:])])

    first = Block([filling.clone() for filling in fillings])
    start = loop.ForOp.of([threads, editing.guard(f"{axis}_any", count)], first)
    editing.substitute(start, {axis: 0}, extents)
    editing.rename_axes(start, "first")
    Rewriter.insert_op(start, InsertPoint.before(steps))

    for filling in fillings:
        editing.substitute(filling, {axis: step + 1}, extents)
    fetches = [_fetch(filling, threads, extents, steps) for filling in fillings]
    left = count - step - 1
    # In a loop of their own, the loads come before the barrier. After it, ptxas would move them
    # down among the products to save registers, and the wait for them would no longer be hidden.
    before = loop.ForOp.of([threads, editing.guard(f"{axis}_fetch", left)], Block(fetches))
    editing.rename_axes(before, "next")
    Rewriter.insert_op(before, InsertPoint.before(work))
    cut_after(work, threads.name)
    after = loop.ForOp.of([editing.guard(f"{axis}_commit", left)], Block(fillings))
    work.body.block.add_op(after)


def _written_out(axis: Axis) -> Axis:
    """An array stays in registers only if all its indices are constants."""
    return replace(axis, kind=AxisKind.INLINE) if axis.kind == AxisKind.PLAIN else axis


def _can_run_ahead(filling: loop.ForOp) -> bool:
    stores_scratch = len(editing.stores_in(filling)) == len(scratch_stored_by(filling))
    return stores_scratch and editing.can_recompute(filling.body.walk())


def _fetch(
    filling: loop.ForOp, threads: Axis, extents: index.Extents, steps: loop.ForOp
) -> loop.ForOp:
    """Take only the loads out of a loop, as any arithmetic on them would wait for memory."""
    axes = [threads, *filling.axes.data]
    shape = [index.bounds(axis.extent, extents).high for axis in axes]
    require(max(shape) < float("inf"), "a tile must have a fixed size")
    body = Block()
    for load in editing.loads_in(filling):
        held = _load_early(load, axes, [int(size) for size in shape], body)
        held.result.name_hint = "next"
        Rewriter.insert_op(held, InsertPoint.before(steps))
    return loop.ForOp.of(filling.axes.data, body)


def _load_early(
    load: loop.LoadOp, axes: Sequence[Axis], shape: Sequence[Index], into: Block
) -> loop.AllocOp:
    """Moves a load into another block, and returns the registers that hold its values meanwhile."""
    held, at = allocate(load.buffer, shape, "registers"), editing.variables_of(axes)
    into.add_ops([early := load.clone(), loop.StoreOp.of(early.result, held.result, at)])
    Rewriter.replace_op(load, loop.LoadOp.of(held.result, at))
    return held


@primitive
def preload(state: ScheduleState, axis: str, before: str) -> None:
    """Load ahead of an earlier loop what a thread loop reads of the inputs, such as a bias.

    The values wait in registers, so loads are taken, smallest first, only up to a limit.
    """
    nest, earlier = editing.for_of(state, axis), editing.for_of(state, before)
    threads, *own = nest.axes.data
    in_order = nest.parent is earlier.parent and earlier.is_before_in_block(nest)
    require(in_order, f"the loop of {axis} must come after that of {before}, and not inside it")
    require(threads.kind == AxisKind.THREAD, f"the loop of {axis} must start with a thread axis")
    require(all(isinstance(x.extent, int) for x in nest.axes.data), "the extents must be numbers")

    def moving(load: loop.LoadOp) -> list[Axis]:
        return [x for x in own if x.name in index.variables(*load.indices)]

    def count(load: loop.LoadOp) -> int:
        return index.static_size(index.product(x.extent for x in moving(load)))

    loads = (op for op in nest.body.block.ops if isinstance(op, loop.LoadOp) and not op.lookups)
    inputs = sorted((op for op in loads if not editing.is_written(op.buffer)), key=count)
    for number, elements in enumerate(accumulate(map(count, inputs))):
        if elements > MOST_PRELOADED:
            break
        axes = [threads, *moving(load := inputs[number])]
        held = _load_early(load, axes, [x.extent for x in axes], body := Block())
        fetch = loop.ForOp.of(axes, body)
        editing.rename_axes(fetch, f"early{number}")
        Rewriter.insert_op([held, fetch], InsertPoint.before(earlier))
