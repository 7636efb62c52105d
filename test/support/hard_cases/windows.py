"""Padding, pooling, folding into convolutions, and resizing."""

import numpy as np
from onnx_graph import Array, Graph, f32, i64

from hard_cases.registry import case


def conv2d(x: Array, w: Array, pads: tuple[int, int, int, int], dilation: int = 1) -> Array:
    """A stride-1 NCHW convolution in float64; pads are top, left, bottom, right."""
    top, left, bottom, right = pads
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), (top, bottom), (left, right)))
    span = [(size - 1) * dilation + 1 for size in w.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, axis=(2, 3))
    return np.asarray(np.einsum("nchwij,ocij->nohw", windows[..., ::dilation, ::dilation], w))


# Padding and pooling


@case()
def conv_same_lower_stride2(g: Graph) -> None:
    """SAME_LOWER puts the odd padding cell at the start, and the total depends on the stride."""
    x = g.input("x", g.normal(1, 2, 6, 7))
    g.output("y", "Conv", x, g.normal(3, 2, 3, 4), auto_pad="SAME_LOWER", strides=[2, 2])


@case()
def conv_same_upper_dilated(g: Graph) -> None:
    """SAME padding must be sized from the dilated kernel, not from the stored one."""
    x, w = g.normal(1, 2, 6, 7), g.normal(3, 2, 3, 2)
    g.output("y", "Conv", g.input("x", x), w, auto_pad="SAME_UPPER", dilations=[3, 3])
    g.from_spec["y"] = f32(conv2d(x, w, (3, 1, 3, 2), dilation=3))


@case()
def conv_asymmetric_pads(g: Graph) -> None:
    """Pads list all the starts and then all the ends, not a start and an end for each axis."""
    x = g.input("x", g.normal(2, 3, 6, 6))
    g.output("y", "Conv", x, g.normal(4, 3, 3, 3), g.normal(4), pads=[0, 2, 1, 2], strides=[2, 2])


@case()
def avgpool_ceil_partial_window(g: Graph) -> None:
    """ceil_mode adds a partial last window, averaged over only the cells it really covers."""
    x = g.input("x", g.uniform(1, 5, 1, 2, 6, 8))
    g.output("y", "AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)


@case()
def avgpool_count_include_pad(g: Graph) -> None:
    """Padding counts in a border window's divisor only when count_include_pad is set."""
    x = g.input("x", g.uniform(1, 5, 1, 2, 5, 6))
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 2]}
    g.output("excluded", "AveragePool", x, **window)
    g.output("included", "AveragePool", x, count_include_pad=1, **window)


