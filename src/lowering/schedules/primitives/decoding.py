"""Decoding packed weights once for many rows, and not again in every register tile."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block
from xdsl.rewriter import Rewriter

from nnopt.dialects import index, loop
from nnopt.lowering.analysis.contractions import decoded_loads, product_in
from nnopt.lowering.schedules.primitives.core import (
    ScheduleState,
    cut_after,
    map_indices,
    primitive,
    require,
)
from nnopt.lowering.schedules.primitives.editing import copy_value, sources
from nnopt.lowering.schedules.primitives.versions import few_rows


@primitive
def decode(state: ScheduleState, argument: int, within: str, *axes: str) -> None:
    """Like `cache`, but scratch gets the weights that a sum decodes from a quantized argument."""
    _decode(state, argument, _decoding_sum(state, argument), within, axes)


@primitive
def decode_if_full(state: ScheduleState, argument: int, within: str, row: str, *axes: str) -> None:
    """`decode`, unless there are `few_rows`.

    Those few rows then run one after another, and each decodes for itself in registers.
    """
    reduction = _decoding_sum(state, argument)
    few_rows(state, within, row)
    _decode(state, argument, reduction, f"{within}_full", axes)


def _decoding_sum(state: ScheduleState, argument: int) -> loop.ReduceOp:
    loads = state.loads_of(argument)
    reduction = loads[0].parent_op() if len(loads) == 1 else None
    operands = decoded_loads(reduction) if isinstance(reduction, loop.ReduceOp) else None
    require(operands is not None and operands[1] is loads[0], "no sum decodes the argument")
    assert isinstance(reduction, loop.ReduceOp)
    return reduction


def _decode(
    state: ScheduleState, argument: int, reduction: loop.ReduceOp, within: str, axes: Sequence[str]
) -> None:
    owner = state.loop_of(within)
    require(isinstance(owner, loop.ForOp), "a copy cannot be made inside a reduction")
    require(owner.is_ancestor(reduction), f"the load must lie inside {within}")
    product = product_in(reduction)
    assert product is not None
    steps = sources(product.operands[1], owner)
    stored = {op.buffer for op in owner.walk() if isinstance(op, loop.StoreOp)}
    is_plain = not any(op.regions or stored.intersection(op.operands) for op in steps)
    require(is_plain, "the weights must follow from arguments, with no loop of their own")

    copies = {name: index.variable(f"{name}_copy{argument}") for name in axes}
    shape, extents = [state.largest_extent(name) for name in axes], state.kernel.extents
    scratch = loop.AllocOp.of(loop.BufferType.of(loop.dtype_of(product.operands[1]), shape))
    body, at = Block(), [*map(index.variable, axes)]
    body.add_op(loop.StoreOp.of(copy_value(product.operands[1], owner, body), scratch.result, at))
    nest = loop.ForOp.of([loop.Axis(str(copies[name]), extents[name]) for name in axes], body)
    map_indices(nest, lambda i: index.substitute(i, copies))
    Rewriter.insert_op([scratch, nest], cut_after(owner, within))

    weight = loop.LoadOp.of(scratch.result, at)
    reduction.body.block.insert_op_before(weight, product)
    product.operands[1] = weight.result
    for op in reversed(steps):
        if op.results[0].first_use is None:
            Rewriter.erase_op(op)
