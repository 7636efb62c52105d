"""Operators that make, reshape, cut and join tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, F64, I64, Array
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.control_builder import as_size
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import Node, Takes, converts

Ints = Sequence[int]

_ENDLESS = 2**31 - 1
"""Exporters write the largest 32-bit or 64-bit integer for a slice that runs to the end."""


@converts("Constant")
def literal(
    node: Node,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    sparse_value: Array | None = None,
) -> Tensor:
    forms = [
        (value, None),
        (sparse_value, None),
        (value_float, F32),
        (value_floats, F32),
        (value_int, I64),
        (value_ints, I64),
    ]
    for given, dtype in forms:
        if given is not None:
            return constant(given, dtype, node.outputs[0])
    raise ModelError("the constant has no value")


@converts("ConstantOfShape", takes=Takes.NARROW)
def constant_of_shape(node: Node, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = constant(0, F32) if value is None else constant(value).reshape(())
    return fill.broadcast(node.sizes(shape, "shape"))


@converts("Range")
def arange(
    node: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    start, limit, delta = (x.reshape(()) for x in (start, limit, delta))
    known = [node.knowledge.values[x.value] for x in (start, limit, delta)]
    first, last, step = (None if value is None else value.item() for value in known)
    if step == 0:
        raise ModelError("the step of a range cannot be 0")
    if isinstance(step, int) and first is not None and last is not None:
        count = index.maximum(
            index.ceil_div(last - first if step > 0 else first - last, abs(step)), 0
        )
    else:
        steps = build(nn.CeilOp, (limit.cast(F64) - start.cast(F64)) / delta.cast(F64))
        (count,) = node.sizes(builder.maximum(steps, 0).cast(I64), "length")
    return builder.iota(count).cast(start.dtype) * delta + start


@converts("Shape", takes=Takes.NARROW)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return builder.sizes(x.shape[start:end])


@converts("Size", takes=Takes.NARROW)
def size_of(x: Tensor) -> Tensor:
    return builder.sizes([x.size], ())


@converts("Reshape", takes=Takes.NARROW)
def reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = node.entries(shape, "shape")
    known = [size for size in sizes if not isinstance(size, Tensor)]
    shown = listed("?" if isinstance(size, Tensor) else size for size in sizes)
    refusal = f"cannot reshape {listed(x.shape)} to {shown}"
    if known.count(-1) > 1 or (not allowzero and 0 in sizes[x.rank :]):
        raise ModelError(refusal)
    for axis, size in enumerate([] if allowzero else sizes[: x.rank]):
        if isinstance(size, Tensor):
            sizes[axis] = builder.where(
                builder.equal(size, 0), builder.size_value(x.shape[axis]), size
            )
        elif size == 0:
            sizes[axis] = x.shape[axis]
    resolved = _bind_sizes(sizes, x.size)
    if -1 in resolved:
        others = index.product(size for size in resolved if size != -1)
        if index.bounds(others).high <= 0:
            raise ModelError(refusal)
        resolved[resolved.index(-1)] = x.size // others
    return x.reshape(resolved)


def _bind_sizes(sizes: Sequence[Index | Tensor], total: Index) -> list[Index]:
    """Give a symbol to each entry that is data. One of them may be -1, for what is left over."""
    if not any(isinstance(size, Tensor) for size in sizes):
        return [size for size in sizes if not isinstance(size, Tensor)]
    tensors = [size if isinstance(size, Tensor) else builder.size_value(size) for size in sizes]
    rest = builder.size_value(total) / abs(functools.reduce(operator.mul, tensors))
    return [
        as_size(builder.where(builder.equal(size, -1), rest, size), "size")
        if isinstance(size, Tensor)
        else size
        for size in sizes
    ]


@converts("Flatten", takes=Takes.NARROW)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    cut = x.rank if axis == x.rank else x.axis(axis)
    return x.reshape([index.product(x.shape[:cut]), index.product(x.shape[cut:])])


@converts("Squeeze", takes=Takes.NARROW)
def squeeze(node: Node, x: Tensor, axes_input: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    if chosen := node.ints(axes_input or axes, "axes"):
        return x.squeeze(chosen)
    return x.reshape(size for size in node.static(x.shape, "rank") if size != 1)


@converts("Unsqueeze", takes=Takes.NARROW)
def unsqueeze(
    node: Node, x: Tensor, axes_input: Tensor | None = None, *, axes: Ints = ()
) -> Tensor:
    return x.unsqueeze(node.ints(axes_input or axes, "axes"))


@converts("Transpose", takes=Takes.NARROW)
def transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    return x.transpose(map(x.axis, perm) if perm else reversed(range(x.rank)))


@converts("Expand", takes=Takes.NARROW)
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast(nn.Requirements().broadcast(x.shape, tuple(node.sizes(shape, "shape"))))


@converts("Tile", takes=Takes.NARROW)
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    counts = node.sizes(repeats, "repeats")
    if len(counts) != x.rank:
        raise ModelError(f"a tensor of rank {x.rank} needs {x.rank} repeats, not {len(counts)}")
    pairs = list(zip(counts, x.shape, strict=True))
    copies = x.unsqueeze(range(0, 2 * x.rank, 2)).broadcast(n for pair in pairs for n in pair)
    return copies.reshape(count * size for count, size in pairs)


@converts("Concat", takes=Takes.NARROW)
def concat(first: Tensor, *rest: Tensor, axis: int) -> Tensor:
    return builder.concat([first, *rest], axis)


@converts("Split", takes=Takes.NARROW)
def split_up(
    node: Node,
    x: Tensor,
    split_input: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    split: Ints = (),
) -> list[Tensor]:
    axis, count = x.axis(axis), len(node.outputs)
    length, sizes = x.shape[axis], node.sizes(split_input or split, "split")
    if not sizes:
        share = index.ceil_div(length, count)
        sizes = [share] * (count - 1) + [length - share * (count - 1)]
    message = f"parts of sizes {listed(sizes)} do not split an axis of size {length} {count} ways"
    nn.Requirements().equal(index.total(sizes), length, message)
    nn.Requirements().equal(len(sizes), count, message)
    return [x.narrow(axis, index.total(sizes[:part]), size) for part, size in enumerate(sizes)]


@converts("Gather", takes=Takes.NARROW)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return build(nn.GatherOp, x, indices, axis=x.axis(axis))


@converts("Slice", takes=Takes.NARROW)
def slice_by_attributes(x: Tensor, *, starts: Ints, ends: Ints, axes: Ints = ()) -> Tensor:
    return _slice(x, starts, ends, axes, ())


@converts("Slice", since=10, takes=Takes.NARROW)
def slice_by_inputs(
    node: Node,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    bounds = node.sizes(starts, "starts", signed=True), node.sizes(ends, "ends", signed=True)
    return _slice(x, *bounds, node.ints(axes or (), "axes"), node.ints(steps or (), "steps"))


def _slice(
    x: Tensor, starts: Sequence[Index], ends: Sequence[Index], axes: Ints, steps: Ints
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ModelError("a slice needs a start, an end and a step other than 0 for each axis")
    firsts: list[Index] = [0] * x.rank
    sizes, strides = list(x.shape), [1] * x.rank
    for start, end, axis, step in zip(starts, ends, map(x.axis, axes), steps, strict=True):
        length = x.shape[axis]
        if step > 0:
            first = _clamp(start, length, 0, length)
            distance = _clamp(end, length, 0, length) - first
        else:
            first = _clamp(start, length, 0, length - 1)
            distance = first - _clamp(end, length, -1, length - 1)
        sizes[axis] = index.maximum(index.ceil_div(distance, min(abs(step), _ENDLESS)), 0)
        firsts[axis], strides[axis] = first, step if abs(step) < _ENDLESS else 1
    return build(nn.SliceOp, x, starts=tuple(firsts), sizes=tuple(sizes), steps=tuple(strides))


def _clamp(position: Index, length: Index, low: Index, high: Index) -> Index:
    """A slice bound, counted from the start and brought into range."""
    if isinstance(position, int) and abs(position) >= _ENDLESS and not isinstance(length, int):
        return high if position > 0 else index.minimum(low, high)
    if not index.at_most(0, position):
        # Adds the length exactly when the position is negative.
        position += length * index.minimum(index.maximum(-position, 0), 1)
    return index.minimum(index.maximum(position, low), high)
