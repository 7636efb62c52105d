"""Loops whose carried tensors may change in size, and loops that stack rows until they stop.

The body is traced with the initial sizes, and again with a symbol for each size that changed,
until the sizes that it yields agree with those that it was given. Sizes that always change by
the same amount share one symbol, so the keys and values of all layers keep equal lengths.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Attribute, Block, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, add, building, fresh_symbol
from nnopt.dialects.nn.control_builder import Body, ShapeChangeError, trace_block
from nnopt.dialects.nn.graph import symbols_used

_Axis = tuple[int, int]
"""The position of a carried tensor, and one of its axes."""


def repeat_growing(count: Index, initial: Sequence[Tensor], body: Body) -> list[Tensor]:
    """Like `repeat`. A tensor that grows by the same amount each time has a known final size."""
    count = index.maximum(count, 0)
    block, sizes = _settled_body([nn.COUNTER], initial, body)
    inner = nn.symbols_bound_in(block).union(size.symbol for size in sizes)
    appended = _stack_appended(block, len(initial), inner)
    kept = [x.value for n, x in enumerate(initial) if n not in appended]
    op = nn.ForOp.of(kept, block, count=count, sizes=_needed(sizes, block))
    final = {
        size.symbol: size.initial + count * step
        for size in sizes
        if inner.isdisjoint(index.symbols(step := size.following - index.symbol(size.symbol)))
    }
    results = [x.reshape(index.bind_symbols(n, final) for n in x.shape) for x in add(op)]
    stacks = [results.pop() for _ in appended][::-1]
    for (position, axis), stack in zip(appended.items(), stacks, strict=True):
        results.insert(position, _extended(initial[position], stack, axis))
    return results


def repeat_while_growing(initial: Sequence[Tensor], body: Body) -> list[Tensor]:
    """Like `repeat_while`. As in `repeat`, whatever else the body gives is stacked."""
    block, sizes = _settled_body([], initial, body)
    starts, values = list(initial), [*map(Tensor, nn.yielded(block))]
    if rows := values[len(initial) :]:
        count = index.symbol(name := fresh_symbol("trips"))
        sizes.append(nn.CarriedSize(name, 0, count + 1))
        starts += [builder.full([0, *row.shape], 0, row.dtype) for row in rows]
        block.erase_op(_terminator(block))
        with building(block.add_op):
            for position, row in enumerate(rows, len(initial)):
                stack = block.insert_arg(nn.TensorType.of(row.dtype, [count, *row.shape]), position)
                values[position] = builder.concat([stack, row.unsqueeze([0])], 0)
        block.add_op(nn.YieldOp.create(operands=[x.value for x in values]))
    return add(nn.WhileOp.of([x.value for x in starts], block, sizes=sizes))


@dataclass(frozen=True)
class _Changing:
    """Some axes whose sizes change together."""

    symbol: str
    only_grows: bool
    """If so, the symbol is added to each initial size. If not, it is the size itself."""

    def size(self, initial: Index) -> Index:
        return index.symbol(self.symbol) + (initial if self.only_grows else 0)

    def value_for(self, size: Index, initial: Index) -> Index:
        return size - (initial if self.only_grows else 0)


def _settled_body(
    leading: Sequence[Attribute], initial: Sequence[Tensor], body: Body
) -> tuple[Block, list[nn.CarriedSize]]:
    first = _sizes([x.shape for x in initial])
    changing: dict[_Axis, _Changing] = {}
    while True:
        given = first | {axis: group.size(first[axis]) for axis, group in changing.items()}
        types = [
            nn.TensorType.of(x.dtype, [given[n, axis] for axis in range(x.rank)])
            for n, x in enumerate(initial)
        ]
        block = trace_block([*leading, *types], body)
        values = [*map(Tensor, nn.yielded(block))]
        carried, rows = values[: len(initial)], values[len(initial) :]
        if [(x.dtype, x.rank) for x in carried] != [(x.dtype, x.rank) for x in initial]:
            block.erase(safe_erase=False)
            raise ShapeChangeError("a rank or a type differs from one iteration to another")
        found = _sizes([x.shape for x in carried])
        if (regrouped := _regrouped(changing, first, found)) is None:
            break
        block.erase(safe_erase=False)
        changing = regrouped
    sizes = [
        nn.CarriedSize(x.symbol, *(x.value_for(n[axis], first[axis]) for n in (first, found)))
        for x, axis in {group: axis for axis, group in changing.items()}.items()
    ]
    inner = nn.symbols_bound_in(block).union(size.symbol for size in sizes)
    if inner & index.symbols(*(size for row in rows for size in row.shape)):
        block.erase(safe_erase=False)
        raise ShapeChangeError("the rows that it stacks differ from one iteration to another")
    return block, sizes


def _sizes(shapes: Sequence[Shape]) -> dict[_Axis, Index]:
    return {(n, axis): size for n, shape in enumerate(shapes) for axis, size in enumerate(shape)}


def _regrouped(
    changing: Mapping[_Axis, _Changing], first: Mapping[_Axis, Index], found: Mapping[_Axis, Index]
) -> dict[_Axis, _Changing] | None:
    """Split the groups that an iteration has told apart, or return None if there are none."""
    groups: dict[Hashable, _Changing] = {}
    regrouped = {}
    for axis, size in found.items():
        if (old := changing.get(axis)) is None and size == first[axis]:
            continue
        only_grows = (old is None or old.only_grows) and index.at_most(first[axis], size)
        key = old, size - first[axis] if only_grows else (first[axis], size)
        if key not in groups:
            groups[key] = _Changing(fresh_symbol("grown" if only_grows else "size"), only_grows)
        regrouped[axis] = groups[key]
    return None if _progress(regrouped) == _progress(changing) else regrouped


def _progress(changing: Mapping[_Axis, _Changing]) -> tuple[int, int, int]:
    """Regrouping never lowers any of these counts, so they tell whether it has done anything."""
    groups = set(changing.values())
    return len(changing), len(groups), sum(not group.only_grows for group in groups)


def _stack_appended(block: Block, count: int, inner: set[str]) -> dict[int, int]:
    """Stop carrying the tensors that are only appended to, and yield their pieces as rows.

    That needs no memory that grows. The result gives each one's position, and its axis.
    """
    args, values = block.args[1:], list(nn.yielded(block))
    joins = {n: op for n in range(count) if (op := _sole_append(args[n], values[n], inner))}
    axes = {n: op.axis.data for n, op in joins.items()}
    block.erase_op(_terminator(block))
    values = [value for n, value in enumerate(values) if n not in joins]
    for n, op in joins.items():
        with building(block.add_op), builder.located(op.location):
            pieces = op.inputs[1:]
            values.append(builder.concat(pieces, axes[n]).value if pieces[1:] else pieces[0])
        block.erase_op(op)
        block.erase_arg(args[n])
    block.add_op(nn.YieldOp.create(operands=values))
    return axes


def _sole_append(arg: SSAValue, value: SSAValue, inner: set[str]) -> nn.ConcatOp | None:
    op = value.owner
    if not isinstance(op, nn.ConcatOp) or len(op.inputs) < 2 or op.inputs[0] is not arg:
        return None
    sizes = (size for piece in op.inputs[1:] for size in nn.type_of(piece).shape)
    is_private = arg.has_one_use() and value.has_one_use()
    return op if is_private and inner.isdisjoint(index.symbols(*sizes)) else None


def joined_rows(stack: Tensor, axis: int) -> Tensor:
    """Concatenate the rows of a tensor along one of their own axes."""
    count, row = stack.shape[0], stack.shape[1:]
    return stack.move_axis(0, axis).reshape(nn.replaced(row, axis, count * row[axis]))


def _extended(x: Tensor, stack: Tensor, axis: int) -> Tensor:
    pieces = joined_rows(stack, axis)
    return (
        pieces
        if x.shape == nn.replaced(pieces.shape, axis, 0)
        else builder.concat([x, pieces], axis)
    )


def _needed(sizes: Sequence[nn.CarriedSize], block: Block) -> list[nn.CarriedSize]:
    """Leave out the sizes that only the tensors which are now stacked had."""
    used = index.symbols(*(n for arg in block.args for n in nn.type_of(arg).shape))
    used = used.union(*map(symbols_used, block.walk()))
    return list(sizes) if any(size.symbol in used for size in sizes) else []


def _terminator(block: Block) -> nn.YieldOp:
    assert isinstance(block.last_op, nn.YieldOp)
    return block.last_op
