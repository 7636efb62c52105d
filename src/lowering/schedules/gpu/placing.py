"""The primitives that decide where a GPU keeps scratch memory.

Scratch has no name, so each of them names an axis of the loop that stores to it.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.parameters import Word
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState, primitive, require
from nnopt.lowering.schedules.primitives.recomputation import scratch_stored_by


def allocate(like: SSAValue, shape: Sequence[Index], space: str | None) -> loop.AllocOp:
    """Allocates scratch memory with the element type and the name of another buffer."""
    alloc = loop.AllocOp.of(loop.BufferType.of(loop.buffer_type(like).dtype, shape))
    alloc.space, alloc.result.name_hint = None if space is None else Word(space), like.name_hint
    return alloc


def _unplaced(state: ScheduleState, axis: str) -> list[loop.AllocOp]:
    nest = state.loop_of(axis)
    allocs = [op for op in scratch_stored_by(nest) if op.space is None]
    allocs = [op for op in allocs if op.parent_op() is not state.kernel]
    require(bool(allocs), f"the loop of {axis} stores to no scratch of its block")
    return allocs


@primitive
def in_shared(state: ScheduleState, axis: str, padding: int) -> None:
    """Keep scratch in shared memory, with rows longer by `padding` to spread them over banks."""
    for alloc in _unplaced(state, axis):
        shape, accesses = loop.buffer_type(alloc.result).shape, editing.accesses_to(alloc.result)
        require(not index.symbols(*shape), "shared memory must have a fixed size")
        if padding:
            plain = not any(op.is_padded or op.lookups for op in accesses)
            require(padding > 0 and bool(shape) and plain, "the rows cannot be padded")
            shape = (*shape[:-1], shape[-1] + padding)
        placed = allocate(alloc.result, shape, "shared")
        Rewriter.replace_op(alloc, placed)


@primitive
def in_registers(state: ScheduleState, axis: str) -> None:
    """Keep scratch in registers. Every loop must give each element to the same thread."""
    extents = state.kernel.extents
    for alloc in _unplaced(state, axis):
        accesses = editing.accesses_to(alloc.result)
        owners = [_owning_axes(access) for access in accesses]
        layouts = {_layout(access, axes) for access, axes in zip(accesses, owners, strict=True)}
        require(len(layouts) == 1, "the loops give an element to different threads")
        shape = [index.bounds(own.extent, extents).high for own in owners[0]]
        require(max(shape) < float("inf"), "registers must have a fixed number")
        placed = allocate(alloc.result, [int(size) for size in shape], "registers")
        for access, axes in zip(accesses, owners, strict=True):
            editing.reindex(access, placed.result, editing.variables_of(axes))
            _load_before_sum(access)
        Rewriter.replace_op(alloc, placed)


def _owning_axes(access: loop.AccessOp) -> list[Axis]:
    """The thread axis around an access, and the axes inside that one which move it."""
    around, used = loop.axes_around(access), index.variables(*access.indices)
    threads = [n for n, axis in enumerate(around) if axis.kind == AxisKind.THREAD]
    require(len(threads) == 1, "each access must lie in one thread axis")
    require(not access.lookups and not access.is_padded, "registers cannot be indexed by data")
    first, *inner = around[threads[0] :]
    axes = [first, *(axis for axis in inner if axis.name in used)]
    require(used <= {axis.name for axis in axes}, "the element depends on an outer axis")
    return axes


def _layout(access: loop.AccessOp, axes: Sequence[Axis]) -> tuple[Index, ...]:
    """Returns the indices that give an iteration its element, with the axes' names left out."""
    names = {axis.name: index.variable(f"#{n}") for n, axis in enumerate(axes)}
    return tuple(index.substitute(x, names) for x in (access.offset, *(a.extent for a in axes)))


def _load_before_sum(access: loop.AccessOp) -> None:
    """A sum that is added to a register can start from it, if it is loaded by then."""
    before = access.prev_op
    if isinstance(access, loop.LoadOp) and isinstance(before, loop.ReduceOp):
        Rewriter.insert_op(editing.detached(access), InsertPoint.before(before))


@primitive
def expand(state: ScheduleState, axis: str) -> None:
    """Move the scratch inside the first axis of a launch to device memory, a part for each value.

    That axis indexes it last, so that neighbouring threads touch neighbouring elements.
    """
    nest, extent = editing.for_of(state, axis), state.axis(axis).extent
    leads = nest.parent_op() is state.kernel and nest.names[0] == axis
    require(leads, f"{axis} must lead an outermost loop")
    for alloc in [op for op in nest.walk() if isinstance(op, loop.AllocOp)]:
        wide = allocate(alloc.result, [*loop.buffer_type(alloc.result).shape, extent], None)
        Rewriter.insert_op(wide, InsertPoint.before(nest))
        for access in editing.accesses_to(alloc.result):
            editing.reindex(access, wide.result, [*access.at.data, index.variable(axis)])
        Rewriter.erase_op(alloc)
