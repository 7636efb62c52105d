"""Convolutions: ordinary, depthwise and transposed. Filters are [*window, input, output]."""

from __future__ import annotations

from nnopt.dialects import index, nn
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.dialects.nn.decompositions.transposed_convolution import transposed_convolution
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.node_log import record_layer
from nnopt.importers.nodes import Node
from nnopt.importers.tensorflow.arguments import require_rank
from nnopt.importers.tensorflow.registry import converts
from nnopt.importers.tensorflow.windows import Layout, WindowAttributes, group_count


def _filters_first(filters: Tensor) -> Tensor:
    return filters.transpose([filters.rank - 1, filters.rank - 2, *range(filters.rank - 2)])


def _as_groups_of_one(filters: Tensor) -> Tensor:
    """Depthwise filters end in a channel and a multiplier, which together number the outputs."""
    require_rank(filters, 4, "filter")
    return merge_last(filters, 2).unsqueeze([2])


def _convolve(
    node: Node, layout: Layout, x: Tensor, filters: Tensor, attrs: WindowAttributes
) -> Tensor:
    window = layout.window(x.shape, filters.shape[:-2], attrs)
    groups = group_count(node, x.shape[layout.channel_axis], filters.shape[-2])
    return layout.slide(nn.ConvOp, window, x, _filters_first(filters), groups=groups)


@converts("Conv2D", "Conv3D", ignores=["use_cudnn_on_gpu"])
def convolution(node: Node, x: Tensor, filters: Tensor, *, attrs: WindowAttributes) -> Tensor:
    layout = Layout.of(x, attrs.data_format)
    require_rank(filters, x.rank, "filter")
    return _convolve(node, layout, x, filters, attrs)


@converts("DepthwiseConv2dNative")
def depthwise(node: Node, x: Tensor, filters: Tensor, *, attrs: WindowAttributes) -> Tensor:
    layout, grouped = Layout.of(x, attrs.data_format), _as_groups_of_one(filters)
    window = layout.window(x.shape, filters.shape[:2], attrs)
    (groups,) = node.static(filters.shape[2:3], "number of channels")
    return layout.slide(nn.ConvOp, window, x, _filters_first(grouped), groups=groups)


@converts("Conv", ignores=["groups"])
def convolution_of_any_rank(
    node: Node, x: Tensor, filters: Tensor, *, attrs: WindowAttributes, batch_dims: int
) -> Tensor:
    """The number of groups follows from the shapes."""
    if batch_dims < 0 or filters.rank < 3 or x.rank != batch_dims + filters.rank - 1:
        raise ModelError(f"the filter {listed(filters.shape)} does not suit {listed(x.shape)}")
    batch, layout = x.shape[:batch_dims], Layout(filters.rank, attrs.data_format == "CHANNELS_LAST")
    x = x.reshape([index.product(batch), *x.shape[batch_dims:]])
    result = _convolve(node, layout, x, filters, attrs)
    return result.reshape([*batch, *result.shape[1:]])


@converts(
    "Conv2DBackpropInput",
    "Conv3DBackpropInputV2",
    "DepthwiseConv2dNativeBackpropInput",
    ignores=["use_cudnn_on_gpu"],
)
def transposed(
    node: Node, input_sizes: Tensor, filters: Tensor, x: Tensor, *, attrs: WindowAttributes
) -> Tensor:
    """The attributes are those of the convolution that leads from the result to `x`."""
    layout = Layout.of(x, attrs.data_format)
    require_rank(filters, x.rank, "filter")
    shape = tuple(node.sizes(input_sizes, "shape of the result"))
    if len(shape) == x.rank - 2:  # Only the spatial sizes are given.
        depth = filters.shape[-2]
        shape = (x.shape[0], *shape, depth) if layout.channels_last else (x.shape[0], depth, *shape)
    if len(shape) != x.rank:
        raise ModelError(f"the result must have rank {x.rank}, not the shape {listed(shape)}")
    if node.op_type.startswith("Depthwise"):
        filters = _as_groups_of_one(filters)
    kernel = tuple(node.static(filters.shape[:-2], "shape of the window"))
    window, space = layout.window(shape, kernel, attrs), shape[layout.space]
    groups = group_count(node, shape[layout.channel_axis], filters.shape[-2])
    expected = [shape[0], filters.shape[-1], *window.counts(space)]
    x = with_shape(x.move_axis(layout.channel_axis, 1), expected, "input, with channels first,")
    record_layer("conv_transpose", window, groups)
    result = transposed_convolution(x, _filters_first(filters), None, window, groups, space)
    return result.move_axis(1, layout.channel_axis)
