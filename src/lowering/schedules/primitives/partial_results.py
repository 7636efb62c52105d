"""The primitives that keep a reduction's results in scratch, where its epilogue finds them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.loop import AxisKind
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.lowering.schedules.primitives.core import (
    ScheduleState,
    cut_after,
    primitive,
    renamed,
    require,
)
from nnopt.lowering.schedules.primitives.editing import copy_value, sources


@primitive
def chunk(state: ScheduleState, axis: str, within: str) -> None:
    """Move the first axis of a reduction out to just inside `within`, for cache blocking.

    The axes after `within` then go over one chunk of the sum at a time, keeping partial results
    in scratch, and once more at the end for whatever follows the reduction.
    """
    names = state.loop_of(axis).names
    require(names[0] == axis and len(names) > 1, f"{axis} must lead a deeper reduction")
    chunks = replace(state.axis(axis), kind=AxisKind.ORDERED)
    results = _Results.of(state, axis, within)
    dtype, combine = loop.dtype_of(results.reduction.result), results.reduction.function.data

    identity = loop.LiteralOp.of(REDUCTIONS[combine](dtype), dtype)
    clearing = loop.ForOp.of(results.finish.axes.data, Block([identity, results.store(identity)]))
    share, before = results.reduction.clone(), results.load()
    share.set_axes(share.axes.data[1:])
    after = loop.ComputeOp.of(combine, [before.result, share.result], dtype)
    add = Block([share, before, after, results.store(after)])
    adding = loop.ForOp.of([chunks, *results.finish.axes.data], add)
    results.computed_by(renamed(_rolled(clearing), "clear"), adding)


@primitive
def spill(state: ScheduleState, axis: str, within: str) -> None:
    """Store the results of the reduction over `axis` in scratch, for each iteration of `within`.

    What follows the reduction then needs no registers of the tile's, and is a loop over its rows.
    """
    results = _Results.of(state, axis, within)
    whole = results.reduction.clone()
    results.computed_by(
        loop.ForOp.of(results.finish.axes.data, Block([whole, results.store(whole)]))
    )


@dataclass(frozen=True)
class _Results:
    reduction: loop.ReduceOp
    finish: loop.ForOp
    """The loop over the results, which holds the reduction until `computed_by` takes it out."""
    scratch: loop.AllocOp

    @staticmethod
    def of(state: ScheduleState, axis: str, within: str) -> _Results:
        reduction, owner = state.loop_of(axis), state.loop_of(within)
        require(isinstance(reduction, loop.ReduceOp), f"{axis} is not an axis of a reduction")
        nested = reduction.parent_op() is owner and owner.names[-1] != within
        require(nested, "the loops do not nest so")
        require(isinstance(owner, loop.ForOp), "partial results cannot be kept inside a reduction")
        _sink_operands(reduction, owner)
        cut_after(owner, within)
        finish = reduction.parent_op()
        assert isinstance(reduction, loop.ReduceOp) and isinstance(finish, loop.ForOp)
        shape = [state.largest_extent(name) for name in finish.names]
        buffer = loop.BufferType.of(loop.dtype_of(reduction.result), shape)
        return _Results(reduction, finish, loop.AllocOp.of(buffer))

    def load(self) -> loop.LoadOp:
        return loop.LoadOp.of(self.scratch.result, [*map(index.variable, self.finish.names)])

    def store(self, value: Operation) -> loop.StoreOp:
        at = [*map(index.variable, self.finish.names)]
        return loop.StoreOp.of(value.results[0], self.scratch.result, at)

    def computed_by(self, *nests: loop.LoopOp) -> None:
        Rewriter.insert_op([self.scratch, *nests], InsertPoint.before(self.finish))
        Rewriter.replace_op(self.reduction, self.load())
        renamed(_rolled(self.finish), "finish")


def _sink_operands(reduction: loop.LoopOp, owner: loop.LoopOp) -> None:
    """Let a reduction compute for itself what it uses of the loop around it, such as a scale."""
    stored = {op.buffer for op in owner.walk() if isinstance(op, loop.StoreOp)}
    for op in list(reduction.walk()):
        for position, value in enumerate(op.operands):
            if value.owner.parent_op() is not owner:
                continue
            steps = sources(value, owner)
            is_plain = not any(x.regions or stored.intersection(x.operands) for x in steps)
            require(bool(steps) and is_plain, "the reduction uses a value from the loop around it")
            op.operands[position] = copy_value(value, owner, copies := Block())
            Rewriter.inline_block(copies, InsertPoint.before(op))
            for unused in (x for x in reversed(steps) if x.results[0].first_use is None):
                Rewriter.erase_op(unused)


def _rolled(nest: loop.ForOp) -> loop.ForOp:
    """Makes a tile's rows a loop, unless unrolling lets them share strided loads or stores."""
    vector = [axis.name for axis in nest.axes.data if axis.kind == AxisKind.VECTOR]
    offsets = [op.offset for op in nest.walk() if isinstance(op, loop.AccessOp)]
    if vector and all(index.stride_along(x, *vector) in (0, 1) for x in offsets):
        axes = nest.axes.data
        nest.set_axes(
            [loop.Axis(x.name, x.extent) if x.kind == AxisKind.UNROLL else x for x in axes]
        )
    return nest
