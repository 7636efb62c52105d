"""The GPU schedule for matrix products and, as implicit products, for convolutions.

The axes that only one operand has are merged into rows, those of the other into columns, and the
sum's into a depth. A block takes a tile of rows by columns and goes down the depth in steps. Each
step copies a slab of both operands to shared memory, one step ahead of its use, and adds their
product to totals in registers, on which the epilogue then runs. A convolution's padding and
strides are only the indices of that copy, so its im2col is implicit. If there are too few tiles to
fill the device, groups of a block's threads share each step's terms, or rfactor cuts the depth into
slices that a second launch adds up. Dynamic rows or columns get a version for each range of sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from nnopt.dialects import dots, index, loop
from nnopt.lowering.analysis.contractions import narrow_operands, operands_of, sole_contraction
from nnopt.lowering.schedules.gpu.plan import GpuPlan, runs_along
from nnopt.lowering.schedules.gpu.streaming import schedule_elementwise
from nnopt.lowering.schedules.gpu.tile_costs import Problem, TileChoice, best_choice, choices_for
from nnopt.lowering.schedules.gpu.tile_versions import choose_versions
from nnopt.lowering.schedules.gpu.tiles import BlockTile, Unit, finest_share
from nnopt.lowering.schedules.primitives import editing

MIN_SIDE = 4
"""With fewer rows or columns, an operand is hardly reused, and the product is a set of sums."""

UNROLLED_DEPTH = 32
"""With more terms written out, the code of a step would crowd the instruction cache."""

FEW_TERMS = 3
"""The operands of this many take fewer registers than the largest tile's totals."""

LONG_SLICE = 512
"""Storing a partial result and loading it again costs little beside this many multiplications."""

ROOMY_REGISTERS = 104
"""A tile that needs no more has room for the operands of its epilogue, within 128."""

SECTOR = 8
"""The float32 elements in the 32 bytes that memory moves at the least."""


@dataclass(frozen=True)
class _MatmulAxes:
    batch: list[str]
    rows: list[str]
    columns: list[str]
    operands: list[SSAValue]
    """The operand of the rows comes first, and that of the columns second."""


def schedule_contraction(plan: GpuPlan, nest: loop.LoopOp) -> bool:
    reduction = sole_contraction(nest)
    if reduction is None or not reduction.names or not plan.is_independent(nest):
        return False
    in_a, in_b = (editing.axes_used(operand, nest) for operand in operands_of(reduction))
    plan.separate_groups(editing.loads_in(reduction), in_a & in_b & {*nest.names})
    match = _take_apart(nest, reduction)
    if match is None or min(plan.size(*match.rows), plan.size(*match.columns)) < MIN_SIDE:
        return False
    problem = _problem(plan, reduction, match)
    if problem is None or not choices_for(problem, plan.machine):
        return False

    along_depth = problem.unit != Unit.FMA and bool(narrow_operands(match.operands))
    _pack_constants(plan, reduction, match, along_depth)
    plan.reorder([*match.batch, *match.rows, *match.columns])
    sides = plan.merge(match.rows, "rows"), plan.merge(match.columns, "columns")
    axes = *sides, plan.merge_sum(reduction, "depth")
    dynamic = [name for name in (*match.batch, *axes) if index.symbols(plan.extent(name))]
    if len(dynamic) != 1 or dynamic[0] not in sides:
        return _tile_product(plan, axes, best_choice(problem, plan.machine))
    extent, are_rows = plan.extent(dynamic[0]), dynamic[0] == sides[0]
    choices, limits = choose_versions(problem, extent, are_rows, plan.machine)
    if not limits:
        return _tile_product(plan, axes, choices[0])
    plan.step("versions", dynamic[0], *limits)
    return all(_tile_product(plan, axes, choice, f"_v{n}") for n, choice in enumerate(choices))


