"""The primitives that share a tile's sum among groups of a block's threads, as in sliced-K.

A small result has too few elements to give every thread a register tile. So each group takes the
whole tile and a part of each step's terms, and the groups' totals meet in shared memory.
"""

from __future__ import annotations

from xdsl.ir import Block
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.schedules.gpu.placing import allocate
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState, primitive, require
from nnopt.lowering.schedules.primitives.recomputation import scratch_stored_by


@primitive
def share_sum(state: ScheduleState, axis: str, groups: int) -> None:
    """Give each of several groups its own totals, and a run of the terms of a `chunk`'s sum.

    The loops that clear the totals and add to them get a first axis that ends in `_group`. A new
    loop, whose axes end in `_handed`, copies the totals to scratch that the last loop adds up.
    """
    reduction, terms = editing.reduction_of(state, axis), editing.static_extent(state, axis)
    require(groups > 1 and terms % groups == 0, f"the groups must divide the extent of {axis}")
    adding = reduction.parent_op()
    stored = scratch_stored_by(adding) if isinstance(adding, loop.ForOp) else []
    not_a_chunk = f"the sum over {axis} must be a chunk; split it, and chunk the outer part"
    require(len(stored) == 1, not_a_chunk)
    assert isinstance(adding, loop.ForOp)
    totals, function = stored[0].result, reduction.function.data
    others = [op for op in editing.accesses_to(totals) if not adding.is_ancestor(op)]
    others.sort(key=lambda op: isinstance(op, loop.LoadOp))
    is_chunk = [type(op) for op in others] == [loop.StoreOp, loop.LoadOp]
    require(is_chunk and _is_running_total(reduction), not_a_chunk)
    at = editing.stores_in(adding)[0].indices
    require(at == editing.variables_of(adding.axes.data), "the totals must lie in the loop's order")
    clear, last = others
    clearing, finish = (op.parent_op() for op in others)
    assert isinstance(clearing, loop.ForOp) and isinstance(finish, loop.ForOp)

    shape = [groups, *loop.buffer_type(totals).shape]
    own, handed = allocate(totals, shape, None), allocate(totals, shape, None)
    for nest, accesses in ((clearing, [clear]), (adding, editing.accesses_to(totals))):
        nest.set_axes([group := Axis(f"{nest.names[0]}_group", groups), *nest.axes.data])
        for access in filter(nest.is_ancestor, accesses):
            editing.reindex(access, own.result, [index.variable(group.name), *access.at.data])
    run = terms // groups
    term = run * index.variable(adding.names[0]) + index.variable(axis)
    state.replace_axes([axis], [Axis(axis, run)], {axis: term})

    tile = [Axis(f"{x.name}_handed", x.extent) for x in adding.axes.data[1:]]
    axes = [Axis(f"{tile[0].name}_group", groups), *tile]
    load = loop.LoadOp.of(own.result, at := editing.variables_of(axes))
    copy = loop.ForOp.of(axes, Block([load, loop.StoreOp.of(load.result, handed.result, at)]))
    Rewriter.insert_op([handed, copy], InsertPoint.before(finish))
    peers = Axis(f"{axis}_peer", groups, AxisKind.UNROLL)
    part = loop.LoadOp.of(handed.result, [index.variable(peers.name), *last.indices])
    Rewriter.replace_op(last, loop.ReduceOp.of(function, [peers], Block([part]), part.result))
    Rewriter.replace_op(stored[0], own)


def _is_running_total(reduction: loop.ReduceOp) -> bool:
    """Whether a reduction is only combined with an element, which is then stored back."""
    total = editing.sole_user(reduction.result, reduction.function.data)
    store = total and total.result.get_user_of_unique_use()
    if total is None or not isinstance(store, loop.StoreOp):
        return False
    loads = (x.owner for x in total.args if isinstance(x.owner, loop.LoadOp))
    return any((load.buffer, load.at) == (store.buffer, store.at) for load in loads)


@primitive
def widen(state: ScheduleState, axis: str) -> None:
    """Merge an axis into the thread axis after it, so that each value has threads of its own."""
    owner, groups = editing.for_of(state, axis), editing.static_extent(state, axis)
    after = owner.axes.data[owner.names.index(axis) + 1 :][:1]
    is_threads = bool(after) and after[0].kind == AxisKind.THREAD
    require(is_threads and isinstance(after[0].extent, int), f"a thread axis must follow {axis}")
    name, size = after[0].name, index.static_size(after[0].extent)
    values = {axis: index.variable(name) // size, name: index.variable(name) % size}
    state.replace_axes([axis, name], [Axis(name, groups * size, AxisKind.THREAD)], values)
