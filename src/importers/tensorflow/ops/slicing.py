"""Ops that cut, join and reverse tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    concat,
    equal,
    iota,
    maximum,
    size_value,
    sizes,
    stack,
    where,
)
from nnopt.dialects.nn.control_builder import as_size
from nnopt.dialects.nn.decompositions.addressing import (
    reversed_prefixes,
    scatter_distinct,
    with_shape,
)
from nnopt.dialects.nn.decompositions.padding import bring_inside
from nnopt.dialects.nn.decompositions.slicing import sliced, split_into
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.registry import AttributeGroup
from nnopt.importers.tensorflow.arguments import one_axis, one_int
from nnopt.importers.tensorflow.registry import converts


@converts("ConcatV2", takes=Takes.NARROW)
def concatenate(node: Node, values: Sequence[Tensor], axis: Tensor) -> Tensor:
    return concat(_some(values), one_int(node, axis, "axis"))


@converts("Concat", takes=Takes.NARROW)
def concatenate_axis_first(node: Node, axis: Tensor, values: Sequence[Tensor]) -> Tensor:
    return concatenate(node, values, axis)


@converts("Pack", takes=Takes.NARROW)
def pack(values: Sequence[Tensor], *, axis: int) -> Tensor:
    return stack(_some(values), axis)


def _some(values: Sequence[Tensor]) -> Sequence[Tensor]:
    if not values:
        raise ModelError("there is nothing to join")
    return values


@converts("Unpack", takes=Takes.NARROW)
def unpack(value: Tensor, *, num: int, axis: int) -> list[Tensor]:
    axis = value.axis(axis)
    value = with_shape(value, nn.replaced(value.shape, axis, num), "input")
    return [value.narrow(axis, position, 1).squeeze([axis]) for position in range(num)]


@converts("Split", takes=Takes.NARROW)
def split_evenly(node: Node, split_dim: Tensor, value: Tensor, *, num_split: int) -> list[Tensor]:
    axis = one_axis(node, value, split_dim)
    share = value.shape[axis] // max(num_split, 1)
    return _split(value, axis, [share] * num_split, num_split)


@converts("SplitV", takes=Takes.NARROW)
def split(
    node: Node, value: Tensor, size_splits: Tensor, split_dim: Tensor, *, num_split: int
) -> list[Tensor]:
    """One of the sizes may be -1, for what is left over."""
    axis, entries = one_axis(node, value, split_dim), node.entries(size_splits, "sizes")
    length = value.shape[axis]
    if any(isinstance(entry, Tensor) for entry in entries):
        stated = size_splits.cast(I64)
        rest = size_value(length) - maximum(stated, 0).reduce("sum", [0])
        return _split(
            value, axis, node.sizes(where(equal(stated, -1), rest, stated), "sizes"), num_split
        )
    lengths = node.sizes(size_splits, "sizes")
    if -1 in lengths:
        lengths[lengths.index(-1)] = length - index.total(lengths) - 1
    return _split(value, axis, lengths, num_split)


def _split(x: Tensor, axis: int, lengths: Sequence[Index], count: int) -> list[Tensor]:
    total = index.total(lengths)
    if index.symbols(total, x.shape[axis]):  # Then the parts are counted up when the model runs.
        x = with_shape(x, nn.replaced(x.shape, axis, total), "input")
    return split_into(x, axis, lengths, count)


@converts("Slice", takes=Takes.NARROW)
def slice_by_sizes(node: Node, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    """A size of -1 runs to the end. Unlike in StridedSlice, nothing is brought into range."""
    starts, entries = node.sizes(begin, "start"), node.entries(size, "size")
    if not len(starts) == len(entries) == x.rank:
        raise ModelError(f"a tensor of rank {x.rank} needs {x.rank} starts and {x.rank} sizes")

    def length(entry: Index | Tensor, start: Index, whole: Index) -> Index:
        if isinstance(entry, Tensor):
            return as_size(where(equal(entry, -1), size_value(whole - start), entry), "size")
        return whole - start if entry == -1 else entry

    lengths = tuple(map(length, entries, starts, x.shape))
    return build(nn.SliceOp, x, starts=tuple(starts), sizes=lengths, steps=(1,) * x.rank)


@dataclass(frozen=True, kw_only=True)
class SliceMasks(AttributeGroup):
    """Bit `n` of each mask applies to the `n`th item in the brackets."""

    begin_mask: int
    end_mask: int
    ellipsis_mask: int
    new_axis_mask: int
    shrink_axis_mask: int


@converts("StridedSlice", takes=Takes.NARROW)
def strided_slice(
    node: Node, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, *, masks: SliceMasks
) -> Tensor:
    """Index a tensor as NumPy's basic indexing does."""
    starts, ends = node.entries(begin, "start"), node.entries(end, "end")
    steps = node.ints(strides, "strides")
    if not len(starts) == len(ends) == len(steps):
        raise ModelError("a slice needs as many starts and ends as strides")
    ellipses = sum(_has(masks.ellipsis_mask, item) for item in range(len(steps)))
    without_axis = masks.ellipsis_mask | masks.new_axis_mask
    spanned = x.rank - sum(not _has(without_axis, item) for item in range(len(steps)))
    if ellipses > 1 or spanned < 0:
        raise ModelError(
            f"the slice has too many indices or ellipses for the shape {listed(x.shape)}"
        )
    axis = 0
    shape: list[Index] = []
    for item, (start, stop, step) in enumerate(zip(starts, ends, steps, strict=True)):
        if _has(masks.ellipsis_mask, item):
            shape += x.shape[axis : axis + spanned]
            axis += spanned
        elif _has(masks.new_axis_mask, item):
            shape.append(1)
        elif _has(masks.shrink_axis_mask, item):
            x = _pick(x, axis, start)
            axis += 1
        else:
            first = None if _has(masks.begin_mask, item) else start
            last = None if _has(masks.end_mask, item) else stop
            x = _range(node, x, axis, first, last, step)
            shape.append(x.shape[axis])
            axis += 1
    return x.reshape([*shape, *x.shape[axis:]])


