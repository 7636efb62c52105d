"""Operators that read an image where a grid or a list of regions tells them to."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, build, iota, maximum, size_value, where
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.interpolation import Cubic, Filter, Linear
from nnopt.dialects.nn.decompositions.regions import align_regions, max_pool_regions
from nnopt.dialects.nn.decompositions.sampling import sample
from nnopt.dialects.nn.extension import Border
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import OnnxNode, converts

_KERNELS: dict[str, Filter | None] = {
    "nearest": None,
    "linear": Linear(),
    "bilinear": Linear(),
    "cubic": Cubic(),
    "bicubic": Cubic(),
}


def _component(vectors: Tensor, number: int) -> Tensor:
    return vectors.narrow(vectors.rank - 1, number, 1).squeeze([-1])


@converts("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    borders: dict[str, Border | None] = {
        "zeros": None,
        "border": "edge",
        "reflection": "reflect" if align_corners else "symmetric",
    }
    if mode not in _KERNELS:
        raise ModelError(f"'{mode}' is not a mode of sampling")
    if padding_mode not in borders:
        raise ModelError(f"'{padding_mode}' is not a value of padding_mode")
    if x.rank < 3 or grid.rank != x.rank or grid.dtype.kind != "f":
        raise ModelError(f"a grid of shape {listed(grid.shape)} cannot sample {listed(x.shape)}")
    space = x.shape[2:]
    grid = with_shape(grid, [x.shape[0], *grid.shape[1:-1], len(space)], "grid")

    def in_cells(axis: int) -> Tensor:
        # The grid lists the innermost axis first, and runs from -1 to 1 across the image.
        at, length = _component(grid, len(space) - 1 - axis), size_value(space[axis], grid.dtype)
        return (at + 1) / 2 * (length - 1) if align_corners else ((at + 1) * length - 1) / 2

    coordinates = [in_cells(axis) for axis in range(len(space))]
    return sample(x, coordinates, _KERNELS[mode], borders[padding_mode]).move_axis(-1, 1)


@converts("AffineGrid")
def affine_grid(node: OnnxNode, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    space = node.sizes(size, "size")[2:]
    rank = len(space)
    if rank not in (2, 3) or theta.rank != 3:
        raise ModelError("expected a batch of matrices, and the size of a 2-D or 3-D image")
    theta = with_shape(theta, [theta.shape[0], rank, rank + 1], "matrices")
    theta = theta.unsqueeze(range(1, rank + 1))

    def centres(count: Index) -> Tensor:
        cell, length = iota(count).cast(theta.dtype), size_value(count, theta.dtype)
        if align_corners:
            return 2 * cell / maximum(length - 1, 1) - 1
        return (2 * cell + 1) / length - 1

    grid = _component(theta, rank)
    for axis, count in enumerate(space):
        grid += _component(theta, rank - 1 - axis) * centres(count).along(1 + axis, rank + 2)
    return grid


def _columns(x: Tensor, rois: Tensor, width: int, bins: Sequence[int]) -> list[Tensor]:
    if x.rank != 4 or rois.rank != 2:
        raise ModelError(
            f"expected 2-D images and a table of regions, "
            f"not shapes {listed(x.shape)} and {listed(rois.shape)}"
        )
    if len(bins) != 2 or min(bins) < 1:
        raise ModelError(f"the result needs a positive height and width, not {listed(bins)}")
    rois = with_shape(rois, [rois.shape[0], width], "regions")
    return [_component(rois, column) for column in range(width)]


@converts("RoiAlign")
def roi_align(
    node: OnnxNode,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if mode not in ("avg", "max"):
        raise ModelError(f"'{mode}' is not a mode of pooling")
    if coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise ModelError(f"'{coordinate_transformation_mode}' is not a coordinate transformation")
    if sampling_ratio < 0:
        raise ModelError("the sampling ratio cannot be negative")
    bins = output_height, output_width
    left, top, right, bottom = (edge * spatial_scale for edge in _columns(x, rois, 4, bins))
    starts, extents = [top, left], [bottom - top, right - left]
    if node.opset >= 16 and coordinate_transformation_mode == "half_pixel":
        starts = [start - 0.5 for start in starts]
    else:
        extents = [maximum(extent, 1) for extent in extents]
    images = with_shape(batch_indices, rois.shape[:1], "batch indices")
    kind = "mean" if mode == "avg" else "max"
    return align_regions(x, images, starts, extents, bins, sampling_ratio or None, kind)


@converts("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    def nearest_cell(at: Tensor) -> Tensor:
        """Halves round away from zero."""
        return where(at < 0, build(nn.CeilOp, at - 0.5), build(nn.FloorOp, at + 0.5))

    images, *edges = _columns(x, rois, 5, pooled_shape)
    left, top, right, bottom = (nearest_cell(edge * spatial_scale) for edge in edges)
    extents = [maximum(bottom - top + 1, 1), maximum(right - left + 1, 1)]
    return max_pool_regions(x, images.cast(I64), [top, left], extents, pooled_shape)
