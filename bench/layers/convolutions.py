"""Convolutions and transposed convolutions, in one to three dimensions."""

import numpy as np

from bench.layers.cases import add
from bench.layers.graph import Dims, Graph, image, signal, volume


def conv(
    g: Graph,
    dims: Dims,
    filters: int,
    window: int | list[int],
    stride: int = 1,
    dilation: int = 1,
    group: int = 1,
) -> str:
    rank = len(dims) - 2
    window = [window] * rank if isinstance(window, int) else window
    weight = g.weight(filters, int(dims[1]) // group, *window)
    pads = [dilation * (size - 1) // 2 for size in window] * 2
    steps = {"strides": [stride] * rank, "dilations": [dilation] * rank}
    return g.Relu(
        g.Conv(g.input(*dims), weight, g.weight(filters), pads=pads, group=group, **steps)
    )


def deconv(g: Graph, dims: Dims, filters: int, window: int, stride: int, group: int = 1) -> str:
    rank = len(dims) - 2
    weight = g.weight(int(dims[1]), filters // group, *[window] * rank)
    pad, extra = divmod(window - stride, 2)
    geometry = {
        "strides": [stride] * rank,
        "pads": [pad + extra] * 2 * rank,
        "output_padding": [extra] * rank,
    }
    return g.ConvTranspose(g.input(*dims), weight, g.weight(filters), group=group, **geometry)


add("conv_3x3", conv, image(64, 56), 64, 3)
add("conv_1x1", conv, image(256, 56), 64, 1)
add("conv_3x3_stride2", conv, image(64, 112), 128, 3, stride=2)
add("conv_dilated_2", conv, image(128, 32), 128, 3, dilation=2)
add("conv_dilated_12", conv, image(256, 33), 128, 3, dilation=12)
add("conv_grouped_32x4", conv, image(128, 56), 128, 3, group=32)
add("conv_grouped_8x16", conv, image(128, 28), 128, 3, group=8)
add("conv_grouped_1x1", conv, image(240, 28), 240, 1, group=3)
add("conv_5x5", conv, image(32, 64), 64, 5)
add("conv_9x9_to_3", conv, image(32, 128), 3, 9)
add("conv_1x7", conv, image(128, 17), 192, [1, 7])
add("conv_patches_16", conv, image(3, 224), 384, 16, stride=16)
add("conv_3_to_16_big", conv, image(3, 512), 16, 3)
add("conv_1_to_1_big", conv, image(1, 1024), 1, 5)
add("conv_8_to_8_big", conv, image(8, 384), 8, 3)
add("conv_64_to_3_big", conv, image(64, 256), 3, 3)
add("conv_32_to_1_1x1", conv, image(32, 256), 1, 1)
add("depthwise_3x3", conv, image(144, 56), 144, 3, group=144)
add("depthwise_5x5", conv, image(240, 28), 240, 5, group=240)
add("depthwise_7x7", conv, image(96, 56), 96, 7, group=96)
add("depthwise_31x31", conv, image(64, 28), 64, 31, group=64)
add("depthwise_multiplier", conv, image(32, 112), 64, 3, group=32)
add("depthwise_blur_rgb", conv, image(3, 512), 3, 7, group=3)
add("conv1d_k3", conv, signal(256, 1000), 256, 3)
add("conv1d_k7_dilated", conv, signal(64, 8000), 64, 7, dilation=3)
add("conv1d_waveform", conv, signal(1, 16000), 512, 10, stride=5)
add("conv1d_to_1", conv, signal(32, 32000), 1, 7)
add("conv1d_depthwise_31", conv, signal(256, 500), 256, 31, group=256)
add("conv3d_3x3x3", conv, volume(16, 16, 32), 32, 3)
add("conv3d_depthwise", conv, volume(48, 8, 28), 48, 3, group=48)
add("deconv_2x2", deconv, image(128, 64), 64, 2, 2)
add("deconv_4x4", deconv, image(128, 32), 64, 4, 2)
add("deconv_3x3", deconv, image(64, 64), 32, 3, 2)
add("deconv_4x4_to_3", deconv, image(64, 128), 3, 4, 2)
add("deconv_depthwise", deconv, image(64, 64), 64, 4, 2, group=64)
add("deconv1d_16_by_8", deconv, signal(256, 200), 128, 16, 8)
add("deconv3d", deconv, volume(64, 8, 16), 32, 2, 2)
add("conv_float16", conv, image(64, 56), 64, 3, dtype=np.float16, tolerance=5e-3)
add("conv_float64", conv, image(32, 56), 32, 3, dtype=np.float64)
