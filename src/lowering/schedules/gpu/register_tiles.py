"""The primitives that share a block's tile of a product among the registers of its threads."""

from __future__ import annotations

from dataclasses import replace

from nnopt.abi.gpu import WARP
from nnopt.dialects import index, loop
from nnopt.dialects.dots import MMA_F16, MMA_TF32
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.schedules.gpu.binding import require_whole_block
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState, primitive, require


@primitive
def distribute(state: ScheduleState, row: str, column: str, rows: int, columns: int) -> None:
    """Give each thread `rows` by `columns` of a tile, in squares of at most 4 by 4.

    A thread's squares are spread over the tile, so that neighbouring threads read neighbouring
    vectors.
    """
    height, width = (editing.static_extent(state, name) for name in (row, column))
    sizes = (1, 2, 4, 8, 16)
    require(rows in sizes and columns in sizes, "a thread has 1, 2, 4, 8 or 16 rows and columns")
    require(height % rows == width % columns == 0, "a thread's tile must divide the block's")
    down, across = height // rows, width // columns
    y, x = _place_of(index.variable(f"{row}_t"), down, across)
    tall, wide = min(rows, 4), min(columns, 4)
    own = {f"{row}_i": rows // tall, f"{column}_j": columns // wide}
    own |= {f"{row}_line": tall, f"{column}_lane": wide}
    i, j, line, lane = map(index.variable, own)
    values = {row: tall * (down * i + y) + line, column: wide * (across * j + x) + lane}
    _lay_out(state, row, column, down * across, own, values, vector=True)


def _place_of(thread: Index, down: int, across: int) -> tuple[Index, Index]:
    """Gives a thread's row and column among `down` by `across` threads.

    Shared memory serves a warp's 16-byte loads in two cycles, and not four, if each four threads
    in a row read only two addresses. So those form a square, and share both rows and columns. A
    warp is 4 threads down by 8 across, so that its stores to memory fill whole cache lines.
    """
    if down % 2 or across % 2:
        return thread // across, thread % across
    square, squares = thread // 4, across // 2
    y, x = square // squares, square % squares
    if across % 8 == down % 4 == 0 and across > 8:
        warp, warps = thread // WARP, across // 8
        y, x = 2 * (warp // warps) + square // 4 % 2, 4 * (warp % warps) + square % 4
    return 2 * y + thread // 2 % 2, 2 * x + thread % 2


@primitive
def fragments(state: ScheduleState, row: str, column: str, down: int, across: int) -> None:
    """Give a tile to `down` by `across` warps, as the 16 by 8 accumulators of `mma.sync`.

    Lane `4 g + q` of a warp holds rows `g` and `g + 8` of columns `2 q` and `2 q + 1`. If the loop
    holds a staged sum of products, that goes to the tensor cores.
    """
    height, width = (editing.static_extent(state, name) for name in (row, column))
    tall, wide = MMA_F16.rows, MMA_F16.columns or 1  # Those of TF32 are the same.
    whole = min(down, across) > 0 and height % (tall * down) == width % (wide * across) == 0
    require(whole, f"each warp must get whole fragments of {tall} by {wide}")
    sums = [op for op in editing.inner_loops(state.loop_of(row)) if isinstance(op, loop.ReduceOp)]
    for reduction in sums:
        _use_tensor_cores(state, reduction, row, column)
    own = {f"{row}_i": height // down // tall, f"{column}_j": width // across // wide}
    own |= {f"{row}_half": 2, f"{column}_lane": 2}
    i, j, half, lane = map(index.variable, own)
    t = index.variable(f"{row}_t")
    values = {
        row: height // down * (t // (WARP * across)) + tall * i + 8 * half + t % WARP // 4,
        column: width // across * (t // WARP % across) + wide * j + 2 * (t % 4) + lane,
    }
    _lay_out(state, row, column, WARP * down * across, own, values, vector=not sums)


def _use_tensor_cores(
    state: ScheduleState, reduction: loop.ReduceOp, row: str, column: str
) -> None:
    functions = [op.function.data for op in reduction.walk() if isinstance(op, loop.ComputeOp)]
    loads, depth = editing.loads_in(reduction), reduction.names[-1]
    uses = [index.variables(*load.indices) & {row, column} for load in loads]
    dtypes = {loop.dtype_of(load.result).name for load in loads}
    is_product = (functions, dtypes) in (
        (["mul"], {"float32"}),
        (["cast"] * 2 + ["mul"], {"float16"}),
    )
    is_staged = reduction.function.data == "add" and uses == [{row}, {column}] and is_product
    require(is_staged, "the sum must be of staged f32 or f16 products")
    size = (MMA_TF32 if "float32" in dtypes else MMA_F16).depth
    extent = editing.static_extent(state, depth)
    require(extent % size == 0, f"the extent of {depth} must be a multiple of {size}")
    axes = [
        Axis(f"{depth}_part", extent // size, AxisKind.UNROLL),
        Axis(f"{depth}_mma", size, AxisKind.MMA),
    ]
    part, within = editing.variables_of(axes)
    state.replace_axes([depth], axes, {depth: size * part + within})


def _lay_out(
    state: ScheduleState,
    row: str,
    column: str,
    threads: int,
    own: dict[str, int],
    values: dict[str, Index],
    vector: bool,
) -> None:
    """Replace a tile's two axes with the threads, and the axes of what each of them holds."""
    nest = editing.for_of(state, row)
    require_whole_block(state, row)
    *names, lane = own
    t = Axis(f"{row}_t", threads, AxisKind.THREAD)
    # Iterations cannot run side by side if a guard tells them apart.
    guards = [x.extent for op in editing.inner_loops(nest) for x in op.axes.data]
    guarded = index.variables(*(index.substitute(x, values, own) for x in guards))
    kind = AxisKind.UNROLL if guarded.isdisjoint(own) else AxisKind.INLINE
    last = Axis(lane, own[lane], kind)
    if vector and lane not in guarded and own[lane] > 1:
        last = replace(last, kind=AxisKind.VECTOR, lanes=own[lane])
    state.replace_axes([row, column], [t, *(Axis(n, own[n], kind) for n in names), last], values)
