"""Handing the sums of an int8 product to a `Microkernel`, which wants packed operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.microkernels import STEP, Form, Microkernel
from nnopt.lowering.analysis.contractions import integer_loads, sole_contraction
from nnopt.lowering.schedules.primitives.core import ScheduleState, cut_after, primitive, require
from nnopt.lowering.schedules.primitives.editing import (
    erase_unused,
    for_of,
    is_written,
    static_extent,
    substitute,
)
from nnopt.lowering.schedules.primitives.packing import Packing
from nnopt.lowering.schedules.primitives.scaled_sums import (
    InHalfwords,
    ScaledSums,
    scaled_input,
    scaled_weight,
)

Ops = list[Operation]
"""The last op gives the value that the others lead up to."""


@primitive
def microkernel(state: ScheduleState, column: str, row: str, columns: int, panels: int) -> None:
    """Compute a product of small integers and constant i8 weights in a microkernel.

    `column` and `row` are the last axes of the loop. The inputs that the rows read are widened into
    scratch memory, padding included (im2col), unless they are one row of bytes that lie end to
    end. Each call of the microkernel then leaves the sums for `panels` panels of `columns` in
    scratch, and the epilogue runs over those. The copy's axes are named `AXIS_copy`.
    """
    _Product.of(state, column, row).rewrite(columns, panels, None)


@primitive
def scaled_microkernel(
    state: ScheduleState, column: str, row: str, columns: int, panels: int
) -> None:
    """Like `microkernel`, but half of the weights are multiplied without being widened."""
    product = _Product.of(state, column, row)
    scaling = ScaledSums.of(state, product.total, product.x, product.w, column)
    require(scaling is not None, "the sums cannot be scaled")
    product.rewrite(columns, panels, scaling)


def lies_in_steps(x: loop.LoadOp, reduction: loop.ReduceOp) -> bool:
    """Whether a sum reads whole words of bytes that lie end to end, as in a dense layer."""
    summed = [axis for axis in reduction.axes.data if axis.extent != 1]
    if x.is_padded or loop.dtype_of(x.result).itemsize != 1 or len(summed) != 1:
        return False
    return summed[0].extent % STEP == 0 and index.stride_along(x.offset, summed[0].name) == 1


@dataclass(frozen=True)
class _Product:
    state: ScheduleState
    nest: loop.ForOp
    total: loop.ReduceOp
    x: loop.LoadOp
    w: loop.LoadOp
    column: str
    row: str

    @staticmethod
    def of(state: ScheduleState, column: str, row: str) -> _Product:
        nest = for_of(state, column)
        require(nest.names[1:][-2:] == [column, row], "the axes must end a loop that has more")
        substitute(nest, {x.name: 0 for x in nest.axes.data if x.extent == 1}, state.kernel.extents)
        total = sole_contraction(nest)
        loads = integer_loads(total) if total else None
        require(loads is not None, "the loop must hold one sum of products of small integers")
        assert total is not None and loads is not None
        first, second = (index.variables(*load.indices) for load in loads)
        x, w = loads[::-1] if column in first or row in second else loads
        own = column in index.variables(*x.indices) or row in index.variables(*w.indices)
        require(not own, "the rows must share the weights, and the columns the inputs")
        require(not is_written(x.buffer), "the inputs are written")
        return _Product(state, nest, total, x, w, column, row)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(static_extent(self.state, name) for name in self.total.names)

    def rewrite(self, columns: int, panels: int, scaling: ScaledSums | None) -> None:
        state, depth = self.state, index.static_size(index.product(self.extents))
        filters = static_extent(state, self.column)
        rows = index.static_size(state.largest_extent(self.row))
        require(min(columns, panels, rows, filters, depth) > 0, "every count must be positive")
        in_place = rows == 1 and lies_in_steps(self.x, self.total)
        dtype = loop.dtype_of(self.x.result) if in_place else I16
        form = Form.SCALED if scaling else Form.PLAIN
        kernel = Microkernel(rows, columns, -(-depth // STEP), dtype, form)
        require(kernel.fits, "the tile does not fit in the registers")
        count = -(-filters // columns)
        panels = min(panels, count)

        stems = ("group", "member", "panel", "lane", "tile_row", "step", "byte")
        names = [loop.unused_name(stem, state.kernel.axes) for stem in stems]
        group, member, panel, lane, row, step, byte = map(index.variable, names)
        in_group = panels if count % panels == 0 else index.minimum(panels, count - panels * group)
        tile = [Axis(str(lane), columns), Axis(str(row), rows)]
        summed = [Axis(str(step), kernel.steps), Axis(str(byte), STEP)]

        start = cut_after(self.nest, self.nest.names[-3])
        if in_place:
            inputs = _input(kernel, lambda n: self._load(0, [STEP * step + n]), byte)
        else:
            patches = loop.AllocOp.of(loop.BufferType.of(I16, kernel.input_shape))
            Rewriter.insert_op([patches, *self._im2col(kernel, patches)], start)
            inputs = [loop.LoadOp.of(patches.result, kernel.input_position(row, step, byte))]
        order = [Axis(str(panel), count), summed[0], tile[0], summed[1]]
        weights = self._packed_weights(kernel, order, panels * group)

        sums = loop.AllocOp.of(loop.BufferType.of(I32, [panels * columns, rows]))
        total = sum_of_products(inputs, weights, summed)
        store = loop.StoreOp.of(total.result, sums.result, [columns * panel + lane, row])
        axes = [Axis(str(panel), in_group, AxisKind.MICROKERNEL), *tile]
        state.step("split", self.column, panels * columns, str(group), str(member))
        epilogue = cut_after(state.loop_of(str(group)), str(group))
        Rewriter.insert_op([sums, loop.ForOp.of(axes, Block([total, store]))], epilogue)
        if scaling is not None:
            scaling.undo(state, self.total.result)
        result = loop.LoadOp.of(sums.result, [member, index.variable(self.row)])
        Rewriter.replace_op(self.total, result)
        erase_unused(state.kernel)

    def _load(self, row: Index, position: Sequence[Index]) -> loop.LoadOp:
        """`position` has an index for each axis of the sum, or else for its only long one."""
        if len(position) < len(self.extents):
            position = [0 if extent == 1 else position[0] for extent in self.extents]
        values = {self.row: row, **dict(zip(self.total.names, position, strict=True))}
        load = self.x.clone()
        load.map_indices(lambda i: index.substitute(i, values))
        return load

    def _im2col(self, kernel: Microkernel, patches: loop.AllocOp) -> Ops:
        """Returns the ops that fill the scratch memory. Zeros complete the last step."""

        def store(ops: Ops, row: Index, position: Index) -> Operation:
            at = kernel.input_position(row, position // STEP, position % STEP)
            return loop.StoreOp.of(ops[-1].results[0], patches.result, at)

        counts = zip((self.row, *self.total.names), (kernel.rows, *self.extents), strict=True)
        axes = [Axis(f"{name}_copy", count) for name, count in counts]
        row, *at = (index.variable(axis.name) for axis in axes)
        height = self.state.axis(self.row).extent
        source = row if height == kernel.rows else index.minimum(row, height - 1)
        last = max((n for n, extent in enumerate(self.extents) if extent > 1), default=0)
        value = _input(
            kernel, lambda n: self._load(source, [*at[:last], n, *at[last + 1 :]]), at[last]
        )
        if loop.dtype_of(value[-1].results[0]) != I16:
            value.append(loop.ComputeOp.of("cast", value[-1].results, I16))
        flat = index.linearize(at, self.extents)
        copy = loop.ForOp.of(axes, Block([*value, store(value, row, flat)]))
        zero: Ops = [loop.LiteralOp.of(0, I16)]
        missing = range(index.static_size(index.product(self.extents)), STEP * kernel.steps)
        return [*zero, *(store(zero, n, k) for n in range(kernel.rows) for k in missing), copy]

    def _packed_weights(self, kernel: Microkernel, order: Sequence[Axis], first: Index) -> Ops:
        """Packs the weights, and returns the ops that read them from the panel `first` on.

        What lies past the last filter gives sums that nothing reads. Past the depth it meets zeros.
        """
        state, w = self.state, self.w
        require(w.buffer in state.kernel.args and w.buffer.has_one_use(), "the weights are shared")
        argument = state.kernel.args.index(w.buffer)
        is_constant = argument in state.constants and argument not in state.packings
        require(is_constant and loop.dtype_of(w.result) == I8, "the weights must be constant i8")
        require(not w.is_padded and not index.symbols(w.offset), "the weights' load must be plain")
        panel, step, lane, byte = (index.variable(axis.name) for axis in order)
        position = index.delinearize(STEP * step + byte, self.extents)
        values = dict(zip(self.total.names, position, strict=True))
        values[self.column] = kernel.columns * panel + lane
        offset = index.rejoin(index.substitute(w.offset, values))
        outer = [name for name in state.kernel.axes if name in index.variables(offset)]
        axes = [*map(state.axis, outer), *order]
        require(not index.variables(*(x.extent for x in axes)), "the weights must have a shape")
        shape = tuple(index.static_size(axis.extent) for axis in axes)
        packing = Packing(offset, tuple(axis.name for axis in axes), shape)
        state.packings[argument] = InHalfwords(packing) if kernel.is_scaled else packing
        size = kernel.weights.itemsize
        kind = loop.BufferType.of(kernel.weights, (*shape[:-1], STEP // size))
        at = [*map(index.variable, outer), first + panel, step, lane, byte // size]
        load = loop.LoadOp.of(Rewriter.replace_value_with_new_type(w.buffer, kind), at)
        return [load, *scaled_weight(load.result, byte)] if kernel.is_scaled else [load]


def _input(kernel: Microkernel, load: Callable[[Index], loop.LoadOp], position: Index) -> Ops:
    if not kernel.is_scaled:
        return [load(position)]
    a, b = (load(2 * (position // 2) + n) for n in range(2))
    return [a, b, *scaled_input(a.result, b.result, position)]


def sum_of_products(a: Ops, b: Ops, axes: Sequence[Axis]) -> loop.ReduceOp:
    factors = [loop.ComputeOp.of("cast", ops[-1].results, I32) for ops in (a, b)]
    product = loop.ComputeOp.of("mul", [x.result for x in factors], I32)
    return loop.ReduceOp.of("add", axes, Block([*a, *b, *factors, product]), product.result)
