"""Measures the resources that a launch needs, and checks that the machine has them."""

from __future__ import annotations

from nnopt.dialects import index, loop
from nnopt.dialects.loop import AxisKind
from nnopt.lowering.schedules.primitives import editing

EXCHANGE_BYTES = 8
"""The shared memory, for each thread, through which a block combines its threads' totals."""


def block_threads(launch: loop.LoopOp, extents: index.Extents) -> float:
    def within(op: loop.LoopOp) -> float:
        count = 1.0
        for axis in op.axes.data:
            if axis.kind in (AxisKind.TEAM, AxisKind.THREAD):
                count *= index.bounds(axis.extent, extents).high
        inner = (x for x in op.body.block.ops if isinstance(x, loop.LoopOp))
        return count * max(map(within, inner), default=1)

    return within(launch)


def shared_bytes(launch: loop.LoopOp, extents: index.Extents) -> float:
    allocs = (op for op in launch.walk() if isinstance(op, loop.AllocOp))
    shared = (op.result for op in allocs if op.space is not None and op.space.data == "shared")
    total = index.bounds(index.total(loop.buffer_type(x).bytes for x in shared)).high
    sums = (op for op in launch.walk() if isinstance(op, loop.ReduceOp))
    exchanges = any(editing.has_kind(op, AxisKind.THREAD) for op in sums)
    return total + exchanges * EXCHANGE_BYTES * block_threads(launch, extents)


def can_run(kernel: loop.KernelOp, machine: loop.GpuMachine) -> bool:
    """Whether each launch fits the machine, and has placed all that its threads share."""
    extents, nests = kernel.extents, [x for x in kernel.body.ops if isinstance(x, loop.ForOp)]
    return all(
        block_threads(nest, extents) <= machine.max_threads
        and shared_bytes(nest, extents) <= machine.shared_bytes
        and _is_placed(nest)
        for nest in nests
        if editing.has_kind(nest, AxisKind.THREAD)
    )


def _is_placed(launch: loop.ForOp) -> bool:
    private = (op for op in launch.walk() if isinstance(op, loop.AllocOp) and op.space is None)
    return all(
        any(axis.kind == AxisKind.THREAD for axis in loop.axes_around(op))
        for op in (*private, *editing.stores_in(launch))
    )
