"""Making any kernel work in L1.

Each outermost loop is cut into tiles if some size fits. If none does, as with a softmax over a row
longer than L1 or a gather from a large table, its first axis stays a plain loop and each thing
inside gets tiles of its own. The kernel's own buffers that are then outside any tile move to L2.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.errors import UnsupportedError
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import cut_after
from nnopt.lowering.schedules.primitives.packing import Packing
from nnopt.lowering.scratchpad.nest import Nest, Tiling
from nnopt.lowering.scratchpad.search import SMALL_TILE, Search
from nnopt.lowering.scratchpad.writer import write_tiles


class TiledKernel:
    """A copy of a kernel, tiled for a budget. It is of use only if `shortfall` is None."""

    def __init__(
        self, kernel: loop.KernelOp, constants: Container[int], budget: int, sums_last: bool
    ) -> None:
        if loop.has_let(kernel):
            raise UnsupportedError("a kernel with loop.let cannot be tiled for a memory budget")
        self.kernel, self._constants, self._budget = kernel.clone(), constants, budget
        self._sums_last = sums_last
        self.packings: dict[int, Packing] = {}
        self.kernel.schedule = self.kernel.scheduled = None
        editing.unmark(self.kernel)  # Plain loops mean the same as marked ones, and can be cut.
        ops = list(self.kernel.body.block.ops)
        if not all(isinstance(op, loop.ForOp | loop.LiteralOp | loop.ComputeOp) for op in ops):
            editing.wrap(ops, Axis(loop.unused_name("once", self.kernel.axes), 1))
        self.shortfall = self._fit_block(self.kernel.body.block)
        """The smallest budget that would do, if this one does not."""
        self.spills = self._take_spills()
        """The types of the new arguments, which stand before the result."""

    def _fit_block(self, block: Block) -> int | None:
        touching = [op for op in block.ops if isinstance(op, loop.LoopOp | loop.AccessOp)]
        return max(filter(None, [self._fit(op) for op in touching]), default=None)

    def _fit(self, op: Operation) -> int | None:
        nest = Nest(op, self.kernel, self._constants)
        # No copy can start in the middle of a walk down a tree, so its tables must fit whole.
        walks = any(isinstance(x, loop.IterateOp) and x.parent_op() is op for x in op.walk())
        found = None if _looks_up_rows(nest) and not walks else Search(nest).best(self._budget)
        if isinstance(found, Tiling):
            self.packings |= write_tiles(found, self._sums_last)
            return None
        is_innermost = not editing.inner_loops(op) and not any(x.lookups for x in nest.accesses)
        if found is not None and (found <= SMALL_TILE or is_innermost or walks or not op.regions):
            return found
        assert isinstance(op, loop.LoopOp)
        inside = self._open_for(op) if isinstance(op, loop.ForOp) else self._open_reduction(op)
        return inside and min(inside, found or inside)

    def _open_for(self, nest: loop.ForOp) -> int | None:
        first, *rest = nest.axes.data
        cut_after(nest, first.name)
        nest.set_axes([replace(first, kind=AxisKind.ORDERED)])
        if rest and isinstance(inner := nest.body.block.first_op, loop.ForOp):
            _hoist(inner)
        return self._fit_block(nest.body.block)

    def _open_reduction(self, reduction: loop.LoopOp) -> int | None:
        """Turns a reduction into a loop that updates a total in memory."""
        assert isinstance(reduction, loop.ReduceOp)
        dtype, function = loop.dtype_of(reduction.result), reduction.function.data
        term, cell = reduction.term, loop.AllocOp.of(loop.BufferType.of(dtype, ()))
        body = reduction.body.detach_block(0)
        Rewriter.erase_op(list(body.ops)[-1])
        before, total = (loop.LoadOp.of(cell.result, []) for _ in range(2))
        after = loop.ComputeOp.of(function, [before.result, term], dtype)
        body.add_ops([before, after, loop.StoreOp.of(after.result, cell.result, [])])
        axes = [replace(axis, kind=AxisKind.ORDERED) for axis in reduction.axes.data]
        zero, nest = (
            loop.LiteralOp.of(REDUCTIONS[function](dtype), dtype),
            loop.ForOp.of(axes, body),
        )
        clear = loop.StoreOp.of(zero.result, cell.result, [])
        Rewriter.replace_op(reduction, [cell, zero, clear, nest, total])
        return max(filter(None, [self._fit(op) for op in (clear, nest, total)]), default=None)

    def _take_spills(self) -> list[loop.BufferType]:
        block, spills = self.kernel.body.block, []
        for alloc in list(self.kernel.walk()):
            if isinstance(alloc, loop.AllocOp) and alloc.space is None:
                arg = block.insert_arg(alloc.result.type, len(block.args) - 1)
                arg.name_hint = "spill"
                spills.append(loop.buffer_type(arg))
                alloc.result.replace_all_uses_with(arg)
                Rewriter.erase_op(alloc)
        return spills


def _looks_up_rows(nest: Nest) -> bool:
    """Whether data picks rows of a table. Tiles of its columns might fit, but would read it all."""
    if len(nest.axes) < 2:
        return False
    large = (
        x for x in nest.accesses if index.at_most(SMALL_TILE, loop.buffer_type(x.buffer).bytes)
    )
    picks = (x for access in large for x in access.lookups if editing.is_inside(x, nest.op))
    return any(
        x.owner.parent_op() is nest.op and nest.axes[-1] not in editing.axes_used(x, nest.op)
        for x in picks
    )


def _hoist(nest: loop.ForOp) -> None:
    """Moves out what is the same in every iteration, such as the number of a row to look up."""
    if not all(isinstance(axis.extent, int) and axis.extent > 0 for axis in nest.axes.data):
        return
    stored = {store.buffer for store in editing.stores_in(nest)}
    for op in list(nest.body.block.ops):
        if not op.results or op.regions or isinstance(op, loop.AllocOp):
            continue
        varies = any(x in stored or editing.is_inside(x, nest) for x in op.operands)
        if not varies and editing.free_axes(op).isdisjoint(nest.names):
            Rewriter.insert_op(editing.detached(op), InsertPoint.before(nest))
