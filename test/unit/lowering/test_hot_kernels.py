"""No hot kernel of a real model is scalar, gathered or on one thread. Nothing here is timed.

Each case is a block of a well-known architecture at its real size, with dynamic shapes.
"""

import numpy as np
import pytest
from slow_kernels import slow_kernels

import nnopt
from bench.layers.attention import attend
from bench.layers.graph import Graph, signal, tokens
from nnopt.targets.cpu import NAMED_CPUS

AVX2, AVX512 = (NAMED_CPUS[name].with_threads(2) for name in ("x86-64-v3", "x86-64-v4"))


def conv(g, x, channels, filters, window, stride=1, group=1, rank=2):
    weight = g.weight(filters, channels // group, *[window] * rank)
    geometry = {"strides": [stride] * rank, "pads": [window // 2] * 2 * rank}
    return g.Conv(x, weight, g.weight(filters), group=group, **geometry)


def linear(g, x, depth, columns):
    return g.Add(g.MatMul(x, g.weight(depth, columns)), g.weight(columns))


def layer_norm(g, x, width):
    return g.LayerNormalization(x, g.weight(width), g.weight(width))


def silu(g, x):
    return g.Mul(x, g.Sigmoid(x))


def heads(g, x, width):
    return g.Transpose(g.Reshape(linear(g, x, width, width), [0, 0, -1, 64]), perm=[0, 2, 1, 3])


def resnet_stem(g):
    x = g.Relu(conv(g, g.image(3, 224), 3, 64, 7, stride=2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    return [g.GlobalAveragePool(g.Relu(g.Add(conv(g, x, 64, 64, 3), x)))]


def mobilenet_block(g):
    x = g.Relu(conv(g, g.image(24, 56), 24, 144, 1))
    return [conv(g, g.Relu(conv(g, x, 144, 144, 3, stride=2, group=144)), 144, 32, 1)]


def convnext_block(g):
    x = conv(g, g.image(3, 224), 3, 96, 4, stride=4)
    y = layer_norm(g, g.Transpose(conv(g, x, 96, 96, 7, group=96), perm=[0, 2, 3, 1]), 96)
    y = linear(g, g.Gelu(linear(g, y, 96, 384)), 384, 96)
    return [g.GlobalAveragePool(g.Add(x, g.Transpose(y, perm=[0, 3, 1, 2])))]


def yolo_neck(g):
    x = silu(g, conv(g, g.image(256, 20), 256, 128, 1))
    x = g.Concat(x, g.MaxPool(x, kernel_shape=[5, 5], pads=[2] * 4), axis=1)
    x = g.Resize(x, "", g.floats([1, 1, 2, 2]), mode="nearest")
    return [silu(g, conv(g, x, 256, 64, 1))]


def segmentation_head(g):
    x = conv(g, g.image(64, 64), 64, 19, 1)
    return [g.Softmax(g.Resize(x, "", g.floats([1, 1, 4, 4]), mode="linear"), axis=1)]


def unet_step(g):
    x = g.Relu(conv(g, g.image(8, 64), 8, 64, 1))
    x = g.ConvTranspose(x, g.weight(64, 32, 2, 2), strides=[2, 2])
    x = silu(g, g.GroupNormalization(x, g.weight(32), g.weight(32), num_groups=8))
    return [conv(g, x, 32, 16, 1)]


def conformer_convolution(g):
    x = silu(g, conv(g, g.input(*signal(256, 500)), 256, 256, 1, rank=1))
    return [conv(g, conv(g, x, 256, 256, 31, group=256, rank=1), 256, 256, 1, rank=1)]


def encoder_layer(g):
    x = g.input(*tokens(256, 384))
    y = g.Transpose(attend(g, *(heads(g, x, 384) for _ in range(3))), perm=[0, 2, 1, 3])
    x = layer_norm(g, g.Add(x, g.Reshape(y, [0, 0, 384])), 384)
    return [g.Gelu(linear(g, x, 384, 1536))]


def decoder_step(g):
    x = g.input(*tokens(1, 768))
    past = [g.input("batch=1", 12, "past=1000", 64) for _ in range(2)]
    cache = [g.Concat(old, heads(g, x, 768), axis=2) for old in past]
    return [attend(g, heads(g, x, 768), *cache), *cache]


def faults_of(block, cpu, level=3):
    g = Graph(dynamic=True, dtype=np.float32)
    model = g.model(block(g), opset=21)
    return slow_kernels(nnopt.load(model), cpu, g.sizes, level)


either_cpu = pytest.mark.parametrize("cpu", [AVX2, AVX512], ids=lambda cpu: cpu.name)


@either_cpu
@pytest.mark.parametrize(
    "block",
    [
        *(resnet_stem, mobilenet_block, convnext_block, yolo_neck, conformer_convolution),
        *(unet_step, encoder_layer, decoder_step),
    ],
)
def test_hot_kernels_use_whole_vectors_and_threads(block, cpu):
    assert faults_of(block, cpu) == []


@either_cpu
def test_linear_upsampling_gathers_only_along_its_rows(cpu):
    """Each column of the result reads the image at positions from a table."""
    faults = faults_of(segmentation_head, cpu)
    assert len(faults) == 1
    assert faults[0].endswith("gather_mul_add is gathered")


def test_plain_loops_are_noticed():
    def exp(g):
        return [g.Exp(g.input(*tokens(512, 1024)))]

    assert faults_of(exp, AVX2, level=0) == ["exp is scalar", "exp is on one thread"]


def test_gathers_are_noticed():
    def lookup(g):
        return [g.Gather(g.weight(1000), g.indices(1000, *tokens(512, 1024)))]

    assert faults_of(lookup, AVX512) == ["gather is gathered"]
