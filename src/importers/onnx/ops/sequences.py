"""Sequences and optionals, which are taken apart into tensors while importing."""

from __future__ import annotations

import itertools

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.values import ABSENT, TensorSequence, Value

MAX_SEQUENCE = 1 << 16


def _items(value: Value) -> tuple[Tensor, ...]:
    if not isinstance(value, TensorSequence):
        raise ModelError("expected a sequence")
    return value.items


def _tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise ModelError("expected a tensor")
    return value


def _position(node: OnnxNode, given: Value | None, length: int, last: int) -> int:
    position = last if given is None else node.ints(_tensor(given).reshape(()), "position")[0]
    if not -length <= position <= last:
        raise ModelError(f"position {position} is out of range for a sequence of length {length}")
    return position + length if position < 0 else position


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence(())


@converts("SequenceConstruct", takes=Takes.NARROW)
def sequence_construct(*tensors: Tensor) -> TensorSequence:
    return TensorSequence(tensors)


@converts("SequenceLength", takes=Takes.ANYTHING)
def sequence_length(sequence: Value) -> Tensor:
    return constant(len(_items(sequence)), I64)


@converts("SequenceAt", takes=Takes.ANYTHING)
def sequence_at(node: OnnxNode, sequence: Value, position: Value) -> Tensor:
    items, chosen = _items(sequence), _tensor(position).reshape(())
    alike = len({item.value.type for item in items}) == 1
    # In a loop, every iteration would stack the items anew. It is better unrolled.
    if alike and node.peek(chosen) is None and not node.iterations:
        return builder.stack(items).take(chosen)
    return items[_position(node, chosen, len(items), len(items) - 1)]


@converts("SequenceInsert", takes=Takes.ANYTHING)
def sequence_insert(
    node: OnnxNode, sequence: Value, tensor: Value, position: Value | None = None
) -> TensorSequence:
    items = _items(sequence)
    at = _position(node, position, len(items), len(items))
    return TensorSequence((*items[:at], _tensor(tensor), *items[at:]))


@converts("SequenceErase", takes=Takes.ANYTHING)
def sequence_erase(
    node: OnnxNode, sequence: Value, position: Value | None = None
) -> TensorSequence:
    items = _items(sequence)
    at = _position(node, position, len(items), len(items) - 1)
    return TensorSequence(items[:at] + items[at + 1 :])


@converts("ConcatFromSequence", takes=Takes.ANYTHING)
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Tensor:
    if not _items(sequence):
        raise ModelError("the sequence is empty")
    return (builder.stack if new_axis else builder.concat)(_items(sequence), axis)


@converts("SplitToSequence", takes=Takes.NARROW)
def split_to_sequence(
    node: OnnxNode, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = x.axis(axis)
    share = None
    if split is not None and split.rank:
        sizes = node.sizes(split, "split")
    else:
        share = 1 if split is None else node.ints(split, "split")[0]
        (length,) = node.static([x.shape[axis]], "number of parts")
        if share < 1 or length > share * MAX_SEQUENCE:
            raise ModelError(f"an axis of size {length} cannot be cut into parts of {share}")
        sizes = [min(share, length - start) for start in range(0, length, share)]
    message = f"the parts do not add up to the axis of size {x.shape[axis]}"
    nn.Requirements().equal(index.total(sizes), x.shape[axis], message)
    starts = itertools.accumulate(sizes, initial=0)
    parts = [x.narrow(axis, start, size) for start, size in zip(starts, sizes, strict=False)]
    # The specification ignores keepdims beside a split, but PyTorch exports unbind with both.
    squeezes = share == 1 and not keepdims
    return TensorSequence(tuple(part.squeeze([axis]) if squeezes else part for part in parts))


@converts("Optional", takes=Takes.ANYTHING)
def optional(element: Value | None = None, *, type: object = None) -> Value:
    return ABSENT if element is None else element


@converts("OptionalHasElement", takes=Takes.ANYTHING)
def optional_has_element(value: Value | None = None) -> Tensor:
    return constant(value is not None and value is not ABSENT)


@converts("OptionalGetElement", takes=Takes.ANYTHING)
def optional_get_element(value: Value) -> Value:
    if value is ABSENT:
        raise ModelError("the optional is empty")
    return value
