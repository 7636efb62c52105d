"""Exact Winograd convolution of bytes within one kernel, for a core with little memory.

A tile of 2 by 2 results takes 16 products for each channel, and not 36. Unlike the graph pass
`winograd`, this keeps only one strip of tiles in scratch. The weights stay bytes in flash, and each
run transforms them into scratch too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop, nn
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32, U8, DType
from nnopt.dialects.formula import Known, Scalar, apply, choose
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.loop.formula_writer import FormulaWriter
from nnopt.dialects.microkernels import STEP, Form, Microkernel
from nnopt.lowering.analysis.contractions import integer_loads, sole_contraction
from nnopt.lowering.schedules.primitives.core import ScheduleState, cut_after, primitive, require
from nnopt.lowering.schedules.primitives.editing import (
    erase_unused,
    for_of,
    is_written,
    left_shifted,
    static_extent,
)
from nnopt.lowering.schedules.primitives.microkernel import sum_of_products

TILE, WINDOW = 2, 3
POINTS = TILE + WINDOW - 1
SCALE_BITS = 2
"""The transforms multiply each sum by 4. A microkernel is too short for that to overflow."""


def slides_with(x: loop.LoadOp, axis: str, cell: str, step: int = 1) -> bool:
    """Whether one step along an axis of results moves the window by `step` of its cells."""
    strides = ((index.stride_along(i, axis), index.stride_along(i, cell)) for i in x.indices)
    return all(along is not None and moved == step * along for moved, along in strides)


@primitive
def winograd(state: ScheduleState, panel: str) -> None:
    """Compute a 3x3 convolution of bytes by Winograd's transforms and a microkernel.

    The loop must end in `panel` and four more axes: the filters of a panel, the tiles of a strip,
    and the 2 by 2 results of a tile. The sum goes over the window and then the channels.
    """
    nest = for_of(state, panel)
    total = sole_contraction(nest)
    loads = integer_loads(total) if total and len(total.names) == 3 else None
    require(loads is not None, "the loop must hold one sum of small integers over three axes")
    assert total is not None and loads is not None
    is_placed = nest.parent_op() is state.kernel and nest.names[1:][-5:][:1] == [panel]
    require(
        is_placed and len(nest.names) > 5, f"{panel} must be fifth from an outermost loop's end"
    )
    (x, w), (_, lane, tile, dy, dx), (kh, kw, k) = loads, nest.names[-5:], total.names
    panels, columns, rows, *sides, depth = (
        static_extent(state, name) for name in (*nest.names[-5:], *total.names)
    )
    slides = slides_with(x, dy, kh) and slides_with(x, dx, kw) and slides_with(x, tile, kw, TILE)
    require(slides and sides == [TILE, TILE, WINDOW, WINDOW], "it takes 3x3 windows at stride 1")
    is_shared = index.variables(*x.indices).isdisjoint((panel, lane))
    is_shared &= index.variables(*w.indices) <= {panel, lane, *total.names}
    require(is_shared and not (is_written(x.buffer) or is_written(w.buffer)), "the operands vary")
    are_bytes = loop.dtype_of(x.result) in (I8, U8) and loop.dtype_of(w.result) == I8
    kernel = Microkernel(rows, columns, depth // STEP, I16, Form.BATCHED)
    require(are_bytes and depth % STEP == 0 and kernel.fits, "no microkernel takes these operands")

    loops = _Loops(state)
    filters = loops.scratch(I16, panels, POINTS**2, kernel.steps, columns, 2, 2)
    stem = {panel: panels, lane: columns, "step": kernel.steps, "parity": 2, "half": 2}

    def transform_filter(p: Index, c: Index, step: Index, *rest: Index) -> _Store:
        parity, half, i, j = rest
        fixed = {panel: p, lane: c, k: STEP * step + 2 * half + parity}
        value = _on_both_axes(
            lambda cells: nn.winograd_filter_line(cells, TILE),
            lambda row, cell: loops.read(w, {**fixed, kh: row, kw: cell}).cast(I16),
            (i, j),
            WINDOW,
        )
        return value, filters, [p, POINTS * i + j, step, c, parity, half]

    once = loops.nest("filter", stem, {"i": POINTS, "j": POINTS}, transform_filter)
    Rewriter.insert_op([filters, once], InsertPoint.before(nest))

    width, pairs = TILE * rows + WINDOW - 1, depth // 2
    strip = loops.scratch(I16, POINTS, width, pairs, 2)
    inputs = loops.scratch(I16, POINTS**2, pairs, rows, 2)

    def transform_down(cell: Index, step: Index, parity: Index, i: Index, half: Index) -> _Store:
        fixed = {tile: 0, dy: 0, dx: 0, kw: cell, k: STEP * step + 2 * half + parity}
        line = [loops.read(x, {**fixed, kh: n}).cast(I16) for n in range(POINTS)]
        return choose(i, nn.winograd_input_line(line)), strip, [i, cell, 2 * step + parity, half]

    def transform_across(i: Index, pair: Index, row: Index, j: Index, half: Index) -> _Store:
        line = [loops.load(strip, [i, TILE * row + n, pair, half]) for n in range(POINTS)]
        return choose(j, nn.winograd_input_line(line)), inputs, [POINTS * i + j, pair, row, half]

    down = {"cell": width, "step": kernel.steps}, {"parity": 2, "i": POINTS, "half": 2}
    across = {"i": POINTS, "pair": pairs}, {"row": rows, "j": POINTS, "half": 2}
    passes = (
        loops.nest("down", *down, transform_down),
        loops.nest("across", *across, transform_across),
    )
    Rewriter.insert_op([strip, inputs, *passes], cut_after(nest, nest.names[-6]))

    sums = loops.scratch(I32, POINTS**2, columns, rows)
    products = _products(state, kernel, inputs, filters, sums, index.variable(panel))
    Rewriter.insert_op([sums, products], cut_after(state.loop_of(panel), panel))
    result = _on_both_axes(
        nn.winograd_output_line,
        lambda i, j: loops.load(sums, [POINTS * i + j, *map(index.variable, (lane, tile))]),
        (index.variable(dy), index.variable(dx)),
        POINTS,
    )
    shifted, left = left_shifted(total.result)
    value = loops.value(
        apply("shl" if left >= SCALE_BITS else "shr", result, abs(left - SCALE_BITS))
    )
    Rewriter.insert_op(loops.finish(), InsertPoint.before(total))
    shifted.replace_all_uses_with(value)
    erase_unused(state.kernel)


def _on_both_axes(
    transform: Callable[[Sequence[Scalar]], list[Scalar]],
    read: Callable[[int, int], Scalar],
    wanted: tuple[Index, Index],
    cells: int,
) -> Scalar:
    lines = ([read(row, cell) for row in range(cells)] for cell in range(cells))
    return choose(wanted[1], transform([choose(wanted[0], transform(line)) for line in lines]))


def _products(
    state: ScheduleState,
    kernel: Microkernel,
    inputs: loop.AllocOp,
    filters: loop.AllocOp,
    sums: loop.AllocOp,
    panel: Index,
) -> loop.ForOp:
    """Each point of the transformed tile is a product of its own."""
    extents = POINTS**2, kernel.columns, kernel.rows, kernel.steps, STEP
    stems = "point", "column", "row", "step", "byte"
    axes = [
        Axis(loop.unused_name(stem, state.kernel.axes), extent)
        for stem, extent in zip(stems, extents, strict=True)
    ]
    point, column, row, step, byte = (index.variable(axis.name) for axis in axes)
    x = loop.LoadOp.of(inputs.result, [point, 2 * step + byte % 2, row, byte // 2])
    w = loop.LoadOp.of(filters.result, [panel, point, step, column, byte % 2, byte // 2])
    total = sum_of_products([x], [w], axes[3:])
    store = loop.StoreOp.of(total.result, sums.result, [point, column, row])
    marked = replace(axes[0], kind=AxisKind.MICROKERNEL)
    return loop.ForOp.of([marked, *axes[1:3]], Block([total, store]))


_Store = tuple[Scalar, loop.AllocOp, Sequence[Index]]


class _Loops:
    """Writes formulas over loads as ops, one loop's body at a time."""

    def __init__(self, state: ScheduleState) -> None:
        self._state, self._block = state, Block()

    @staticmethod
    def scratch(dtype: DType, *shape: int) -> loop.AllocOp:
        return loop.AllocOp.of(loop.BufferType.of(dtype, shape))

    def read(self, original: loop.LoadOp, values: Mapping[str, Index]) -> Scalar:
        """Repeats a load of the kernel's, with other values for some of its axes."""
        load = original.clone()
        load.map_indices(lambda i: index.substitute(i, values))
        return self._known(load)

    def load(self, buffer: loop.AllocOp, at: Sequence[Index]) -> Scalar:
        return self._known(loop.LoadOp.of(buffer.result, at))

    def value(self, formula: Scalar) -> SSAValue:
        return FormulaWriter(self._block, {}).value(formula)

    def finish(self) -> list[Operation]:
        return [self._block.detach_op(op) for op in list(self._block.ops)]

    def nest(
        self,
        suffix: str,
        rolled: Mapping[str, int],
        unrolled: Mapping[str, int],
        body: Callable[..., _Store],
    ) -> loop.ForOp:
        """`body` takes the axes' variables in order."""
        axes = [
            Axis(loop.unused_name(f"{stem}_{suffix}", self._state.kernel.axes), extent, kind)
            for extents, kind in ((rolled, AxisKind.PLAIN), (unrolled, AxisKind.UNROLL))
            for stem, extent in extents.items()
        ]
        formula, buffer, at = body(*(index.variable(axis.name) for axis in axes))
        store = loop.StoreOp.of(self.value(formula), buffer.result, at)
        return loop.ForOp.of(axes, Block([*self.finish(), store]))

    def _known(self, load: loop.LoadOp) -> Scalar:
        self._block.add_op(load)
        return Known(loop.dtype_of(load.result), load.result)