@case(opset=22)
def maxpool_ceil_drops_empty_window(g: Graph) -> None:
    """ceil_mode keeps a partial last window but drops one that starts in the end padding."""
    x = g.input("x", g.uniform(-5, -1, 1, 2, 5, 7))
    g.output("y", "MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1)


@case()
def zero_pad_then_maxpool(g: Graph) -> None:
    """Explicit zeros beat negative data, so this Pad cannot become the pool's own padding."""
    x = g.input("x", g.uniform(-5, -1, 1, 2, 7, 7))
    padded = g.op("Pad", x, i64([0, 0, 1, 1, 0, 0, 1, 1]))
    g.output("y", "MaxPool", padded, kernel_shape=[3, 3], strides=[2, 2])


@case()
def cropping_pad_then_conv(g: Graph) -> None:
    """Negative pads crop, so they cannot be added to the convolution's own padding."""
    x, w = g.normal(1, 2, 7, 7), g.normal(3, 2, 3, 3)
    cropped = g.op("Pad", g.input("x", x), i64([0, 0, -1, 0, 0, 0, 0, -2]))
    g.output("y", "Conv", cropped, w, pads=[1, 1, 1, 1])
    g.from_spec["y"] = f32(conv2d(x[:, :, 1:, :-2], w, (1, 1, 1, 1)))


# Folding into convolutions


@case()
def conv_bn_shared_weights(g: Graph) -> None:
    """Folding a batch norm must not alter weights that a second convolution also uses."""
    w, b = g.constant(g.normal(4, 3, 3, 3)), g.constant(g.normal(4))
    first = g.op("Conv", g.input("a", g.normal(1, 3, 5, 5)), w, b)
    g.output("normed", "BatchNormalization", first, *g.norm_parameters(4))
    g.output("plain", "Conv", g.input("b", g.normal(1, 3, 5, 5)), w, b)


@case()
def conv_bn_conv_is_output(g: Graph) -> None:
    """A convolution result that is also a graph output must survive batch norm folding."""
    raw = g.output("raw", "Conv", g.input("x", g.normal(1, 3, 5, 5)), g.normal(4, 3, 3, 3))
    g.output("y", "Relu", g.op("BatchNormalization", raw, *g.norm_parameters(4)))


@case()
def depthwise_multiplier_bn(g: Graph) -> None:
    """With a multiplier of 2, output channel k reads input k // 2, and epsilon is not default."""
    x = g.input("x", g.normal(2, 3, 5, 6))
    conv = g.op("Conv", x, g.normal(6, 1, 3, 3), group=3, pads=[1, 1, 1, 1])
    g.output("y", "BatchNormalization", conv, *g.norm_parameters(6), epsilon=0.1)


@case()
def grouped_conv_add_is_not_bias(g: Graph) -> None:
    """A constant as long as the channel count broadcasts along width, so it is not a bias."""
    conv = g.op("Conv", g.input("x", g.normal(1, 6, 4, 4)), g.normal(4, 3, 1, 1), group=2)
    g.output("y", "Add", g.op("Add", conv, g.normal(4)), g.normal(1, 4, 4, 4))


@case()
def negative_scale_after_relu(g: Graph) -> None:
    """A negative channel scale cannot move back through Relu and MaxPool into the weights."""
    conv = g.op("Conv", g.input("x", g.normal(1, 2, 6, 6)), g.normal(4, 2, 3, 3))
    pooled = g.op("MaxPool", g.op("Relu", conv), kernel_shape=[2, 2], strides=[2, 2])
    g.output("y", "Mul", pooled, f32([1.5, -2.0, 0.5, -0.75]).reshape(4, 1, 1))


# Transposed convolution and resizing


@case()
def convtranspose_output_padding(g: Graph) -> None:
    """output_padding extends only the end of each axis, with computed values and not zeros."""
    x, w = g.input("x", g.normal(1, 3, 3, 4)), g.normal(3, 2, 3, 3)
    geometry = {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 0]}
    g.output("y", "ConvTranspose", x, w, g.normal(2), **geometry)


@case()
def convtranspose_groups(g: Graph) -> None:
    """Grouped ConvTranspose weights are laid out as inputs by outputs per group."""
    x, w = g.normal(1, 4, 3, 3), g.normal(4, 3, 2, 2)
    g.output("y", "ConvTranspose", g.input("x", x), w, group=2, strides=[2, 2])
    tiles = np.einsum("gchw,gcoij->gohiwj", x.reshape(2, 2, 3, 3), w.reshape(2, 2, 3, 2, 2))
    g.from_spec["y"] = f32(tiles.reshape(1, 6, 6, 6))


@case()
def resize_nearest_half_pixel_floor(g: Graph) -> None:
    """Flooring a half-pixel coordinate gives -1 at the first cell, which must be clamped."""
    x = g.input("x", g.normal(1, 2, 3, 5))
    g.output("y", "Resize", x, "", f32([1, 1, 2, 4]), mode="nearest", nearest_mode="floor")


@case()
def resize_linear_fractional_scale(g: Graph) -> None:
    """Coordinates follow the given scale, not the ratio of the rounded output and input sizes."""
    x = g.input("x", g.normal(1, 2, 5, 7))
    g.output("y", "Resize", x, "", f32([1, 1, 1.5, 1.25]), mode="linear")
