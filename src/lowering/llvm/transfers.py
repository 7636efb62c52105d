"""Transfers as calls of the two copy hooks, and the hooks' default, which is `memcpy`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from nnopt import abi
from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder, State
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.types import POINTER, Type, i1, i8, i32


class _CopyAxis(NamedTuple):
    """Strides are in bytes."""

    size: Index
    buffer_stride: Index
    tile_stride: Index


def emit_transfer(
    op: loop.TransferOp | loop.WaitOp,
    indices: Indices,
    value_of: Callable[[SSAValue], Value],
    resolve: Callable[[Index], Index],
) -> None:
    """A hook takes rows of bytes, as a 2-D DMA does. A box with more axes takes several calls."""
    function, channel = indices.function, indices.function.constant(op.channel.data, i32)
    if isinstance(op, loop.WaitOp):
        function.call(abi.COPY_WAIT, [channel])
        return
    buffer_strides, tile_strides = (_strides(x) for x in (op.buffer, op.tile))
    at = [0 if position.index is None else position.index for position in op.at.data]
    places = [
        function.advance(value_of(memory), indices.value(resolve(_offset(where, strides))), i8)
        for memory, where, strides in (
            (op.buffer, at, buffer_strides),
            (op.tile, op.tile_at.data, tile_strides),
        )
    ]
    looked_up = (x for x, p in zip(buffer_strides, op.at.data, strict=True) if p.index is None)
    for lookup, stride in zip(op.lookups, looked_up, strict=True):
        row = function.as_index(value_of(lookup))
        offset = function.binary("mul", row, indices.value(stride))
        places[0] = function.advance(places[0], offset, i8)

    sizes = [resolve(size) for size in op.sizes.data]
    own = tile_strides[len(tile_strides) - len(sizes) :]
    element = _CopyAxis(loop.buffer_type(op.buffer).dtype.itemsize, 1, 1)
    *outer, run = _joined([*map(_CopyAxis, sizes, buffer_strides, own), element])
    rows = outer.pop() if outer else _CopyAxis(1, run.size, run.size)
    order = -1 if isinstance(op, loop.FetchOp) else 1

    def start(axes: Sequence[_CopyAxis], places: Sequence[Value]) -> State:
        def one(number: Value, state: State) -> State:
            steps = (function.binary("mul", number, indices.value(x)) for x in axes[0][1:])
            moved = [function.advance(x, n, i8) for x, n in zip(places, steps, strict=True)]
            return start(axes[1:], moved)

        if axes:
            return function.loop(function.integer(0), indices.value(axes[0].size), [], one)
        numbers = [run.size, rows.size, *rows[1:][::order]]
        words = (_as_size(function, indices.value(x), indices.linkage.size_type) for x in numbers)
        function.call(abi.COPY_START, [channel, *places[::order], *words])
        return []

    due = None
    for count in (*sizes, 1 if op.when is None else resolve(op.when.data)):
        if not indices.at_most(1, count):
            is_positive = function.compare("sgt", indices.value(count), function.integer(0))
            due = function.both(due, is_positive)
    if due is None:
        start(outer, places)
    else:
        function.branch(due, lambda: start(outer, places), list)


def _strides(buffer: SSAValue) -> list[Index]:
    kind = loop.buffer_type(buffer)
    return [stride * kind.dtype.itemsize for stride in index.row_major_strides(kind.shape)]


def _offset(at: Sequence[Index], strides: Sequence[Index]) -> Index:
    return index.rejoin(index.total(x * stride for x, stride in zip(at, strides, strict=True)))


def _joined(axes: Sequence[_CopyAxis]) -> list[_CopyAxis]:
    """Neighbours that run on in both memories become one. The last is then a run of bytes."""
    joined = [axes[-1]]
    for axis in reversed([x for x in axes[:-1] if x.size != 1]):
        inner = joined[0]
        if axis[1:] == (inner.size * inner.buffer_stride, inner.size * inner.tile_stride):
            joined[0] = inner._replace(size=axis.size * inner.size)
        else:
            joined.insert(0, axis)
    return joined


def _as_size(function: IrBuilder, value: Value, size_type: Type) -> Value:
    return value if value.type == size_type else function.convert("trunc", value, size_type)


def default_hooks(size_type: Type) -> list[Function]:
    """Each copy is made at once, so there is nothing to wait for."""
    start = IrBuilder(abi.COPY_START, [i32, POINTER, POINTER, *[size_type] * 4], index=size_type)
    _, to, source, size, rows, *strides = start.args

    def row(_: Value, places: State) -> State:
        args = [*places, size, start.constant(False, i1)]
        start.intrinsic("memcpy", args, None, POINTER, POINTER, size_type)
        return [start.advance(x, stride, i8) for x, stride in zip(places, strides, strict=True)]

    start.loop(start.integer(0), rows, [to, source], row)
    return [start.finish(), IrBuilder(abi.COPY_WAIT, [i32]).finish()]
