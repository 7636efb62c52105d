"""Questions about a kernel's loops, and edits to them, that several primitives share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import DType, Number, widened
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.schedules.primitives.core import ScheduleState, map_indices, require


def inner_loops(op: Operation) -> list[loop.LoopOp]:
    return [x for x in op.walk() if isinstance(x, loop.LoopOp) and x is not op]


def loads_in(op: Operation) -> list[loop.LoadOp]:
    return [x for x in op.walk() if isinstance(x, loop.LoadOp)]


def stores_in(op: Operation) -> list[loop.StoreOp]:
    return [x for x in op.walk() if isinstance(x, loop.StoreOp)]


def accesses_to(buffer: SSAValue) -> list[loop.AccessOp]:
    return [use.operation for use in buffer.uses if isinstance(use.operation, loop.AccessOp)]


def is_written(buffer: SSAValue) -> bool:
    return any(isinstance(op, loop.StoreOp) for op in accesses_to(buffer))


def can_recompute(ops: Iterable[Operation]) -> bool:
    """Whether ops may run again elsewhere: they have no loop or check, and read steady memory."""
    return not any(
        is_written(op.buffer)
        if isinstance(op, loop.LoadOp)
        else isinstance(op, loop.LoopOp | loop.CheckOp)
        for op in ops
    )


def is_inside(value: SSAValue, op: Operation) -> bool:
    return isinstance(value.owner, Operation) and op.is_ancestor(value.owner)


def has_kind(op: Operation, kind: AxisKind) -> bool:
    loops = (x for x in op.walk() if isinstance(x, loop.LoopOp))
    return any(axis.kind == kind for nest in loops for axis in nest.axes.data)


def variables_of(axes: Sequence[Axis]) -> list[Index]:
    return [index.variable(axis.name) for axis in axes]


def for_of(state: ScheduleState, axis: str) -> loop.ForOp:
    owner = state.loop_of(axis)
    require(isinstance(owner, loop.ForOp), f"{axis} is an axis of a reduction")
    assert isinstance(owner, loop.ForOp)
    return owner


def reduction_of(state: ScheduleState, axis: str) -> loop.ReduceOp:
    owner = state.loop_of(axis)
    require(isinstance(owner, loop.ReduceOp), f"{axis} is not an axis of a reduction")
    assert isinstance(owner, loop.ReduceOp)
    return owner


def static_extent(state: ScheduleState, axis: str) -> int:
    extent = state.axis(axis).extent
    require(isinstance(extent, int), f"the extent of {axis} must be a number")
    assert isinstance(extent, int)
    return extent


def substitute(root: Operation, values: Mapping[str, Index], extents: index.Extents) -> None:
    map_indices(root, lambda i: index.rejoin(index.substitute(i, values, extents)))


def rename_axes(root: Operation, suffix: str) -> None:
    """Make a copy of some loops fit to stand in the same kernel as the original."""
    loops = [op for op in root.walk() if isinstance(op, loop.LoopOp)]
    names = {name: index.variable(f"{name}_{suffix}") for op in loops for name in op.names}
    for op in loops:
        op.set_axes([replace(axis, name=str(names[axis.name])) for axis in op.axes.data])
    map_indices(root, lambda i: index.substitute(i, names))


def unmark(kernel: loop.KernelOp) -> None:
    """Take out the kinds of axis, the places of scratch memory and the prefetches."""
    for op in list(kernel.walk()):
        if isinstance(op, loop.LoopOp):
            axes = op.axes.data
            op.set_axes([x if x.kind == AxisKind.ORDERED else Axis(x.name, x.extent) for x in axes])
        elif isinstance(op, loop.AllocOp):
            op.space = op.offset = None
        elif isinstance(op, loop.PrefetchOp):
            Rewriter.erase_op(op)


def literal(value: Number, dtype: DType) -> list[Operation]:
    """Build the ops that give a number. One of a narrow type is cast from a wider literal."""
    wide = loop.LiteralOp.of(value, widened(dtype))
    if widened(dtype) == dtype:
        return [wide]
    return [wide, loop.ComputeOp.of("cast", [wide.result], dtype)]


def wrap(ops: Sequence[Operation], axis: Axis) -> loop.ForOp:
    """Put neighbouring ops into a new loop, which takes their place."""
    nest = loop.ForOp.of([axis], Block())
    Rewriter.insert_op(nest, InsertPoint.before(ops[0]))
    for op in ops:
        nest.body.block.add_op(detached(op))
    return nest


def detached(op: Operation) -> Operation:
    assert op.parent is not None
    return op.parent.detach_op(op)


def guard(name: str, count: Index) -> Axis:
    """An axis that runs once if `count` is positive. It is how a kernel says `if`."""
    return Axis(name, index.minimum(1, count))


def sources(value: SSAValue, within: Operation) -> list[Operation]:
    """The ops inside `within` that a value is computed by, in their order. Buffers are left out."""
    found: set[Operation] = set()

    def visit(value: SSAValue) -> None:
        op = value.owner
        if not isinstance(op, Operation) or isinstance(op, loop.AllocOp) or op in found:
            return
        if within.is_ancestor(op):
            found.add(op)
            for operand in captures(op):
                visit(operand)

    visit(value)
    return [op for op in within.walk() if op in found]


def axes_used(value: SSAValue, within: Operation) -> frozenset[str]:
    """The axes that a value depends on."""
    return frozenset().union(*map(free_axes, sources(value, within)))


def free_axes(root: Operation) -> frozenset[str]:
    """The axes that an op uses and has no loop for."""
    ops = [op for op in root.walk() if isinstance(op, loop.IndexedOp)]
    bound = (name for op in ops if isinstance(op, loop.LoopOp) for name in op.names)
    return index.variables(*(position for op in ops for position in op.indices)).difference(bound)


def captures(op: Operation) -> Iterator[SSAValue]:
    return (x for inner in op.walk() for x in inner.operands if not is_inside(x, op))


def copy_value(value: SSAValue, within: Operation, into: Block) -> SSAValue:
    """Compute a value again at the end of a block."""
    copies: dict[SSAValue, SSAValue] = {}
    into.add_ops([op.clone(copies) for op in sources(value, within)])
    return copies.get(value, value)


def sole_user(value: SSAValue, function: str) -> loop.ComputeOp | None:
    op = next(iter(value.uses)).operation if value.has_one_use() else None
    return op if isinstance(op, loop.ComputeOp) and op.function.data == function else None


def left_shifted(sums: SSAValue) -> tuple[SSAValue, int]:
    """If a value is only ever shifted left, gives the result and the count. Otherwise that is 0."""
    shift = sole_user(sums, "shl")
    if shift and isinstance(count := shift.args[1].owner, loop.LiteralOp):
        return shift.result, int(count.value.data) % 32
    return sums, 0


def erase_unused(root: Operation) -> None:
    for op in reversed(list(root.walk())):
        idle = op.results and op.results[0].first_use is None
        if idle and op is not root and not any(isinstance(x, loop.CheckOp) for x in op.walk()):
            Rewriter.erase_op(op)


def reindex(access: loop.AccessOp, buffer: SSAValue, at: Sequence[loop.Position | Index]) -> None:
    """Point an access at another buffer."""
    positions = (p if isinstance(p, loop.Position) else loop.Position(p) for p in at)
    access.operands[access.operands.index(access.buffer)] = buffer
    access.at = loop.PositionsAttr(tuple(positions))


def clamped(position: Index, extent: Index, grain: int) -> Index:
    """The nearest position below `extent`. Runs of `grain` stay together, to load as vectors."""
    last = quotient(extent, grain) - 1
    return grain * index.minimum(position // grain, last) + position % grain


def grain_of(extent: Index) -> int:
    """The widest vector that is known to divide an extent."""
    return next(n for n in (8, 4, 2, 1) if divides(n, extent))


def divides(number: int, extent: Index) -> bool:
    return all(part % number == 0 for part in _alternatives(extent))


def _alternatives(extent: Index) -> tuple[Index, ...]:
    atom = index.as_atom(extent)
    return atom.args if atom is not None and atom.kind == "min" else (extent,)


def quotient(extent: Index, grain: int) -> Index:
    """An extent over a number that divides it. That of a short last tile stays a minimum."""
    return reduce(index.minimum, (part // grain for part in _alternatives(extent)))
