"""Loop fusion: nests that fill different parts of the same rows share their loops over the rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from xdsl.ir import Block
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.schedules.primitives.core import ScheduleState, map_indices, primitive, require
from nnopt.lowering.schedules.primitives.editing import is_written, stores_in


def shared_axes(nests: Sequence[loop.LoopOp]) -> int:
    """Counts the leading axes that the nests can share.

    Such an axis has one extent in all of them, and all their stores use it alone on one axis of
    the buffer. Two of its iterations then never touch the same element.
    """
    count = 0
    for axes in zip(*(nest.axes.data for nest in nests), strict=False):
        places = {
            (store.buffer, tuple(p.index == index.variable(axis.name) for p in store.at.data))
            for nest, axis in zip(nests, axes, strict=True)
            for store in stores_in(nest)
        }
        is_alike = all(x.extent == axes[0].extent and x.kind == loop.AxisKind.PLAIN for x in axes)
        if not is_alike or len(places) != 1 or not any(places.pop()[1]):
            break
        count += 1
    return count


def can_join(kernel: loop.KernelOp) -> bool:
    """Whether all stores are in `loop.for` nests, and nothing that they write is read."""
    ops = [op for op in kernel.body.block.ops if op.regions or not op.results]
    loads = (op for op in kernel.walk() if isinstance(op, loop.LoadOp))
    are_nests = all(isinstance(op, loop.ForOp) for op in ops)
    return len(ops) > 1 and are_nests and not any(is_written(load.buffer) for load in loads)


@primitive
def join(state: ScheduleState, within: str) -> None:
    """Make all the kernel's nests share the axes of the first one, up to `within`.

    A nest that has no other axis gets one of a single step, whose name ends in `_rest`.
    """
    block, first = state.kernel.body.block, state.loop_of(within)
    require(can_join(state.kernel), "the kernel must be nests that read nothing that they write")
    nests = [op for op in block.ops if isinstance(op, loop.ForOp)]
    require(first is nests[0], f"{within} must be an axis of the first nest")
    count = first.names.index(within) + 1
    require(count <= shared_axes(nests), f"the nests cannot share the axes up to {within}")
    shared = first.axes.data[:count]
    variables = [index.variable(axis.name) for axis in shared]
    for nest in nests:
        names = dict(zip(nest.names[:count], variables, strict=True))
        nest.set_axes(nest.axes.data[count:] or [loop.Axis(f"{nest.names[-1]}_rest", 1)])
        map_indices(nest, partial(_substituted, names))
        block.detach_op(nest)
    Rewriter.insert_op(loop.ForOp.of(shared, Block(nests)), InsertPoint.at_end(block))


def _substituted(names: Mapping[str, Index], expression: Index) -> Index:
    return index.substitute(expression, names)
