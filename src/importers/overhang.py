"""Pools whose window is larger than the padded image, which `nn` does not allow.

onnxruntime and TensorFlow round the number of windows towards zero. So they accept a window that
hangs over by less than two strides, and give one result for it or none.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.patches import Window
from nnopt.importers.nodes import Node


@dataclass(frozen=True)
class FittedWindow:
    window: Window
    """It has enough padding at the ends to fit the image once."""
    counts: Mapping[int, Index]
    """The true number of results, along each of the image's axes where the window hangs over."""

    @classmethod
    def of(cls, node: Node, image: Shape, first_axis: int, window: Window, may_hang: bool) -> Self:
        """With `may_hang`, a window that hangs over by less than its stride gives a result."""
        counts = {}
        for axis, place in enumerate(range(first_axis, first_axis + window.rank)):
            stride = window.strides[axis]
            excess = window.span(axis) - image[place] - window.padding(axis)
            hangs = index.maximum(index.minimum(excess, 2 * stride - excess), 0)
            if not node.assume_zero(hangs, f"the window fits axis {place}"):
                end = window.rank + axis
                pads = nn.replaced(window.pads, end, window.pads[end] + excess)
                window = replace(window, pads=pads)
                counts[place] = 1 - excess // stride if may_hang else 0
        return cls(window, counts)

    def trimmed(self, pooled: Tensor) -> Tensor:
        for axis, count in self.counts.items():
            pooled = pooled.narrow(axis, 0, count)
        return pooled
