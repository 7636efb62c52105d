"""Operators that move blocks of cells between an image's channels and its spatial axes."""

from __future__ import annotations

from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, I32
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.patches import add_patches
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.windows import WindowAttributes


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    if x.rank != 4:
        raise ModelError(f"expected a batch of 2-D images, not the shape {listed(x.shape)}")
    if blocksize < 1:
        raise ModelError(f"the block size must be positive, not {blocksize}")
    if mode not in ("DCR", "CRD"):
        raise ModelError(f"the mode must be DCR or CRD, not '{mode}'")


@converts("DepthToSpace", takes=Takes.NARROW)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        spread = x.reshape([batch, *block, depth, height, width]).transpose([0, 3, 4, 1, 5, 2])
    else:
        spread = x.reshape([batch, depth, *block, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return spread.reshape([batch, depth, height * blocksize, width * blocksize])


@converts("SpaceToDepth", takes=Takes.NARROW)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, channels = x.shape[:2]
    rows, columns = (size // blocksize for size in x.shape[2:])
    blocks = x.reshape([batch, channels, rows, blocksize, columns, blocksize])
    stacked = blocks.transpose([0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return stacked.reshape([batch, channels * blocksize**2, rows, columns])


@converts("Col2Im")
def columns_to_image(
    node: OnnxNode, x: Tensor, image_shape: Tensor, block_shape: Tensor, *, attrs: WindowAttributes
) -> Tensor:
    if x.rank != 3:
        raise ModelError(f"expected a batch of columns, not the shape {listed(x.shape)}")
    space, block = tuple(node.sizes(image_shape, "image shape")), node.ints(block_shape, "block")
    window = attrs.stated((*x.shape[:2], *space), block)
    batch, cells, counts = x.shape[0], index.product(block), window.counts(space)
    channels = x.shape[1] // cells
    columns = x.reshape([batch, channels, cells, x.shape[2]]).transpose([3, 2, 0, 1])
    patches = columns.reshape([*counts, cells, batch, channels])
    summable = patches.cast(I32) if x.dtype == BOOL else patches
    return add_patches(summable, window, space).cast(x.dtype)
