"""TensorList ops, and the TensorArray ops of TensorFlow 1.

A TensorArray has a handle, and a `flow` that orders the ops on it. Here the flow is the list.
"""

from __future__ import annotations

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I32, I64, DType
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, constant, maximum, size_value, sizes
from nnopt.dialects.nn.decompositions.addressing import checked_from_start, with_shape
from nnopt.errors import ModelError
from nnopt.importers.lists import PackedList
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.lists import ElementShape, Entry, Journal, TensorList
from nnopt.importers.tensorflow.registry import converts
from nnopt.importers.tensorflow.tensors import PartialShape
from nnopt.importers.tensorflow.values import Unavailable, Value, as_list, as_tensor


def _stated_shape(node: Node, element_shape: Value) -> ElementShape:
    """A scalar stands for an unknown rank, and a negative size for a dynamic one."""
    given = as_tensor(element_shape, "element shape")
    if not given.rank:
        return None
    entries = node.entries(given, "element shape")
    return tuple(None if isinstance(x, Tensor) or index.at_most(x, -1) else x for x in entries)


def _size(node: Node, value: Value, role: str) -> Index:
    (size,) = node.sizes(as_tensor(value, role).reshape(()), role)
    if index.at_most(size, -1):
        raise ModelError(f"the {role} cannot be negative")
    return size


def _behind_casts(x: Tensor) -> Tensor:
    while isinstance(op := x.value.owner, nn.CastOp) and x.dtype in (I32, I64):
        x = Tensor(op.operands[0])
    return x


def _picked(node: Node, items: PackedList, position: Value) -> Tensor:
    chosen = as_tensor(position, "index").reshape(())
    if (number := _behind_casts(chosen)) in node.iterations:
        return items.item(number)  # It cannot be negative.
    return items.item(checked_from_start(chosen, items.length))


def _counts_from_zero(node: Node, positions: Tensor) -> bool:
    if (known := node.peek(positions)) is not None:
        return bool(known.tolist() == list(range(known.size)))
    for kind, neutral in ((nn.AddOp, 0), (nn.MulOp, 1)):  # A Range is `iota * delta + start`.
        op = positions.value.owner
        if (
            isinstance(op, kind)
            and not Tensor(op.rhs).rank
            and node.peek(Tensor(op.rhs)) == neutral
        ):
            positions = Tensor(op.lhs)
    return isinstance(_behind_casts(positions).value.owner, nn.IotaOp)


def _gathered(node: Node, items: PackedList, indices: Value) -> Tensor:
    positions = as_tensor(indices, "indices")
    if items.table is None and _counts_from_zero(node, positions):
        return items.data.narrow(0, 0, positions.size)
    return items.gathered(checked_from_start(positions, items.length)).stacked()


def _scattered(node: Node, items: TensorList, indices: Value, value: Value, grows: bool) -> Value:
    positions, rows = as_tensor(indices, "indices"), as_tensor(value, "value")
    rows = with_shape(rows, [positions.size, *rows.shape[1:]], "value")
    if _counts_from_zero(node, positions):
        return items.covered(rows, grows)
    return items.written(node, positions, rows, grows)


def _concatenated(items: PackedList) -> list[Value]:
    """The elements joined on their first axis, and the length of each."""
    if not items.layout.item_shape:
        raise ModelError("scalars cannot be concatenated")
    return [items.concatenated(0), items.lengths(0)]


def _split(node: Node, value: Value, lengths: Value) -> PackedList:
    x, parts = as_tensor(value, "value"), as_tensor(lengths, "lengths")
    if (known := node.peek(parts)) is None or len(set(known.flat)) > 1:
        return PackedList.of_pieces(x, x.axis(0), parts)
    return PackedList.of_rows(x.reshape([known.size, int(known.max(initial=0)), *x.shape[1:]]))


@converts("TensorListReserve", takes=Takes.ANYTHING)
def reserve(
    node: Node, element_shape: Value, num_elements: Value, *, element_dtype: DType
) -> Value:
    length = _size(node, num_elements, "number of elements")
    return TensorList(element_dtype, length, _stated_shape(node, element_shape))


@converts("EmptyTensorList", takes=Takes.ANYTHING)
def empty(node: Node, element_shape: Value, _max_elements: Value, *, element_dtype: DType) -> Value:
    return TensorList(element_dtype, 0, _stated_shape(node, element_shape))


@converts("TensorListFromTensor", takes=Takes.ANYTHING)
def from_tensor(tensor: Value, _element_shape: Value) -> Value:
    return TensorList.of(as_tensor(tensor, "input"))


@converts("TensorListStack", takes=Takes.ANYTHING)
def stack_list(node: Node, handle: Value, element_shape: Value, *, num_elements: int) -> Value:
    rows = as_list(handle).stacked(_stated_shape(node, element_shape))
    return rows if num_elements < 0 else with_shape(rows, [num_elements, *rows.shape[1:]], "list")


@converts("TensorListGetItem", takes=Takes.ANYTHING)
def get_item(node: Node, handle: Value, position: Value, element_shape: Value) -> Value:
    return _picked(node, as_list(handle).items(_stated_shape(node, element_shape)), position)


