"""Upper bounds on the integers in a kernel, which show that some positions need no check."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import highest


def always_passes(check: loop.CheckOp) -> bool:
    """Whether the position cannot leave the axis, as a byte in a table of 256 cannot."""
    bound = _largest(check.position, frozenset())
    return bound is not None and index.at_most(bound + 1, check.extent.data)


def _largest(value: SSAValue, unknown: frozenset[loop.IterateOp]) -> int | None:
    """Return the most that a value can be, or None if it may be negative or is no integer.

    Nothing is assumed of the values that the `unknown` loops carry.
    """
    dtype, owner = loop.dtype_of(value), value.owner
    if dtype.kind not in "iub":
        return None
    op = owner.parent_op() if isinstance(owner, Block) else owner
    bound = None
    if isinstance(op, loop.LiteralOp) and op.value.data >= 0:
        bound = int(op.value.data)
    elif isinstance(op, loop.ComputeOp):
        bound = _largest_result(op, unknown)
    elif isinstance(op, loop.IterateOp) and op not in unknown:
        first, later = (_largest(x, unknown | {op}) for x in (op.initial, op.advance.following))
        bound = None if first is None or later is None else max(first, later)
    if bound is not None and bound <= highest(dtype):
        return bound
    return None if dtype.kind == "i" else int(highest(dtype))


def _largest_result(op: loop.ComputeOp, unknown: frozenset[loop.IterateOp]) -> int | None:
    function = op.function.data
    if function not in ("cast", "and", "min", "shr", "add"):
        return None
    if function == "add" and any(map(_is_sum, op.args)):
        return None  # A long chain of sums would take time and stack, and bounds no position.
    bounds = [bound for x in op.args if (bound := _largest(x, unknown)) is not None]
    if len(bounds) < len(op.args):
        return None
    if function == "shr":
        bits = 8 * loop.dtype_of(op.result).itemsize
        is_fixed = isinstance(op.args[1].owner, loop.LiteralOp)
        return bounds[0] >> (bounds[1] % bits if is_fixed else 0)
    return sum(bounds) if function == "add" else min(bounds)


def _is_sum(value: SSAValue) -> bool:
    return isinstance(value.owner, loop.ComputeOp) and value.owner.function.data == "add"
