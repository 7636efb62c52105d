"""Resizing, sampling, and the last steps of a detector."""

from typing import Any

import numpy as np

from bench.layers.cases import add, case
from bench.layers.graph import Array, Dim, Dims, Graph, image, volume


def resize(g: Graph, dims: Dims, mode: str, scale: float, **attributes: Any) -> str:
    scales = g.floats([1, 1] + [scale] * (len(dims) - 2))
    return g.Resize(g.input(*dims), "", scales, mode=mode, **attributes)


FLOOR: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
add("resize_nearest", resize, image(128, 40), "nearest", 2, **FLOOR)
add("resize_linear", resize, image(64, 64), "linear", 2)
add("resize_linear_x8", resize, image(21, 32), "linear", 8)
add("resize_linear_down", resize, image(3, 1024), "linear", 0.25)
add("resize_antialias", resize, image(3, 512), "linear", 0.25, antialias=1)
add("resize_cubic", resize, image(3, 128), "cubic", 2)
add("resize_trilinear", resize, volume(8, 16, 32), "linear", 2)


@case
def grid_sample(g: Graph) -> str:
    return g.GridSample(g.image(32, 96), g.uniform(-1, 1, "batch=1", "height=96", "width=96", 2))


def boxes(g: Graph, extent: int, *dims: Dim) -> str:
    def draw(shape: list[int]) -> Array:
        corner = g.rng.uniform(0, 0.8 * extent, [*shape[:-1], 2])
        size = g.rng.uniform(0.05 * extent, 0.2 * extent, corner.shape)
        return np.concatenate([corner, corner + size], -1)

    return g.input(*dims, 4, draw=draw)


@case
def roi_align(g: Graph) -> str:
    operands = g.image(256, 50), boxes(g, 50, "boxes=100"), g.indices(1, "boxes=100")
    return g.RoiAlign(*operands, output_height=7, output_width=7, sampling_ratio=2)


def suppress(g: Graph, count: int, classes: int, keep: int, threshold: float) -> str:
    corners = boxes(g, 640, 1, f"boxes={count}")
    scores = g.uniform(0, 1, 1, classes, f"boxes={count}")
    return g.NonMaxSuppression(corners, scores, [keep], g.floats([0.5]), g.floats([threshold]))


add("nms_one_class", suppress, 5000, 1, 300, 0.05)
add("nms_80_classes", suppress, 8400, 80, 100, 0.999)
