"""The image operators of a model that onnxruntime saved at its highest level of optimization.

In the domain com.microsoft.nchwc, an image has the shape [batch, channels, height, width], but its
elements lie as [batch, blocks, height, width, channels of a block]. Each operator here takes that
apart, applies the standard operator and lays the result out in blocks again. Between two such
operators the rearrangements cancel, so the graph passes see an ordinary network.

The file does not state the size of a block, so `channel_blocks.py` works it out.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32
from nnopt.dialects.nn.builder import Tensor, constant, rebuild
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.channel_blocks import WAY_OUT
from nnopt.importers.onnx.ops import pools
from nnopt.importers.onnx.ops.convolutions import ConvAttributes
from nnopt.importers.onnx.ops.onnxruntime.fused import fused_conv
from nnopt.importers.onnx.ops.pools import PoolAttributes
from nnopt.importers.onnx.ops.resize import resize
from nnopt.importers.onnx.registry import OnnxNode, converts, converts_fused
from nnopt.importers.onnx.windows import Ints

_INTO_BLOCKS = (0, 1, 3, 4, 2)


def _block_size(node: OnnxNode) -> int:
    if not node.block_size:
        raise UnsupportedError(f"its blocks of channels are of an unknown size; {WAY_OUT}")
    return node.block_size


def _count_blocks(channels: index.Index, size: int) -> index.Index:
    message = f"{channels} channels are not in blocks of {size}; {WAY_OUT}"
    nn.Requirements().equal(channels % size, 0, message)
    return channels // size


def _require_image(x: Tensor) -> None:
    if x.rank != 4:
        raise ModelError(f"an image must have four axes, not {listed(x.shape)}")


def _blocked(node: OnnxNode, x: Tensor) -> Tensor:
    size, (batch, channels, *space) = _block_size(node), x.shape
    blocks = x.reshape([batch, _count_blocks(channels, size), size, *space])
    return blocks.transpose(_INTO_BLOCKS).reshape(x.shape)


def _plain(node: OnnxNode, image: Tensor) -> Tensor:
    """Undoes `_blocked`, and looks for it behind the standard ops that work on blocks as well."""
    _require_image(image)
    size = _block_size(node)

    def plain(x: Tensor) -> Tensor:
        batch, channels, *space = x.shape[:4]
        blocks = _count_blocks(channels, size) if x.rank == 4 else channels
        shape = (batch, blocks, *space, size)
        source = Tensor(x.producer.input) if isinstance(x.producer, nn.ReshapeOp) else x
        op, whole = source.producer, (batch, blocks * size, *space)
        if source.shape in (shape, whole):
            if isinstance(op, nn.TransposeOp) and op.order.data == _INTO_BLOCKS:
                inner = Tensor(op.input).producer
                root = inner.input if isinstance(inner, nn.ReshapeOp) else op.input
                return Tensor(root).reshape(whole)
            if isinstance(op, nn.TensorOp) and _works_on_blocks(op, size):
                operands = map(Tensor, op.operands)
                return rebuild(op, *(y.reshape(()) if y.size == 1 else known(y) for y in operands))
        return x.reshape(shape).transpose([0, 1, 4, 2, 3]).reshape(whole)

    known = functools.cache(plain)
    return known(image)


def _works_on_blocks(op: nn.TensorOp, size: int) -> bool:
    shape, others = op.type.shape, [nn.type_of(x).shape for x in op.operands]
    if isinstance(op, nn.ConcatOp):
        whole_blocks = all(other[1] % size == 0 for other in others)
        return len(shape) == 4 and op.axis.data == 1 and whole_blocks

    def matches(other: index.Shape) -> bool:
        """Only with the axis of a block spelled out can one image be broadcast to another."""
        is_split = len(other) == len(shape) == 5 and other[1::3] == shape[1::3]
        return other == shape or is_split or index.product(other) == 1

    return isinstance(op, nn.ElementwiseOp) and all(map(matches, others))


@converts_fused("com.microsoft.nchwc.ReorderInput")
def reorder_input(node: OnnxNode, x: Tensor, *, channels_last: int = 0) -> Tensor:
    _require_image(x)
    x = x.move_axis(-1 if channels_last else 1, 1)
    return _blocked(node, pad_axis(x, 1, 0, -x.shape[1] % _block_size(node)))


@converts_fused("com.microsoft.nchwc.ReorderOutput")
def reorder_output(node: OnnxNode, x: Tensor, *, channels: int, channels_last: int = 0) -> Tensor:
    return _plain(node, x).narrow(1, 0, channels).move_axis(1, -1 if channels_last else 1)


@converts_fused("com.microsoft.nchwc.Conv")
def conv(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    attrs: ConvAttributes,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:
    """The filters come in blocks. So do their channels and the image's, unless they are few."""
    _require_image(weights)
    filters, depth, *window = node.static(weights.shape, "shape of the weights")
    size = _block_size(node)
    inner = size if depth >= size else 1
    outer = _count_blocks(depth, size) if inner > 1 else depth
    blocks = weights.reshape([_count_blocks(filters, size), outer, *window, inner, size])
    y = fused_conv(
        node,
        _plain(node, x) if inner > 1 or attrs.group > 1 else x,
        blocks.transpose([0, 5, 1, 4, 2, 3]).reshape(weights.shape),
        bias,
        addend and _plain(node, addend),
        attrs=attrs,
        activation=activation,
        activation_params=activation_params,
    )
    return _blocked(node, y)


@converts_fused("com.microsoft.nchwc.MaxPool", ignores=["storage_order"])
def max_pool(node: OnnxNode, x: Tensor, *, attrs: PoolAttributes) -> Tensor:
    return _blocked(node, pools.max_pool(node, _plain(node, x), attrs=attrs)[0])


@converts_fused("com.microsoft.nchwc.AveragePool")
def average_pool(
    node: OnnxNode, x: Tensor, *, attrs: PoolAttributes, count_include_pad: int = 0
) -> Tensor:
    return _blocked(
        node,
        pools.average_pool(node, _plain(node, x), attrs=attrs, count_include_pad=count_include_pad),
    )


@converts_fused("com.microsoft.nchwc.GlobalAveragePool", "com.microsoft.nchwc.GlobalMaxPool")
def global_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return _blocked(node, pools.global_pool(node, _plain(node, x)))


@converts_fused("com.microsoft.nchwc.Upsample")
def upsample(
    node: OnnxNode,
    x: Tensor,
    *,
    scales: Ints,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "asymmetric",
) -> Tensor:
    y = resize(
        node,
        _plain(node, x),
        scales=constant(scales, F32),
        mode=mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode="floor",
    )
    return _blocked(node, y)


@converts("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(node: OnnxNode, x: Tensor, *, attrs: PoolAttributes) -> Tensor:
    return pools.max_pool(node, x.move_axis(-1, 1), attrs=attrs)[0].move_axis(1, -1)
