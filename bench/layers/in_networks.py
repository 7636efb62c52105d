"""Layers inside a network.

Alone, a layer reads and writes channels-first images. Between two cheap convolutions, each runtime
keeps the layout that it likes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bench.layers.cases import add
from bench.layers.graph import Graph, Operand
from bench.layers.sampling import FLOOR

Layer = Callable[[Graph, str, int], tuple[str, int]]
"""Takes a tensor and its channel count, and gives the same two of its result."""


def inside(g: Graph, channels: int, size: int, layer: Layer) -> str:
    x = g.Relu(g.Conv(g.image(8, size), g.weight(channels, 8, 1, 1)))
    y, filters = layer(g, x, channels)
    return g.Conv(y, g.weight(8, filters, 1, 1))


def depthwise(window: int) -> Layer:
    def layer(g: Graph, x: str, channels: int) -> tuple[str, int]:
        weight = g.weight(channels, 1, window, window)
        return g.Conv(x, weight, group=channels, pads=[window // 2] * 4), channels

    return layer


def plain(op: str, *operands: Operand, **attributes: Any) -> Layer:
    return lambda g, x, channels: (g.node(op, x, *operands, **attributes), channels)


def shuffled_groups(g: Graph, x: str, channels: int) -> tuple[str, int]:
    """ShuffleNet's grouped 1x1 convolution and channel shuffle."""
    x = g.Conv(x, g.weight(channels, channels // 3, 1, 1), group=3)
    x = g.Transpose(g.Reshape(x, [-1, 3, channels // 3, 28, 28]), perm=[0, 2, 1, 3, 4])
    return g.Reshape(x, [-1, channels, 28, 28]), channels


def instance_norm(g: Graph, x: str, channels: int) -> tuple[str, int]:
    return g.Relu(g.InstanceNormalization(x, g.weight(channels), g.weight(channels))), channels


def torch_group_norm(g: Graph, x: str, channels: int) -> tuple[str, int]:
    """As PyTorch exports it, and then SiLU."""
    y = g.InstanceNormalization(g.Reshape(x, [0, 32, -1]), g.weight(32), g.weight(32))
    y = g.Add(g.Mul(g.Reshape(y, g.Shape(x)), g.weight(channels, 1, 1)), g.weight(channels, 1, 1))
    return g.Mul(y, g.Sigmoid(y)), channels


def sub_pixels(g: Graph, x: str, channels: int) -> tuple[str, int]:
    return g.DepthToSpace(x, blocksize=2, mode="CRD"), channels // 4


def doubled(g: Graph, x: str, channels: int) -> tuple[str, int]:
    return g.ConvTranspose(
        x, g.weight(channels, channels // 2, 2, 2), strides=[2, 2]
    ), channels // 2


TWICE = np.array([1, 1, 2, 2], np.float32)
for window, channels, size in ((3, 144, 56), (5, 240, 28), (7, 96, 56), (31, 64, 28)):
    add(f"inside_depthwise_{window}x{window}", inside, channels, size, depthwise(window))
add("inside_shuffled_groups", inside, 240, 28, shuffled_groups)
add("inside_deconv_2x2", inside, 128, 64, doubled)
add(
    "inside_maxpool_3x3",
    inside,
    64,
    112,
    plain("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
)
add("inside_maxpool_13x13", inside, 256, 20, plain("MaxPool", kernel_shape=[13, 13], pads=[6] * 4))
add("inside_avgpool_3x3", inside, 192, 35, plain("AveragePool", kernel_shape=[3, 3], pads=[1] * 4))
add("inside_global_avgpool", inside, 256, 56, plain("GlobalAveragePool"))
add("inside_resize_nearest", inside, 128, 40, plain("Resize", "", TWICE, mode="nearest", **FLOOR))
add("inside_resize_linear", inside, 64, 64, plain("Resize", "", TWICE, mode="linear"))
add("inside_pad_reflect", inside, 32, 128, plain("Pad", [0, 0, 3, 3] * 2, mode="reflect"))
add("inside_pixel_shuffle", inside, 128, 96, sub_pixels)
add("inside_instance_norm", inside, 64, 128, instance_norm)
add("inside_group_norm", inside, 320, 64, torch_group_norm)
add("inside_elu", inside, 64, 96, plain("Elu"))