@converts("TensorStridedSliceUpdate", takes=Takes.NARROW)
def update_slice(
    node: Node,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    value: Tensor,
    *,
    masks: SliceMasks,
) -> Tensor:
    places = strided_slice(node, iota(x.size).reshape(x.shape), begin, end, strides, masks=masks)
    flat = scatter_distinct(x.reshape([x.size]), places, value.broadcast(places.shape))
    return flat.reshape(x.shape)


def _has(mask: int, item: int) -> bool:
    return bool(mask >> item & 1)


def _pick(x: Tensor, axis: int, position: Index | Tensor) -> Tensor:
    """Select one position and keep the axis. It may count from the end, but must exist."""
    if isinstance(position, Tensor):
        return x.take(position.reshape([1]), axis)
    if index.at_most(position, -1):
        return x.narrow(axis, position + x.shape[axis], 1)
    return (
        x.narrow(axis, position, 1)
        if index.at_most(0, position)
        else x.take(sizes([position]), axis)
    )


def _range(
    node: Node,
    x: Tensor,
    axis: int,
    start: Index | Tensor | None,
    stop: Index | Tensor | None,
    step: int,
) -> Tensor:
    if start is None and stop is None and step == 1:
        return x
    length = x.shape[axis]

    def bound(given: Index | Tensor | None, default: Index) -> Index:
        if isinstance(given, Tensor):
            return node.sizes(given, "bound", signed=True)[0]
        return default if given is None else given

    first, last = (
        (bound(start, 0), bound(stop, length))
        if step > 0
        else (bound(start, -1), bound(stop, -length - 1))
    )
    return sliced(x, [first], [last], [axis], [step], lowest_start=-1)


@converts("ReverseV2", takes=Takes.NARROW)
def reverse(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    axes = [x.axis(given) for given in node.ints(axis, "axes")]
    if len(set(axes)) < len(axes):
        raise ModelError(f"the axes {axes} repeat")
    return functools.reduce(Tensor.flip, axes, x)


@converts("Reverse", takes=Takes.NARROW)
def reverse_by_flags(node: Node, x: Tensor, dims: Tensor) -> Tensor:
    flags = node.value(with_shape(dims, [x.rank], "flags"), "axes")
    return functools.reduce(Tensor.flip, np.flatnonzero(flags).tolist(), x)


@converts("ReverseSequence", takes=Takes.NARROW)
def reverse_sequence(x: Tensor, seq_lengths: Tensor, *, seq_dim: int, batch_dim: int) -> Tensor:
    leading = [x.axis(batch_dim), x.axis(seq_dim)]
    order = leading + [axis for axis in range(x.rank) if axis not in leading]
    result = reversed_prefixes(x.transpose(order), seq_lengths, time_axis=1)
    return result.transpose(map(order.index, range(x.rank)))


@converts("Roll", takes=Takes.NARROW)
def roll(node: Node, x: Tensor, shift: Tensor, axis: Tensor) -> Tensor:
    shifts, axes = node.entries(shift, "shifts"), node.ints(axis, "axes")
    if len(shifts) != len(axes):
        raise ModelError(f"{len(axes)} axes need as many shifts, not {len(shifts)}")
    for amount, along in zip(shifts, map(x.axis, axes), strict=True):
        sources = iota(x.shape[along]) - (
            amount if isinstance(amount, Tensor) else size_value(amount)
        )
        x = x.take(bring_inside(sources, x.shape[along], "wrap"), along)
    return x
