"""Builds a ResNet's ONNX graph from timm's weights, with batch normalisation left unfolded.

The names of the weights give the depth and the kind of block, so one builder serves every size.
"""

from collections.abc import Mapping
from itertools import count, takewhile

import onnx

from bench.graph_builder import BATCH_NORM_PARAMETERS, INPUT, Floats, GraphBuilder


def build_resnet(name: str, weights: Mapping[str, Floats]) -> onnx.ModelProto:
    graph = GraphBuilder()

    def numbered(pattern: str, start: int) -> list[int]:
        return list(takewhile(lambda index: pattern.format(index) in weights, count(start)))

    def conv_norm(conv: str, norm: str, x: str, stride: int) -> str:
        x = graph.conv(conv, x, weights[f"{conv}.weight"], stride)
        return graph.batch_norm(norm, x, [weights[f"{norm}.{p}"] for p in BATCH_NORM_PARAMETERS])

    def residual_block(block: str, x: str, stride: int) -> str:
        convs = numbered(block + ".conv{}.weight", start=1)
        # The stride belongs to the first 3x3 convolution, which in a bottleneck follows a 1x1.
        strided = 2 if len(convs) == 3 else 1
        shortcut = x
        for i in convs:
            x = conv_norm(f"{block}.conv{i}", f"{block}.bn{i}", x, stride if i == strided else 1)
            if i != convs[-1]:
                x = graph.node("Relu", f"{block}.act{i}", [x])
        if f"{block}.downsample.0.weight" in weights:
            shortcut = conv_norm(f"{block}.downsample.0", f"{block}.downsample.1", shortcut, stride)
        x = graph.node("Add", block, [x, shortcut])
        return graph.node("Relu", f"{block}.act{convs[-1]}", [x])

    x = conv_norm("conv1", "bn1", INPUT, stride=2)
    x = graph.node("Relu", "act1", [x])
    x = graph.node(
        "MaxPool", "maxpool", [x], ceil_mode=0, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]
    )
    for stage in numbered("layer{}.0.conv1.weight", start=1):
        for index in numbered(f"layer{stage}." + "{}.conv1.weight", start=0):
            halves_image = stage > 1 and index == 0
            x = residual_block(f"layer{stage}.{index}", x, stride=2 if halves_image else 1)
    graph.classifier("fc", x, weights["fc.weight"], weights["fc.bias"])
    return graph.model(name)
