"""Separable pools: a window of m by n cells as one of 1 by n and then one of m by 1.

That reads m + n cells for each result in place of m * n. A maximum stays exact. An average rounds
once more, and its divisor is a product over the axes already, also where padding is left out. So an
average stays whole where that rounding could show, as when a blurred image is cut back to bytes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nnopt.dialects import nn
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, rebuild
from nnopt.dialects.nn.exactness import feeds_sensitive_op
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.rewriting import apply_rewrites, rewrite

TRIP = 6
"""Storing a value between two pools and loading it again costs as much as reading so many cells."""


@dataclass(frozen=True)
class SeparatePoolsPass(GraphPass):
    """Run a pool with a large window as one pool along each axis."""

    name = "separate-pools"
    suits_export = False

    def transform(self, graph: nn.Graph) -> None:
        apply_rewrites(graph, [separate_last_axis])


@rewrite
def separate_last_axis(op: nn.MaxPoolOp | nn.AveragePoolOp) -> Tensor | None:
    """The last axis goes first, so that zeros of both signs meet in the same order."""
    window = op.window.data
    long_axes = [axis for axis, size in enumerate(window) if size > 1]
    if len(long_axes) < 2 or (isinstance(op, nn.AveragePoolOp) and not _may_round_twice(op)):
        return None
    last = long_axes[-1]
    others = [axis for axis in range(len(window)) if axis != last]
    # The first pool makes more results than the second, by the strides of the other axes.
    first_cells = (window[last] + TRIP) * math.prod(op.strides.data[axis] for axis in others)
    if first_cells + math.prod(window[axis] for axis in others) >= math.prod(window):
        return None
    return _along(op, _along(op, Tensor(op.input), [last]), others)


def _may_round_twice(op: nn.AveragePoolOp) -> bool:
    dtype = op.type.dtype
    return dtype.kind == "f" and dtype.itemsize >= 4 and not feeds_sensitive_op(op.result)


def _along(op: nn.MaxPoolOp | nn.AveragePoolOp, x: Tensor, axes: list[int]) -> Tensor:
    """Pools `x` as `op` does along some of its axes, and leaves the other axes as they are."""
    rank = len(op.window.data)

    def kept(values: Shape, neutral: int) -> Shape:
        return tuple(n if place % rank in axes else neutral for place, n in enumerate(values))

    neutrals = {"window": 1, "strides": 1, "dilations": 1, "pads": 0, "counted_pads": 0}
    changes: dict[str, Any] = {
        name: kept(values, neutrals[name])
        for name, values in op.parameters.items()
        if name in neutrals
    }
    return rebuild(op, x, **changes)