def _tile_product(
    plan: GpuPlan, axes: Sequence[str], choice: TileChoice, version: str = ""
) -> bool:
    """Schedules the loop of these rows, columns and depth, whose names `version` is added to."""
    rows, columns, depth = (name + version for name in axes)
    nest, tile = plan.state.loop_of(rows), choice.tile
    step, k = plan.split(depth, tile.depth, "step", f"term{version}")
    finish = None
    if choice.slices > 1:
        part, step = plan.split(step, -(-plan.size(step) // choice.slices), "slice", "turn")
        plan.step("partial", part)
        finish, nest = nest, plan.state.loop_of(part)
    ragged = plan.extent(rows) % tile.rows != 0 or plan.extent(columns) % tile.columns != 0
    _, row = plan.whole_tiles(rows, tile.rows, "band", f"row{version}")
    panel, column = plan.whole_tiles(columns, tile.columns, "panel", f"column{version}")
    grid = [name for name in nest.names if name not in (row, column)]
    plan.reorder([*grid, row, column])
    plan.step("block", *grid)
    plan.step("chunk", step, panel)

    stage_operands(plan, step, row, column, k, tile)
    # With no loop around them, LLVM moves each row's products under the test for its store, and
    # all their operands then wait in registers.
    keeps_loop = ragged and plan.extent(step) == 1
    if tile.groups == 1:
        for suffix in ("_clear", "", "_finish"):
            share_tile(plan, row + suffix, column + suffix, tile, keeps_loop)
    else:
        _share_among_groups(plan, row, column, k, tile)
    plan.step("in_registers", f"{row}_t")
    if finish is None and (tile.groups > 1 or tile.registers <= ROOMY_REGISTERS):
        plan.step("preload", f"{row}_finish_t", f"{row}_clear_t")
    if plan.extent(step) != 1:
        plan.step("pipeline", step)
    return finish is None or schedule_elementwise(plan, finish)


def _share_among_groups(plan: GpuPlan, row: str, column: str, k: str, tile: BlockTile) -> None:
    plan.step("share_sum", k, tile.groups)
    plan.step("in_shared", f"{row}_handed", tile.handed_padding)
    for suffix in ("_clear", "", "_handed"):
        share_tile(plan, row + suffix, column + suffix, tile)
        plan.step("widen", f"{row}{suffix}_group")
    last = finest_share(tile.rows, tile.columns, tile.threads)
    assert last is not None
    plan.step("distribute", f"{row}_finish", f"{column}_finish", last.own_rows, last.own_columns)


def _problem(plan: GpuPlan, reduction: loop.ReduceOp, match: _MatmulAxes) -> Problem | None:
    dtype, narrow = loop.dtype_of(reduction.result), narrow_operands(match.operands)
    depth = index.product(axis.extent for axis in reduction.axes.data)
    if index.variables(depth) or depth == 0:
        return None
    is_dynamic = bool(index.symbols(*plan.kernel.extents.values()))
    return Problem(
        batch=plan.likely(*match.batch),
        rows=plan.likely(*match.rows),
        columns=plan.likely(*match.columns),
        depth=index.size_hint(depth),
        unit=_unit(plan.machine, narrow or match.operands),
        itemsize=loop.dtype_of(narrow[0]).itemsize if narrow else dtype.itemsize,
        total_itemsize=dtype.itemsize,
        shortest_slice=_shortest_slice(plan, match) if is_dynamic else 0,
        is_dynamic=is_dynamic,
    )


def _shortest_slice(plan: GpuPlan, match: _MatmulAxes) -> float:
    """Dynamic sizes may turn out large, so the partial results must not outgrow an operand."""
    sides = (index.product(map(plan.extent, side)) for side in (match.rows, match.columns))
    return max(LONG_SLICE, min(index.bounds(side).high for side in sides))


def _unit(machine: loop.GpuMachine, operands: Sequence[SSAValue]) -> Unit:
    instruction = dots.fastest(machine, *map(loop.dtype_of, operands)) or dots.FMA
    return Unit.MMA if instruction.rows > 1 else Unit.DOT if instruction.depth > 1 else Unit.FMA


def _take_apart(nest: loop.LoopOp, reduction: loop.ReduceOp) -> _MatmulAxes | None:
    """Sorts the axes into batch, rows and columns. The result is contiguous along the columns."""
    operands = operands_of(reduction)
    in_a, in_b = (editing.axes_used(operand, nest) for operand in operands)
    rows = [name for name in nest.names if name in in_a - in_b]
    columns = [name for name in nest.names if name in in_b - in_a]
    if not rows or not columns:
        return None
    if any(runs_along(store, rows[-1]) for store in editing.stores_in(nest)):
        rows, columns, operands = columns, rows, operands[::-1]
    batch = [name for name in nest.names if name not in (*rows, *columns)]
    return _MatmulAxes(batch, rows, columns, operands)


def _pack_constants(
    plan: GpuPlan, reduction: loop.ReduceOp, match: _MatmulAxes, along_depth: bool
) -> None:
    """Lay weights out as shared memory wants them, so that the copy is of whole vectors."""
    for operand, side in zip(match.operands, (match.rows, match.columns), strict=True):
        inner = [*side, *reduction.names] if along_depth else [*reduction.names, *side]
        for load in editing.sources(operand, reduction):
            if not isinstance(load, loop.LoadOp) or not plan.can_pack(load):
                continue
            used, position = index.variables(load.offset), plan.argument_of(load)
            names = [name for name in (*match.batch, *inner) if name in used]
            extents = tuple(map(plan.extent, names))
            if position is not None and load.offset != index.linearize(
                map(index.variable, names), extents
            ):
                plan.step("pack", position, *names)


def stage_operands(
    plan: GpuPlan, within: str, row: str, column: str, k: str, tile: BlockTile
) -> None:
    """Bring both operands through shared memory, with all the block's threads copying.

    For FMAs a tile has the depth first, so that a thread reads its rows or columns as vectors.
    Tensor cores read single words, and take a tile whichever way it lies in memory. A dot
    product reads words of four terms, so there the depth is last.
    """
    reduction = editing.reduction_of(plan.state, k)
    around = plan.state.loop_of(within)
    layouts, deep = [], []
    for side in (row, column):
        (operand,) = (x for x in operands_of(reduction) if side in editing.axes_used(x, around))
        loads = [op for op in editing.sources(operand, around) if isinstance(op, loop.LoadOp)]
        main = max(loads, key=plan.moved, default=None)
        deep.append(main is not None and runs_along(main, k) and not runs_along(main, side))
        stays = tile.unit == Unit.MMA or (side == row and tile.keeps_rows and plan.size(k) % 8 == 0)
        layouts += [side, k] if tile.unit == Unit.DOT or (deep[-1] and stays) else [k, side]
    # One mma takes up to 16 terms. Rows of dots must be an even number of words before padding.
    terms = {Unit.FMA: 1, Unit.DOT: 8, Unit.MMA: 16}[tile.unit]
    plan.step("stage", within, *layouts, terms * tile.groups)
    for side, suffix, along_depth in zip((row, column), "ab", deep, strict=True):
        if f"{side}_{suffix}" in plan.kernel.axes:
            _share_copy(plan, f"{side}_{suffix}", f"{k}_{suffix}", along_depth, tile)


def _share_copy(plan: GpuPlan, side: str, k: str, along_depth: bool, tile: BlockTile) -> None:
    copy = plan.state.loop_of(side)
    (store,) = editing.stores_in(copy)
    itemsize, fastest = loop.buffer_type(store.buffer).dtype.itemsize, k if along_depth else side
    moving = [op for op in editing.loads_in(copy) if fastest in index.variables(op.offset)]
    most = max(plan.size(side, k) // tile.threads, 1)  # Narrower vectors keep all threads busy.
    most = min(most, 4) if tile.unit == Unit.DOT else most
    lanes = plan.lanes([max(moving, key=plan.moved)], fastest, most) if moving else 1
    order = copy.names
    if tile.unit == Unit.MMA:
        # A fragment is 8 rows by 4 words. Either padding puts those in 32 different banks.
        padding = 16 // itemsize if along_depth else 8
    elif tile.unit == Unit.DOT:
        # With an odd number of words in a row, the rows that a warp reads lie in different banks.
        padding, order = 4, [side, k] if along_depth else [k, side]
    elif along_depth and order == [side, k]:
        padding = 4  # A warp reads rows that are 4 apart, which this puts in different banks.
    elif along_depth:
        # The copy turns the slab. A warp takes one sector from each of 16 rows, and with rows
        # longer by 4, its two halves store to different banks.
        padding, order = 4, [side, k]
        if plan.size(k) > SECTOR and plan.size(k) % SECTOR == 0:
            sectors, k = plan.split(k, SECTOR, f"{k}_sector", f"{k}_word")
            order = [sectors, side, k]
    else:
        padding = 0
    plan.step("in_shared", side, padding)
    plan.reorder(order)
    plan.step("spread", plan.merge(order, f"{side}_cell"), tile.threads, lanes)


def share_tile(
    plan: GpuPlan, row: str, column: str, tile: BlockTile, keeps_loop: bool = False
) -> None:
    if tile.unit == Unit.MMA:
        warps = tile.rows // tile.own_rows, tile.columns // tile.own_columns
        plan.step("fragments", row, column, *warps)
        return
    sums = [x for x in editing.inner_loops(plan.state.loop_of(row)) if isinstance(x, loop.ReduceOp)]
    plan.step("distribute", row, column, tile.own_rows, tile.own_columns)
    for reduction in sums:
        name = reduction.names[0]
        if tile.unit == Unit.DOT:
            name, word = plan.split(name, 4, "word", "byte")
            plan.step("dot", word)
        if (terms := plan.size(name)) > (FEW_TERMS if keeps_loop else UNROLLED_DEPTH):
            run = max(n for n in range(1, min(terms, UNROLLED_DEPTH) // 2 + 1) if terms % n == 0)
            name = plan.split(name, run, f"{name}_run", f"{name}_term")[1]
        plan.step("unroll", name)
