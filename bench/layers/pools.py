"""Pools, with windows of every size."""

from typing import Any

from bench.layers.cases import add, single
from bench.layers.graph import Dims, Graph, image, signal, volume


def pool(
    g: Graph, op: str, dims: Dims, window: int, stride: int, pad: int = 0, **attributes: Any
) -> list[str]:
    rank = len(dims) - 2
    geometry: dict[str, Any] = {
        "kernel_shape": [window] * rank,
        "strides": [stride] * rank,
        "pads": [pad] * 2 * rank,
    }
    return single(g, op, dims, **geometry, **attributes)


add("maxpool_2x2", pool, "MaxPool", image(64, 128), 2, 2)
add("maxpool_3x3", pool, "MaxPool", image(64, 112), 3, 2, 1)
add("maxpool_13x13", pool, "MaxPool", image(256, 20), 13, 1, 6)
add("maxpool_heatmap", pool, "MaxPool", image(1, 512), 9, 1, 4)
add("maxpool_indices", pool, "MaxPool", image(64, 112), 2, 2, results=2)
add("maxpool_3d", pool, "MaxPool", volume(32, 16, 56), 2, 2)
add("avgpool_3x3", pool, "AveragePool", image(192, 35), 3, 1, 1)
add("avgpool_1d", pool, "AveragePool", signal(64, 16000), 4, 2, 2)
add("global_avgpool", single, "GlobalAveragePool", image(256, 56))
add("global_maxpool", single, "GlobalMaxPool", signal(1024, 1024))
