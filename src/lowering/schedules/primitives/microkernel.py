"""Handing the sums of an int8 product to a `Microkernel`, which wants packed operands."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.microkernels import STEP, Microkernel
from nnopt.lowering.analysis.contractions import integer_loads, sole_contraction
from nnopt.lowering.schedules.primitives.core import (
    ScheduleState,
    cut_after,
    primitive,
    require,
)
from nnopt.lowering.schedules.primitives.editing import (
    erase_unused,
    for_of,
    static_extent,
    substitute,
)
from nnopt.lowering.schedules.primitives.packing import Packing


@primitive
def microkernel(state: ScheduleState, column: str, row: str, columns: int, panels: int) -> None:
    """Compute a product of small integers and constant i8 weights in a microkernel.

    `column` and `row` are the last axes of the loop. The inputs that the rows read are widened into
    scratch memory, padding included (im2col), unless they are one row of bytes that lie end to
    end. Each call of the microkernel then leaves the sums for `panels` panels of `columns` in
    scratch, and the epilogue runs over those. The copy's axes are named `AXIS_copy`.
    """
    nest = for_of(state, column)
    require(nest.names[-2:] == [column, row] and len(nest.names) > 2, "the axes must end a loop")
    substitute(nest, {x.name: 0 for x in nest.axes.data if x.extent == 1}, state.kernel.extents)
    reduction = sole_contraction(nest)
    loads = integer_loads(reduction) if reduction else None
    require(loads is not None, "the loop must hold one sum of products of small integers")
    assert reduction is not None and loads is not None
    x, w = loads if column in index.variables(loads[1].offset) else loads[::-1]
    is_shared = column not in index.variables(*x.indices) and row not in index.variables(*w.indices)
    require(is_shared, "the rows must share the weights, and the columns the inputs")
    require(
        not any(isinstance(op, loop.StoreOp) and op.buffer is x.buffer for op in nest.walk()),
        "the inputs are written",
    )
    extents = [static_extent(state, name) for name in reduction.names]
    filters, depth = static_extent(state, column), index.static_size(index.product(extents))
    rows = index.static_size(state.largest_extent(row))
    require(min(columns, panels, rows, filters, depth) > 0, "every count must be positive")
    in_place = rows == 1 and lies_in_steps(x, reduction)
    dtype = loop.dtype_of(x.result) if in_place else I16
    kernel = Microkernel(rows, columns, -(-depth // STEP), dtype)
    require(kernel.fits, "the tile does not fit in the registers")

    names = ("group", "panel", "lane", "tile_row", "step", "byte", "member")
    names = tuple(loop.unused_name(name, state.kernel.axes) for name in names)
    group, panel, lane, tile_row, step, byte, member = map(index.variable, names)
    position = index.delinearize(STEP * step + byte, tuple(extents))
    along_sum = dict(zip(reduction.names, position, strict=True))
    count = -(-filters // columns)
    panels = min(panels, count)

    start = cut_after(nest, nest.names[-3])
    if in_place:
        ranges = {**state.kernel.extents, str(step): kernel.steps, str(byte): STEP}
        inputs = x.clone()
        inputs.map_indices(lambda i: index.substitute(i, {**along_sum, row: 0}, ranges))
    else:
        copy = _im2col(kernel, x, state.axis(row), reduction.axes.data)
        Rewriter.insert_op(copy, start)
        inputs = loop.LoadOp.of(copy[0].results[0], kernel.input_position(tile_row, step, byte))
    offset = index.substitute(w.offset, {**along_sum, column: columns * panel + lane})
    inner = {str(panel): count, str(step): kernel.steps, str(lane): columns, str(byte): STEP}
    packed, outer = _pack(state, w, index.rejoin(offset), inner)
    weights = loop.LoadOp.of(packed, [*outer, panels * group + panel, step, lane, byte])

    sums = loop.AllocOp.of(loop.BufferType.of(I32, [panels * columns, rows]))
    total = _sum_of_products(
        inputs, weights, [Axis(str(step), kernel.steps), Axis(str(byte), STEP)]
    )
    store = loop.StoreOp.of(total.result, sums.result, [columns * panel + lane, tile_row])
    in_group = panels if count % panels == 0 else index.minimum(panels, count - panels * group)
    axes = [Axis(str(panel), in_group, AxisKind.MICROKERNEL), Axis(str(lane), columns)]
    products = loop.ForOp.of([*axes, Axis(str(tile_row), rows)], Block([total, store]))

    state.step("split", column, panels * columns, str(group), str(member))
    epilogue = cut_after(state.loop_of(str(group)), str(group))
    Rewriter.insert_op([sums, products], epilogue)
    Rewriter.replace_op(reduction, loop.LoadOp.of(sums.result, [member, index.variable(row)]))
    erase_unused(nest)


def lies_in_steps(x: loop.LoadOp, reduction: loop.ReduceOp) -> bool:
    """Whether a sum reads whole words of bytes that lie end to end, as in a dense layer."""
    summed = [axis for axis in reduction.axes.data if axis.extent != 1]
    if x.is_padded or loop.dtype_of(x.result).itemsize != 1 or len(summed) != 1:
        return False
    return summed[0].extent % STEP == 0 and index.stride_along(x.offset, summed[0].name) == 1


def _im2col(
    kernel: Microkernel, x: loop.LoadOp, row: Axis, summed: Sequence[Axis]
) -> list[Operation]:
    """Returns the scratch memory, and the loops that fill it. Zeros complete the last step."""
    patches = loop.AllocOp.of(loop.BufferType.of(I16, kernel.input_shape))

    def stored(value: SSAValue, row: Index, position: Index) -> Operation:
        at = kernel.input_position(row, position // STEP, position % STEP)
        return loop.StoreOp.of(value, patches.result, at)

    axes = [Axis(f"{axis.name}_copy", axis.extent) for axis in (row, *summed)]
    at = [index.variable(axis.name) for axis in axes]
    extents = tuple(axis.extent for axis in summed)
    depth = index.static_size(index.product(extents))
    if row.extent != kernel.rows:  # A short tile repeats its last row.
        axes[0] = Axis(axes[0].name, kernel.rows)
    source = at[0] if row.extent == kernel.rows else index.minimum(at[0], row.extent - 1)
    values = dict(zip((axis.name for axis in (row, *summed)), [source, *at[1:]], strict=True))
    load = x.clone()
    load.map_indices(lambda i: index.substitute(i, values))
    body: list[Operation] = [load]
    if loop.dtype_of(load.result) != I16:
        body.append(loop.ComputeOp.of("cast", [load.result], I16))
    body.append(stored(body[-1].results[0], at[0], index.linearize(at[1:], extents)))
    zero = loop.LiteralOp.of(0, I16)
    missing = range(depth, STEP * kernel.steps)
    zeros = [stored(zero.result, n, position) for n in range(kernel.rows) for position in missing]
    return [patches, *[zero][: len(zeros)], *zeros, loop.ForOp.of(axes, Block(body))]


def _pack(
    state: ScheduleState, w: loop.LoadOp, offset: Index, inner: dict[str, int]
) -> tuple[SSAValue, Shape]:
    """Returns the packed weights, and the axes that lead them, such as a convolution's groups.

    What lies past the last filter gives sums that nothing reads. Past the depth it meets zeros.
    """
    require(w.buffer in state.kernel.args and w.buffer.has_one_use(), "the weights are shared")
    argument = state.kernel.args.index(w.buffer)
    is_constant = argument in state.constants and argument not in state.packings
    require(is_constant and loop.dtype_of(w.result) == I8, "the weights must be constants of i8")
    require(not w.is_padded and not index.symbols(offset), "the weights must have one plain load")
    outer = [name for name in state.kernel.axes if name in index.variables(offset)]
    shape = (*(static_extent(state, name) for name in outer), *inner.values())
    state.packings[argument] = Packing(offset, (*outer, *inner), shape)
    packed = Rewriter.replace_value_with_new_type(w.buffer, loop.BufferType.of(I8, shape))
    return packed, tuple(map(index.variable, outer))


def _sum_of_products(a: loop.LoadOp, b: loop.LoadOp, axes: Sequence[Axis]) -> loop.ReduceOp:
    factors = [loop.ComputeOp.of("cast", [load.result], I32) for load in (a, b)]
    product = loop.ComputeOp.of("mul", [x.result for x in factors], I32)
    return loop.ReduceOp.of("add", axes, Block([a, b, *factors, product]), product.result)