@converts("TensorListSetItem", takes=Takes.ANYTHING)
def set_item(
    node: Node,
    handle: Value,
    position: Value,
    item: Value,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> Value:
    at, row = as_tensor(position, "index").reshape(()), as_tensor(item, "item")
    if isinstance(handle, Journal):
        return handle.noting(Entry(at, row, resize_if_index_out_of_bounds))
    return as_list(handle).written(node, at, row, resize_if_index_out_of_bounds)


@converts("TensorListPushBack", takes=Takes.ANYTHING)
def push_back(handle: Value, item: Value) -> Value:
    row = as_tensor(item, "item")
    if isinstance(handle, Journal):
        return handle.noting(Entry(None, row))
    return as_list(handle).appended(row)


@converts("TensorListPopBack", takes=Takes.ANYTHING)
def pop_back(node: Node, handle: Value, element_shape: Value) -> list[Value]:
    items = as_list(handle)
    last = items.items(_stated_shape(node, element_shape)).item(constant(-1, I64))
    return [items.resized(index.maximum(items.length - 1, 0)), last]


@converts("TensorListLength", takes=Takes.ANYTHING)
def length_of(handle: Value) -> Value:
    return size_value(as_list(handle).length, I32)


@converts("TensorListElementShape", takes=Takes.ANYTHING)
def element_shape_of(handle: Value, *, shape_type: DType) -> Value:
    if (shape := as_list(handle).item_shape) is None:
        return constant(-1, shape_type)
    return sizes([-1 if size is None else size for size in shape]).cast(shape_type)


@converts("TensorListResize", takes=Takes.ANYTHING)
def resize_list(node: Node, handle: Value, size: Value) -> Value:
    return as_list(handle).resized(_size(node, size, "size"))


@converts("TensorListGather", takes=Takes.ANYTHING)
def gather_list(node: Node, handle: Value, indices: Value, element_shape: Value) -> Value:
    return _gathered(node, as_list(handle).items(_stated_shape(node, element_shape)), indices)


@converts("TensorListScatter", "TensorListScatterV2", takes=Takes.ANYTHING)
def scatter_list(
    node: Node, tensor: Value, indices: Value, _element_shape: Value, count: Value | None = None
) -> Value:
    least = 0 if count is None else _size(node, maximum(as_tensor(count, "size"), 0), "size")
    items = TensorList(as_tensor(tensor, "input").dtype, least)
    return _scattered(node, items, indices, tensor, grows=True)


@converts("TensorListScatterIntoExistingList", takes=Takes.ANYTHING)
def scatter_into(node: Node, handle: Value, tensor: Value, indices: Value) -> Value:
    return _scattered(node, as_list(handle), indices, tensor, grows=True)


@converts("TensorListConcat", takes=Takes.ANYTHING)
def concat_list(handle: Value, *, element_shape: PartialShape) -> list[Value]:
    return _concatenated(as_list(handle).items(element_shape))


@converts("TensorListConcatV2", takes=Takes.ANYTHING)
def concat_list_v2(node: Node, handle: Value, element_shape: Value, _leading: Value) -> list[Value]:
    return _concatenated(as_list(handle).items(_stated_shape(node, element_shape)))


@converts("TensorListSplit", takes=Takes.ANYTHING)
def split_list(node: Node, tensor: Value, _element_shape: Value, lengths: Value) -> Value:
    pieces = _split(node, tensor, lengths)
    return TensorList(pieces.layout.dtype, pieces.length).with_contents(pieces)


@converts(
    "TensorArrayV3",
    takes=Takes.ANYTHING,
    ignores=["clear_after_read", "identical_element_shapes", "tensor_array_name"],
)
def array(
    node: Node, size: Value, *, dtype: DType, element_shape: PartialShape, dynamic_size: bool
) -> list[Value]:
    flow = TensorList(dtype, _size(node, size, "size"), element_shape, grows=dynamic_size)
    return [Unavailable(f"the handle of the TensorArray '{node.name}' is not a tensor"), flow]


@converts("TensorArrayReadV3", takes=Takes.ANYTHING)
def read_array(node: Node, _handle: Value, position: Value, flow: Value) -> Value:
    return _picked(node, as_list(flow).items(), position)


@converts("TensorArrayWriteV3", takes=Takes.ANYTHING)
def write_array(node: Node, _handle: Value, position: Value, value: Value, flow: Value) -> Value:
    return set_item(node, flow, position, value)


@converts("TensorArrayGatherV3", takes=Takes.ANYTHING)
def gather_array(
    node: Node, _handle: Value, indices: Value, flow: Value, *, element_shape: PartialShape
) -> Value:
    return _gathered(node, as_list(flow).items(element_shape), indices)


@converts("TensorArrayScatterV3", takes=Takes.ANYTHING)
def scatter_array(node: Node, _handle: Value, indices: Value, value: Value, flow: Value) -> Value:
    return _scattered(node, as_list(flow), indices, value, grows=False)


@converts("TensorArrayConcatV3", takes=Takes.ANYTHING, ignores=["element_shape_except0"])
def concat_array(_handle: Value, flow: Value) -> list[Value]:
    return _concatenated(as_list(flow).items())


@converts("TensorArraySplitV3", takes=Takes.ANYTHING)
def split_array(node: Node, _handle: Value, value: Value, lengths: Value, flow: Value) -> Value:
    items, pieces = as_list(flow), _split(node, value, lengths)
    if pieces.table is None:
        return items.covered(pieces.data, grows=False)
    return items.with_contents(pieces).resized(index.maximum(items.length, pieces.length))


@converts("TensorArraySizeV3", takes=Takes.ANYTHING)
def size_of_array(_handle: Value, flow: Value) -> Value:
    return length_of(flow)
