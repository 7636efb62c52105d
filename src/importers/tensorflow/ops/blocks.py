"""Ops that move blocks of cells between an image's spatial axes and its channels or batch."""

from __future__ import annotations

import math

from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, build, constant, rebuild
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.arguments import Ints, paired_sizes
from nnopt.importers.tensorflow.registry import converts
from nnopt.importers.tensorflow.windows import Layout


def _check_block(block: Ints) -> None:
    if min(block, default=1) < 1:
        raise ModelError(f"a block's sizes must be positive, not {listed(block)}")


@converts("DepthToSpace", takes=Takes.NARROW)
def depth_to_space(x: Tensor, *, block_size: int, data_format: str) -> Tensor:
    _check_block([block_size])
    axis = Layout.of(x, data_format).channel_axis
    x = x.move_axis(axis, -1)
    batch, height, width, channels = x.shape
    depth = channels // block_size**2
    blocks = x.reshape([batch, height, width, block_size, block_size, depth]).move_axis(3, 2)
    return blocks.reshape([batch, height * block_size, width * block_size, depth]).move_axis(
        -1, axis
    )


@converts("SpaceToDepth", takes=Takes.NARROW)
def space_to_depth(x: Tensor, *, block_size: int, data_format: str) -> Tensor:
    _check_block([block_size])
    axis = Layout.of(x, data_format).channel_axis
    blocks = _cut_into_blocks(x.move_axis(axis, -1), [block_size] * 2)
    return merge_last(blocks.move_axis(2, 3), 3).move_axis(-1, axis)


def _shape_in_blocks(shape: Shape, block: Ints) -> Shape:
    """Each axis after the first becomes two: the block, and the cell within it."""
    pairs = ((size // cells, cells) for size, cells in zip(shape[1:], block, strict=False))
    return (shape[0], *(n for pair in pairs for n in pair), *shape[1 + len(block) :])


def _cut_into_blocks(x: Tensor, block: Ints) -> Tensor:
    return x.reshape(_shape_in_blocks(x.shape, block))


def _cells_first(rank: int, count: int) -> tuple[int, ...]:
    """The order that moves the cells of `count` axes that are cut into blocks before the batch."""
    end = 2 * count + 1
    return (*range(2, end, 2), 0, *range(1, end, 2), *range(end, rank))


def _read_block(node: Node, x: Tensor, block_shape: Tensor) -> list[int]:
    block = node.ints(block_shape, "block shape")
    _check_block(block)
    if len(block) >= x.rank:
        raise ModelError(f"a block of {listed(block)} does not suit the shape {listed(x.shape)}")
    return block


def _around_space(rank: int, margins: Shape) -> Shape:
    """The pads of every axis, from those of the axes that follow the batch."""
    count = len(margins) // 2
    rest = (0,) * (rank - 1 - count)
    return (0, *margins[:count], *rest, 0, *margins[count:], *rest)


@converts("SpaceToBatchND")
def space_to_batch(node: Node, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    return padded_to_batch(node, x, block_shape, paddings, 0)


def padded_to_batch(
    node: Node, x: Tensor, block_shape: Tensor, paddings: Tensor, fill: int
) -> Tensor:
    block = _read_block(node, x, block_shape)
    pads = _around_space(x.rank, paired_sizes(node, paddings, len(block), "paddings"))
    blocks = _cut_into_blocks(build(nn.PadOp, x, pads=pads, fill=fill), block)
    moved = blocks.transpose(_cells_first(blocks.rank, len(block)))
    return moved.reshape([math.prod(block) * x.shape[0], *moved.shape[len(block) + 1 :]])


@converts("BatchToSpaceND")
def batch_to_space(node: Node, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    block = _read_block(node, x, block_shape)
    margins = paired_sizes(node, crops, len(block), "crops")
    if (dilated := _as_dilated_convolution(x, block, margins)) is not None:
        return dilated
    batch, count = x.shape[0] // math.prod(block), len(block)
    moved = x.reshape([*block, batch, *x.shape[1:]])
    blocks = moved.transpose(map(_cells_first(moved.rank, count).index, range(moved.rank)))
    space = (size * cells for size, cells in zip(x.shape[1:], block, strict=False))
    whole = blocks.reshape([batch, *space, *x.shape[count + 1 :]])
    return build(nn.PadOp, whole, pads=_around_space(x.rank, tuple(-n for n in margins)))


@converts("SpaceToBatch")
def square_space_to_batch(node: Node, x: Tensor, paddings: Tensor, *, block_size: int) -> Tensor:
    return space_to_batch(node, x, constant([block_size] * 2), paddings)


@converts("BatchToSpace")
def square_batch_to_space(node: Node, x: Tensor, crops: Tensor, *, block_size: int) -> Tensor:
    return batch_to_space(node, x, constant([block_size] * 2), crops)


def _as_dilated_convolution(x: Tensor, block: Ints, crops: Shape) -> Tensor | None:
    """TensorFlow spells a dilated convolution as a plain one between the two batch ops.

    One over a single axis is further written as one over an image of a single row.
    """
    conv = nn.behind_reshapes(x.value).owner
    if not isinstance(conv, nn.ConvOp) or not conv.channels_last.data or conv.bias is not None:
        return None
    if {*conv.strides.data, *conv.dilations.data} != {1} or {*conv.pads.data} != {0}:
        return None
    batched, count = Tensor(conv.input), len(block)
    pad, added = _padding_moved_to_batch(batched, block), range(1, batched.rank - x.rank + 1)
    if pad is None or x.rank != count + 2 or len(pad.type.shape) != x.rank:
        return None
    space = (size // cells for size, cells in zip(pad.type.shape[1:], block, strict=False))
    if batched.shape[1:] != (*(1 for _ in added), *space, pad.type.shape[-1]):
        return None
    if conv.type.shape != (x.shape[0], *(1 for _ in added), *x.shape[1:]):
        return None
    # A cell less of padding is a cell less of the result.
    pads = tuple(a - b for a, b in zip(pad.pads.data, _around_space(x.rank, crops), strict=True))
    padded = build(nn.PadOp, Tensor(pad.input), pads=pads).unsqueeze(added)
    dilations = (*(1 for _ in added), *block)
    dilated = rebuild(conv, padded, Tensor(conv.weights), dilations=dilations)
    if isinstance(op := dilated.value.owner, nn.ConvOp):
        op.location = provenance.merged(conv, pad, op)
    return dilated.squeeze(added)


def _padding_moved_to_batch(x: Tensor, block: Ints) -> nn.PadOp | None:
    """The op with which `space_to_batch` began, if it made `x`."""
    moved, count = nn.behind_reshapes(x.value).owner, len(block)
    if not isinstance(moved, nn.TransposeOp):
        return None
    blocks = Tensor(moved.input)
    pad = nn.behind_reshapes(blocks.value).owner
    if not isinstance(pad, nn.PadOp) or pad.fill.data != 0 or len(pad.type.shape) <= count:
        return None
    is_cut = blocks.shape == _shape_in_blocks(pad.type.shape, block)
    return pad if is_cut and moved.order.data == _cells_first(blocks.rank, count) else None
