"""Building loops, branches and data-dependent sizes from Python functions on `Tensor`s."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import Attribute, Block

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, add, building, fresh_symbol
from nnopt.errors import ModelError

Body = Callable[..., Sequence[Tensor]]


class ShapeChangeError(ModelError):
    """A loop's body changes the type of a carried value, or two branches differ in type."""


def as_size(value: Tensor, stem: str = "count") -> Index:
    """A new symbol that takes the value of a one-element tensor when the model runs."""
    symbol = fresh_symbol(stem)
    add(nn.BindOp.of(symbol, value.reshape(()).cast(I64).value))
    return index.symbol(symbol)


def require_zero(size: Index, message: str) -> None:
    """Stop the run with `message` unless an expression of sizes is 0."""
    if size != 0:
        add(nn.RequireOp.of(size, message))


def trace_block(types: Sequence[Attribute], body: Body) -> Block:
    block = Block(arg_types=types)
    try:
        with building(block.add_op):
            results = body(*map(Tensor, block.args))
    except BaseException:
        block.erase(safe_erase=False)
        raise
    block.add_op(nn.YieldOp.create(operands=[result.value for result in results]))
    return block


def repeat(count: Index, initial: Sequence[Tensor], body: Body) -> list[Tensor]:
    """`body(step, *carried)` gives the next carried values, and then any rows to be stacked."""
    types = [x.value.type for x in initial]
    block = trace_block([nn.COUNTER, *types], body)
    rows = [nn.type_of(row) for row in nn.yielded(block)[len(types) :]]
    _require_types([block], [*types, *rows])
    return add(nn.ForOp.of([x.value for x in initial], block, count=index.maximum(count, 0)))


def repeat_while(initial: Sequence[Tensor], body: Body) -> list[Tensor]:
    """`body(*carried)` gives the next carried values. The first of them says whether to go on."""
    types = [x.value.type for x in initial]
    block = trace_block(types, body)
    _require_types([block], types)
    return add(nn.WhileOp.of([x.value for x in initial], block))


def choose(condition: Tensor, if_true: Body, if_false: Body) -> list[Tensor]:
    first = trace_block([], if_true)
    try:
        second = trace_block([], if_false)
    except BaseException:
        first.erase(safe_erase=False)
        raise
    _require_types([first, second], [x.type for x in nn.yielded(first)])
    return add(nn.IfOp.of([condition.reshape(()).value], first, second))


def _require_types(blocks: Sequence[Block], types: Sequence[Attribute]) -> None:
    """Each block yields these types, and none of them has a size known only inside."""
    inner = {symbol for block in blocks for symbol in nn.symbols_bound_in(block)}
    found = [[nn.type_of(x) for x in nn.yielded(block)] for block in blocks]
    escapes = inner & index.symbols(*(size for tensor in found[0] for size in tensor.shape))
    if escapes or any(yielded != list(types) for yielded in found):
        for block in blocks:
            block.erase(safe_erase=False)
        raise ShapeChangeError("the shapes differ from one iteration or branch to another")
