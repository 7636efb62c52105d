"""Pools, and the other ops that look at the cells under a window one by one."""

from __future__ import annotations

import math
from dataclasses import replace

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import Number
from nnopt.dialects.nn.builder import Tensor, build, iota, size_value
from nnopt.dialects.nn.decompositions.addressing import coordinate
from nnopt.dialects.nn.decompositions.patches import Window, find_peaks, merge_last
from nnopt.errors import UnsupportedError
from nnopt.importers.nodes import Node
from nnopt.importers.overhang import FittedWindow
from nnopt.importers.tensorflow.arguments import Ints, require_rank
from nnopt.importers.tensorflow.registry import converts
from nnopt.importers.tensorflow.windows import Layout, WindowAttributes


def _pool_window(x: Tensor, layout: Layout, ksize: Ints, attrs: WindowAttributes) -> Window:
    return layout.window(x.shape, layout.spatial(ksize, "window"), attrs)


@converts("AvgPool", "AvgPool3D")
def average_pool(node: Node, x: Tensor, *, ksize: Ints, attrs: WindowAttributes) -> Tensor:
    """Unlike `MaxPool`, it takes an image that is a little smaller than the window."""
    layout = Layout.of(x, attrs.data_format)
    fitted = FittedWindow(_pool_window(x, layout, ksize, attrs), {})
    if attrs.padding == "VALID":
        fitted = FittedWindow.of(node, x.shape, layout.space.start, fitted.window, may_hang=False)
    window, uncounted = fitted.window, (0,) * len(fitted.window.pads)
    pooled = layout.slide(nn.AveragePoolOp, window, x, window=window.shape, counted_pads=uncounted)
    return fitted.trimmed(pooled)


@converts("MaxPool", "MaxPool3D")
def max_pool(x: Tensor, *, ksize: Ints, attrs: WindowAttributes) -> Tensor:
    layout, is_nhwc = Layout.of(x, attrs.data_format), attrs.data_format == "NHWC"
    match ksize:
        case [1, 1, 1, depth] if is_nhwc and depth > 1 and attrs.strides == ksize:
            groups = x.reshape([*x.shape[:3], x.shape[3] // depth, depth])
            return groups.reduce("max", [4]).squeeze([4])
    window = _pool_window(x, layout, ksize, attrs)
    return layout.slide(nn.MaxPoolOp, window, x, window=window.shape)


@converts("MaxPoolV2")
def max_pool_by_inputs(
    node: Node, x: Tensor, ksize: Tensor, strides: Tensor, *, padding: str, data_format: str
) -> Tensor:
    shape, steps = node.ints(ksize, "window"), node.ints(strides, "strides")
    attrs = WindowAttributes(strides=steps, padding=padding, data_format=data_format)
    return max_pool(x, ksize=shape, attrs=attrs)


@converts("MaxPoolWithArgmax")
def max_pool_with_positions(
    x: Tensor, *, ksize: Ints, attrs: WindowAttributes, include_batch_in_index: bool
) -> list[Tensor]:
    layout = Layout.of(x, "NHWC")
    window = _pool_window(x, layout, ksize, attrs)
    peaks = layout.slide(nn.MaxPoolOp, window, x, window=window.shape)
    cells = find_peaks(x.move_axis(-1, 1), peaks.move_axis(-1, 1), window).move_axis(1, -1)
    positions = cells * size_value(x.shape[3]) + iota(x.shape[3])
    if include_batch_in_index:
        positions += coordinate(x.shape, 0) * size_value(index.product(x.shape[1:]))
    return [peaks, positions]


def _patches(x: Tensor, window: Window, fill: Number) -> Tensor:
    """The cells under each window of a channels-last image, as [batch, *counts, cell, channel]."""
    batch, space, channels = x.shape[0], x.shape[1:-1], x.shape[-1]
    rows = x.reshape([batch, index.product(space), channels])
    with_spare_row = build(nn.PadOp, rows, pads=(0, 0, 0, 0, 1, 0), fill=fill)
    return with_spare_row.take(window.cells(window.counts(space), space), 1)


@converts("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(
    node: Node, x: Tensor, *, ksizes: Ints, attrs: WindowAttributes, rates: Ints = ()
) -> Tensor:
    layout = Layout.of(x, "NHWC" if node.op_type == "ExtractImagePatches" else "NDHWC")
    window = _pool_window(x, layout, ksizes, replace(attrs, dilations=rates))
    return merge_last(_patches(x, window, 0), 2)


@converts("Dilation2D")
def grey_dilation(x: Tensor, filters: Tensor, *, attrs: WindowAttributes, rates: Ints) -> Tensor:
    require_rank(filters, 3, "filter")
    attrs = replace(attrs, dilations=rates)
    window = Layout.of(x, "NHWC").window(x.shape, filters.shape[:2], attrs)
    heights = filters.reshape([index.product(window.shape), x.shape[3]])
    if x.dtype.kind != "f":
        raise UnsupportedError("the input must be floats")
    return (_patches(x, window, -math.inf) + heights).reduce("max", [3]).squeeze([3])
