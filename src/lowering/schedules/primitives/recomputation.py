"""The primitive that trades scratch memory for arithmetic."""

from __future__ import annotations

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import loop
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState, primitive, require


def scratch_stored_by(nest: Operation) -> list[loop.AllocOp]:
    owners = dict.fromkeys(op.buffer.owner for op in editing.stores_in(nest))
    return [op for op in owners if isinstance(op, loop.AllocOp)]


@primitive
def recompute(state: ScheduleState, axis: str) -> None:
    """Keep no scratch for what a loop stores, and compute each element where it is loaded."""
    nest = editing.for_of(state, axis)
    stores, allocs = editing.stores_in(nest), scratch_stored_by(nest)
    require(len(stores) == len(allocs) == 1, "the loop must have one store, to scratch")
    (store,), (alloc,) = stores, allocs
    readers = [op for op in editing.accesses_to(alloc.result) if op is not store]
    fills = store.indices == editing.variables_of(nest.axes.data) and alloc.parent is nest.parent
    plain = all(isinstance(x, loop.LoadOp) and not x.lookups and not x.is_padded for x in readers)
    require(fills and plain, "the loop must fill the scratch, and others only load from it")
    # An index may be checked again, as long as no element goes unchecked.
    is_whole = any(_reads_every_element(reader, nest) for reader in readers)
    ops = (op for op in nest.body.walk() if not (is_whole and isinstance(op, loop.CheckOp)))
    require(editing.can_recompute(ops), "the value cannot be computed again")
    for reader in readers:
        copies = Block()
        value = editing.copy_value(store.value, nest, copies)
        for op in copies.ops:
            editing.substitute(op, dict(zip(nest.names, reader.indices, strict=True)), {})
        Rewriter.inline_block(copies, InsertPoint.before(reader))
        Rewriter.replace_op(reader, [], [value])
    Rewriter.erase_op(nest)
    Rewriter.erase_op(alloc)


def _reads_every_element(reader: loop.AccessOp, filler: loop.ForOp) -> bool:
    around = reader.parent_op()
    if not isinstance(around, loop.LoopOp) or around.parent is not filler.parent:
        return False
    ours, theirs = ([axis.extent for axis in op.axes.data] for op in (around, filler))
    return ours == theirs and reader.indices == editing.variables_of(around.axes.data)
