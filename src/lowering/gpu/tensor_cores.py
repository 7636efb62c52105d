"""Recognising the sums that one `mma.sync` computes for a whole warp.

The instruction multiplies 16 rows by 8 columns. Thread `4 * group + quad` of the warp holds the
results in rows `group + 8 * half` and columns `2 * quad + element`, for `half` and `element` of 0
and 1. Those are the last two axes of the loop around the sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import gpux, index, loop
from nnopt.dialects.dots import WORD, Dot, instructions_of
from nnopt.dialects.gpux import WARP
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.contractions import fused_product
from nnopt.lowering.math.narrow_casts import converts_half


@dataclass(frozen=True)
class WarpProduct:
    instruction: Dot
    rows: loop.LoadOp
    columns: loop.LoadOp
    depth: loop.Axis
    thread: str
    half: str
    element: str

    @property
    def per_register(self) -> int:
        return WORD // self.instruction.input.itemsize

    def row_registers(self) -> Iterator[dict[str, Index]]:
        """Yields where each register of the first operand loads its first element from."""
        for k in self._depths():
            for half in range(2):
                yield {self.depth.name: k, self.half: half}

    def column_registers(self) -> Iterator[dict[str, Index]]:
        """A thread supplies the column numbered as its group, which other threads sum."""
        thread = index.variable(self.thread)
        owner = WARP * (thread // WARP) + thread % WARP // 8
        for k in self._depths():
            yield {self.depth.name: k, self.thread: owner, self.element: thread // 4 % 2}

    def _depths(self) -> list[Index]:
        quad = index.variable(self.thread) % 4
        return [self.per_register * (quad + 4 * part) for part in range(2)]


def warp_product(
    op: loop.ReduceOp, ids: gpux.IdsOp, machine: loop.GpuMachine
) -> WarpProduct | None:
    """Matches a sum that tensor cores can do. Plain code gives the same but for rounding."""
    product, around, thread = fused_product(op), op.parent_op(), ids.axes.data[1]
    if not op.axes.data or (depth := op.axes.data[-1]).kind != loop.AxisKind.MMA:
        return None
    if product is None or not isinstance(around, loop.ForOp) or thread.extent % WARP != 0:
        return None
    for_warps = (x for x in instructions_of(machine) if x.rows > 1)
    if (instruction := next((x for x in for_warps if x.depth == depth.extent), None)) is None:
        return None
    rows, columns = (_operand_load(arg, op, instruction) for arg in product.args)
    tile = [axis.name for axis in around.axes.data[-2:] if axis.in_registers and axis.extent == 2]
    if rows is None or columns is None or len(tile) != 2:
        return None
    half, element = tile
    warp = _Warp(thread, op)
    fits = (
        warp.is_whole
        and warp.used_by(rows.indices).isdisjoint({"#quad", element})
        and warp.used_by(columns.indices).isdisjoint({"#group", half})
        and {half, element} <= index.variables(*rows.indices, *columns.indices)
    )
    return (
        WarpProduct(instruction, rows, columns, depth, thread.name, half, element) if fits else None
    )


def _operand_load(value: SSAValue, op: loop.ReduceOp, instruction: Dot) -> loop.LoadOp | None:
    source = value.owner
    if loop.dtype_of(value) != instruction.total:
        return None
    if instruction.input != instruction.total:
        if not isinstance(source, loop.ComputeOp) or not converts_half(source):
            return None
        source = source.args[0].owner
    if not isinstance(source, loop.LoadOp) or source.parent is not op.body.block:
        return None
    return None if source.lookups or gpux.space_of(source.buffer) == "registers" else source


class _Warp:
    """How indices differ between the threads of a warp."""

    def __init__(self, thread: loop.Axis, op: Operation) -> None:
        warp, group, quad = map(index.variable, ("#warp", "#group", "#quad"))
        self._at = {thread.name: WARP * warp + 4 * group + quad}
        self._extents = {"#warp": thread.extent // WARP, "#group": 8, "#quad": 4}
        self.is_whole = True
        """Whether all its threads reach the op together."""
        around: Operation | None = op
        while isinstance(around, loop.LoopOp):
            differing = self.used_by(around.indices) & {"#group", "#quad"}
            if differing and not self._admits_whole_warps(around):
                self.is_whole = False
            around = around.parent_op()

    def used_by(self, indices: list[Index]) -> frozenset[str]:
        return index.variables(*(index.substitute(x, self._at, self._extents) for x in indices))

    def _admits_whole_warps(self, op: loop.LoopOp) -> bool:
        if not isinstance(op, gpux.GuardOp) or op.limit.data % WARP != 0:
            return False
        return self.used_by([op.position.data // WARP, op.limit.data]).isdisjoint(
            {"#group", "#quad"}
        )
