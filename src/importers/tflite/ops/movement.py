"""Operators that move elements, where they differ from TensorFlow's. They do not dequantize."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I64
from nnopt.dialects.nn.builder import (
    Tensor,
    concat,
    constant,
    iota,
    maximum,
    minimum,
    size_value,
    stack,
)
from nnopt.dialects.nn.decompositions.addressing import scatter_distinct, with_shape
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.tensorflow.ops.blocks import padded_to_batch
from nnopt.importers.tflite.fixed_point import rescaled
from nnopt.importers.tflite.operands import Operand
from nnopt.importers.tflite.registry import TFLiteNode, converts, in_integers


def _zero(node: TFLiteNode) -> int:
    """Return the stored value that represents 0 in the result."""
    return node.result.qparams.zero_point if node.result.qparams else 0


@converts("RESHAPE", takes=Takes.NARROW)
def reshape(
    node: TFLiteNode, x: Tensor, shape: Tensor | None = None, *, new_shape: list[int]
) -> list[Tensor]:
    """Older files have the shape as an option, in which [0] is a scalar."""
    if shape is None or shape.rank != 1:
        shape = constant([] if new_shape == [0] else new_shape, I64)
    return node.as_in_tensorflow("Reshape", x, shape)


@converts("DENSIFY", takes=Takes.NARROW)
def densify(x: Tensor) -> Tensor:
    """Sparse constants are filled in as they are read."""
    return x


@converts("CONCATENATION")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return concat(parts, axis)


@in_integers("CONCATENATION")
def integer_concatenate(node: TFLiteNode, *parts: QuantizedTensor, axis: int) -> Tensor:
    """TFLite Micro copies parts of int16 as they are, whatever their scales."""
    is_copied = node.is_micro and all(part.tensor.dtype == I16 for part in parts)
    return concat([part.tensor if is_copied else rescaled(node, part) for part in parts], axis)


@converts("PACK", takes=Takes.NARROW)
def pack(*parts: Tensor, axis: int) -> Tensor:
    return stack(parts, axis)


@converts("PAD", takes=Takes.NARROW)
def pad(node: TFLiteNode, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> list[Tensor]:
    return node.as_in_tensorflow("PadV2", x, paddings, value or constant(_zero(node), x.dtype))


@converts("STRIDED_SLICE", takes=Takes.NARROW)
def strided_slice(
    node: TFLiteNode,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    steps: Tensor,
    *,
    offset: bool,
    **masks: int,
) -> list[Tensor]:
    """With `offset`, the end counts from the beginning."""
    stop = begin + end if offset else end
    return node.as_in_tensorflow("StridedSlice", x, begin, stop, steps, **masks)


@converts("GATHER", takes=Takes.NARROW)
def gather(
    node: TFLiteNode, x: Tensor, indices: Tensor, *, axis: int, batch_dims: int
) -> list[Tensor]:
    return node.as_in_tensorflow("GatherV2", x, indices, constant(axis), batch_dims=batch_dims)


@converts("EMBEDDING_LOOKUP", takes=Takes.OPERANDS)
def embedding_lookup(node: TFLiteNode, ids: Operand, table: Operand) -> Tensor:
    """If the table is quantized, only the rows that are looked up are dequantized."""

    def rows(x: Tensor) -> Tensor:
        return node.as_in_tensorflow("Gather", x, ids.tensor)[0]

    found, picked = table.quantization, rows(table.tensor)
    if found is None or node.result.is_quantized:
        return picked
    if found.scale.size > 1 and found.axis != 0:
        return rows(table.real())
    scale = constant(found.scale, name="scale")
    scale = rows(scale.along(0, table.tensor.rank)) if found.scale.size > 1 else scale
    signed = picked.bitcast(I8)  # Before there was an int8 type, they were stored as uint8.
    return signed.cast(scale.dtype) * scale


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", takes=Takes.NARROW)
def move_blocks(node: TFLiteNode, x: Tensor, *, block_size: int) -> list[Tensor]:
    op = "DepthToSpace" if node.op_type == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return node.as_in_tensorflow(op, x, block_size=block_size, data_format="NHWC")


@converts("SPACE_TO_BATCH_ND", takes=Takes.NARROW)
def space_to_batch(node: TFLiteNode, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    return padded_to_batch(node, x, block_shape, paddings, _zero(node))


@converts("DYNAMIC_UPDATE_SLICE", takes=Takes.NARROW)
def update_slice(x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """A start is moved as far as it takes for the update to fit."""
    if update.rank != x.rank or any(map(index.at_most, (n + 1 for n in x.shape), update.shape)):
        raise ModelError("the update does not fit into the tensor")
    starts = with_shape(starts, [x.rank], "starts").cast(I64)

    def positions(axis: int) -> Tensor:
        room = size_value(x.shape[axis] - update.shape[axis])
        return minimum(maximum(starts.narrow(0, axis, 1), 0), room) + iota(update.shape[axis])

    def updated(whole: Tensor, axes: Sequence[int]) -> Tensor:
        if not axes:
            return update
        axis, at = axes[0], positions(axes[0])
        part = updated(whole.take(at, axis), axes[1:])
        whole, part = whole.move_axis(axis, 0), part.move_axis(axis, 0)
        return scatter_distinct(whole, at, part).move_axis(0, axis)

    return updated(x, [axis for axis in range(x.rank) if x.shape[axis] != update.shape[axis]])
