"""The image operators of a model that onnxruntime saved at its highest level of optimization.

In the domain com.microsoft.nchwc, an image has the shape [batch, channels, height, width], but its
elements lie as [batch, blocks, height, width, channels of a block]. Each operator here takes that
apart, applies the standard operator and lays the result out in blocks again. Between two such
operators the rearrangements cancel, so the graph passes see an ordinary network.

The file does not state the size of a block. As in onnxruntime, it is that of the host's vectors.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32
from nnopt.dialects.nn.builder import Tensor, constant, rebuild
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.onnx.ops import pools
from nnopt.importers.onnx.ops.convolutions import ConvAttributes
from nnopt.importers.onnx.ops.onnxruntime.fused import fused_conv
from nnopt.importers.onnx.ops.pools import PoolAttributes
from nnopt.importers.onnx.ops.resize import resize
from nnopt.importers.onnx.registry import OnnxNode, converts, converts_fused
from nnopt.importers.onnx.windows import Ints

_INTO_BLOCKS = (0, 1, 3, 4, 2)


@functools.cache
def block_size() -> int:
    vectors = np.show_config("dicts")["SIMD Extensions"]
    features = {*vectors.get("baseline", ()), *vectors.get("found", ())}
    return 16 if features & {"AVX512F", "X86_V4", "NEON"} else 8


def _count_blocks(channels: index.Index) -> index.Index:
    message = (
        f"{channels} channels are not in this processor's blocks of {block_size()}; "
        "optimize the model again on this machine, or at ORT_ENABLE_EXTENDED"
    )
    nn.Requirements().equal(channels % block_size(), 0, message)
    return channels // block_size()


def _require_image(x: Tensor) -> None:
    if x.rank != 4:
        raise ModelError(f"an image must have four axes, not {listed(x.shape)}")


def _blocked(x: Tensor) -> Tensor:
    batch, channels, *space = x.shape
    blocks = x.reshape([batch, _count_blocks(channels), block_size(), *space])
    return blocks.transpose(_INTO_BLOCKS).reshape(x.shape)


def _plain(image: Tensor) -> Tensor:
    """Undoes `_blocked`, and looks for it behind the standard ops that work on blocks as well."""
    _require_image(image)

    def plain(x: Tensor) -> Tensor:
        batch, channels, *space = x.shape[:4]
        blocks = _count_blocks(channels) if x.rank == 4 else channels
        shape = (batch, blocks, *space, block_size())
        source = Tensor(x.producer.input) if isinstance(x.producer, nn.ReshapeOp) else x
        op, whole = source.producer, (batch, blocks * block_size(), *space)
        if source.shape in (shape, whole):
            if isinstance(op, nn.TransposeOp) and op.order.data == _INTO_BLOCKS:
                inner = Tensor(op.input).producer
                root = inner.input if isinstance(inner, nn.ReshapeOp) else op.input
                return Tensor(root).reshape(whole)
            if isinstance(op, nn.TensorOp) and _works_on_blocks(op):
                operands = map(Tensor, op.operands)
                return rebuild(op, *(y.reshape(()) if y.size == 1 else known(y) for y in operands))
        return x.reshape(shape).transpose([0, 1, 4, 2, 3]).reshape(whole)

    known = functools.cache(plain)
    return known(image)


def _works_on_blocks(op: nn.TensorOp) -> bool:
    shape, others = op.type.shape, [nn.type_of(x).shape for x in op.operands]
    if isinstance(op, nn.ConcatOp):
        whole_blocks = all(other[1] % block_size() == 0 for other in others)
        return len(shape) == 4 and op.axis.data == 1 and whole_blocks

    def matches(other: index.Shape) -> bool:
        """Only with the axis of a block spelled out can one image be broadcast to another."""
        is_split = len(other) == len(shape) == 5 and other[1::3] == shape[1::3]
        return other == shape or is_split or index.product(other) == 1

    return isinstance(op, nn.ElementwiseOp) and all(map(matches, others))


@converts_fused("com.microsoft.nchwc.ReorderInput")
def reorder_input(x: Tensor, *, channels_last: int = 0) -> Tensor:
    _require_image(x)
    x = x.move_axis(-1 if channels_last else 1, 1)
    return _blocked(pad_axis(x, 1, 0, -x.shape[1] % block_size()))


@converts_fused("com.microsoft.nchwc.ReorderOutput")
def reorder_output(x: Tensor, *, channels: int, channels_last: int = 0) -> Tensor:
    return _plain(x).narrow(1, 0, channels).move_axis(1, -1 if channels_last else 1)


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
    inner = block_size() if depth >= block_size() else 1
    outer = _count_blocks(depth) if inner > 1 else depth
    blocks = weights.reshape([_count_blocks(filters), outer, *window, inner, block_size()])
    y = fused_conv(
        node,
        _plain(x) if inner > 1 or attrs.group > 1 else x,
        blocks.transpose([0, 5, 1, 4, 2, 3]).reshape(weights.shape),
        bias,
        addend and _plain(addend),
        attrs=attrs,
        activation=activation,
        activation_params=activation_params,
    )
    return _blocked(y)


@converts_fused("com.microsoft.nchwc.MaxPool")
def max_pool(node: OnnxNode, x: Tensor, *, attrs: PoolAttributes, storage_order: int = 0) -> Tensor:
    return _blocked(pools.max_pool(node, _plain(x), attrs=attrs)[0])


@converts_fused("com.microsoft.nchwc.AveragePool")
def average_pool(
    node: OnnxNode, x: Tensor, *, attrs: PoolAttributes, count_include_pad: int = 0
) -> Tensor:
    return _blocked(
        pools.average_pool(node, _plain(x), attrs=attrs, count_include_pad=count_include_pad)
    )


@converts_fused("com.microsoft.nchwc.GlobalAveragePool", "com.microsoft.nchwc.GlobalMaxPool")
def global_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return _blocked(pools.global_pool(node, _plain(x)))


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
        _plain(x),
        scales=constant(scales, F32),
        mode=mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode="floor",
    )
    return _blocked(y)


@converts("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(node: OnnxNode, x: Tensor, *, attrs: PoolAttributes) -> Tensor:
    return pools.max_pool(node, x.move_axis(-1, 1), attrs=attrs)[0].move_axis(1, -1)
