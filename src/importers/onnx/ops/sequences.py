"""Sequences and optionals, which become plain tensors while importing."""

from __future__ import annotations

import itertools

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import MAX_JOINED, Tensor, constant, iota, minimum, size_value, where
from nnopt.dialects.nn.control_builder import as_size, require_zero
from nnopt.errors import ModelError
from nnopt.importers.lists import PackedList
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.values import ABSENT, TensorSequence, Value

MAX_SEQUENCE = 1 << 16


def _sequence(value: Value) -> TensorSequence:
    if not isinstance(value, TensorSequence):
        raise ModelError("expected a sequence")
    return value


def _tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise ModelError("expected a tensor")
    return value


def _length(sequence: TensorSequence) -> Index:
    return len(items) if isinstance(items := sequence.contents, tuple) else items.length


def _position(node: OnnxNode, given: Value | None, sequence: TensorSequence, last: Index) -> Index:
    """Return a position counted from the start. One that is out of range fails at run time."""
    length = _length(sequence)
    (position,) = [last] if given is None else node.entries(_tensor(given).reshape(()), "position")
    if not isinstance(position, int) and not _can_pack(sequence):
        (position,) = node.ints(_tensor(given or sequence).reshape(()), "position")
    if isinstance(position, Tensor):
        return as_size(where(position < 0, position + size_value(length), position), "position")
    if index.at_most(position, -length - 1) or index.at_most(last + 1, position):
        raise ModelError(f"position {position} is out of range for a sequence of length {length}")
    if index.at_most(position, -1):
        return position + length
    return position if index.at_most(0, position) else position % index.maximum(length, 1)


def _can_pack(sequence: TensorSequence) -> bool:
    items = sequence.loose_items
    return items is None or len({(x.dtype, x.rank) for x in items}) == 1


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence(())


@converts("SequenceConstruct", takes=Takes.NARROW)
def sequence_construct(*tensors: Tensor) -> TensorSequence:
    return TensorSequence(tensors)


@converts("SequenceLength", takes=Takes.ANYTHING)
def sequence_length(sequence: Value) -> Tensor:
    return size_value(_length(_sequence(sequence)))


@converts("SequenceAt", takes=Takes.ANYTHING)
def sequence_at(node: OnnxNode, sequence: Value, position: Value) -> Tensor:
    source, chosen = _sequence(sequence), _tensor(position).reshape(())
    items = source.loose_items
    is_dynamic = node.peek(chosen) is None and not (node.iterations and node.context.unrolls)
    if items is None or (is_dynamic and _can_pack(source)):
        item = source.packed().item(chosen)
        node.context.note_rolled([item] if items and node.iterations else [])
        return item
    known = constant(node.ints(chosen, "position")[0], I64)
    return items[index.static_size(_position(node, known, source, len(items) - 1))]


@converts("SequenceInsert", takes=Takes.ANYTHING)
def sequence_insert(
    node: OnnxNode, sequence: Value, tensor: Value, position: Value | None = None
) -> TensorSequence:
    source, item = _sequence(sequence), _tensor(tensor)
    at = _position(node, position, source, _length(source))
    if isinstance(items := source.contents, tuple) and isinstance(at, int):
        return TensorSequence((*items[:at], item, *items[at:]))
    return TensorSequence(source.packed().inserted(at, item))


@converts("SequenceErase", takes=Takes.ANYTHING)
def sequence_erase(
    node: OnnxNode, sequence: Value, position: Value | None = None
) -> TensorSequence:
    source = _sequence(sequence)
    at = _position(node, position, source, _length(source) - 1)
    if isinstance(items := source.contents, tuple) and isinstance(at, int):
        return TensorSequence(items[:at] + items[at + 1 :])
    return TensorSequence(source.packed().erased(at))


@converts("ConcatFromSequence", takes=Takes.ANYTHING)
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Tensor:
    source = _sequence(sequence)
    if items := source.loose_items:
        return (builder.stack if new_axis else builder.concat)(items, axis)
    packed = source.packed()
    require_zero(1 - index.minimum(packed.length, 1), "the sequence is empty")
    if new_axis:
        return packed.stacked().move_axis(0, axis)
    return packed.concatenated(builder.normalize_axis(axis, len(packed.layout.item_shape)))


@converts("SplitToSequence", takes=Takes.NARROW)
def split_to_sequence(
    node: OnnxNode, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = x.axis(axis)
    share = None
    if not node.context.unrolls and (packed := _split_at_run_time(node, x, split, axis, keepdims)):
        node.context.note_rolled(packed.parts)
        return TensorSequence(packed)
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


def _split_at_run_time(
    node: OnnxNode, x: Tensor, split: Tensor | None, axis: int, keepdims: int
) -> PackedList | None:
    """Cut a tensor into a packed list, unless the parts are few and their number is known."""
    if split is not None and split.rank:
        return None if isinstance(split.size, int) else PackedList.of_pieces(x, axis, split)
    length, share = x.shape[axis], 1 if split is None else node.ints(split, "split")[0]
    if share < 1 or (isinstance(length, int) and (length <= share * MAX_JOINED or length % share)):
        return None
    if (count := index.ceil_div(length, share)) * share != length:
        lengths = minimum(size_value(length) - iota(count) * share, share)
        return PackedList.of_pieces(x, axis, lengths)
    rows = x.reshape(nn.replaced(x.shape, axis, count, share)).move_axis(axis, 0)
    return PackedList.of_rows(rows.squeeze([axis + 1]) if share == 1 and not keepdims else rows)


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
