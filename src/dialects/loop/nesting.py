"""The rules on how loops nest in a kernel. Any kernel that keeps them can be compiled."""

from __future__ import annotations

from xdsl.dialects.builtin import UnregisteredOp
from xdsl.ir import Block, Operation
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import index
from nnopt.dialects.diagnostics import OpError
from nnopt.dialects.index import Index
from nnopt.dialects.loop import body, iteration, transfers
from nnopt.dialects.loop.attributes import Axis, AxisKind

MAX_TILE = 1 << 14
"""The most iterations that the unroll and vector axes around one op may have together."""

_PLAIN_OPS = (body.LiteralOp, body.ComputeOp, body.YieldOp, iteration.AdvanceOp)


def verify_nesting(kernel: Block) -> None:
    _verify_block(kernel, {}, set())


def _verify_block(block: Block, around: dict[str, Axis], seen: set[str]) -> None:
    for op in block.ops:
        try:
            if not isinstance(op, body.LoopOp):
                _verify_op(op, around)
                continue
            if isinstance(op, body.LetOp) and any(x.in_registers for x in around.values()):
                raise VerifyException("data cannot become an index inside an unroll or vector axis")
            inner = dict(around)
            for axis in op.axes.data:
                if axis.name in seen:
                    raise VerifyException(f"two axes of the kernel are called {axis.name}")
                _verify_axis(axis, inner)
                if axis.kind == AxisKind.PARALLEL:
                    _verify_parallel(axis, op)
                seen.add(axis.name)
                inner[axis.name] = axis
        except VerifyException as error:
            raise OpError(op, str(error)) from None
        _verify_block(op.body.block, inner, seen)


def _verify_op(op: Operation, around: dict[str, Axis]) -> None:
    if isinstance(op, UnregisteredOp):
        return
    if isinstance(op, iteration.IterateOp):
        _verify_block(op.body.block, around, set())
        return
    allocates = op.name == "loop.alloc"
    if op.name == "loop.require" or not isinstance(op, (body.IndexedOp, *_PLAIN_OPS)):
        raise VerifyException("cannot stand in a kernel")
    if isinstance(op, body.IndexedOp):
        _verify_bound(op.indices, around)
    if allocates and any(axis.in_registers for axis in around.values()):
        raise VerifyException("memory cannot be allocated inside an unroll or vector axis")
    is_copy = isinstance(op, transfers.TransferOp | transfers.WaitOp)
    if is_copy and any(axis.kind != AxisKind.ORDERED for axis in around.values()):
        raise VerifyException(f"the axes around {op.name} must be ordered")


def _verify_bound(indices: list[Index], around: dict[str, Axis]) -> None:
    if unbound := index.variables(*indices).difference(around):
        raise VerifyException(f"no loop around this op has the axis {min(unbound)}")


def _verify_parallel(axis: Axis, op: body.LoopOp) -> None:
    """Only loops over tiles may lie around it. One thread runs those, and moves the tiles."""
    before = op.axes.data[: op.axes.data.index(axis)]
    leads = all(other.kind == AxisKind.PARALLEL for other in before)
    if isinstance(parent := op.parent_op(), body.LoopOp | iteration.IterateOp):
        leads &= isinstance(op, body.ForOp) and isinstance(parent, body.ForOp)
        leads &= any(isinstance(x, transfers.TransferOp) for x in parent.walk())
    if not leads or not index.variables(axis.extent).isdisjoint(op.names):
        raise VerifyException(
            f"the parallel axis {axis.name} must lead an outermost loop and have a fixed extent"
        )


def _verify_axis(axis: Axis, around: dict[str, Axis]) -> None:
    _verify_bound([axis.extent], around)
    depends_on = index.variables(axis.extent)
    if any(around[name].in_registers for name in depends_on):
        raise VerifyException(f"the extent of {axis.name} varies within a register tile")
    if axis.kind in (AxisKind.TEAM, AxisKind.MMA) and not isinstance(axis.extent, int):
        raise VerifyException(f"the extent of the {axis.kind} axis {axis.name} must be a number")
    if axis.kind == AxisKind.SLIDE and not 0 < axis.lanes <= MAX_TILE:
        raise VerifyException(f"a trip of {axis.name} must take from 1 to {MAX_TILE} steps")
    if axis.kind == AxisKind.VECTOR:
        if axis.lanes < 1 or axis.lanes & (axis.lanes - 1):
            raise VerifyException(f"the lanes of {axis.name} must be a power of two")
        if any(other.kind == AxisKind.VECTOR for other in around.values()):
            raise VerifyException(f"the vector axis {axis.name} lies inside another")
    if axis.in_registers:
        extents = {name: other.extent for name, other in around.items()}
        size = 1.0
        for member in (axis, *(other for other in around.values() if other.in_registers)):
            size *= max(index.bounds(member.extent, extents).high, member.lanes)
        if size > MAX_TILE:
            raise VerifyException(f"the register tile that holds {axis.name} is too large")
