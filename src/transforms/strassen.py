"""One level of Strassen's algorithm: seven products of quarters in place of eight.

The sums on the weights' side are made at compile time, so the weights grow by three quarters. And
each row shares its products with its neighbour, whose rounding errors and NaNs it then shares too.
For these two reasons no level includes this pass.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, Array
from nnopt.dialects.nn.builder import Tensor, build, concat, constant
from nnopt.dialects.nn.known_values import constant_value
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.rewriting import apply_rewrites, rewrite

ROWS = range(64, 513)
"""With fewer rows, fetching the weights dominates. With more, the sums leave the cache."""

MIN_WEIGHTS_PER_SUM = 256
"""This bounds the weights' `k * n / (k + n)`, which is the work saved over the work added."""


@dataclass(frozen=True)
class StrassenPass(GraphPass):
    """Run large matrix products with 7/8 of the multiplications and 7/4 of the weights."""

    name = "strassen"

    def transform(self, graph: nn.Graph) -> None:
        apply_rewrites(graph, [use_strassen])


@rewrite
def use_strassen(op: nn.MatmulOp) -> Tensor | None:
    weights, rows = constant_value(op.weights), index.product(op.type.shape[:-1])
    if weights is None or weights.dtype != F32 or weights.ndim != 2 or rows not in ROWS:
        return None
    depth, columns = weights.shape
    if depth % 2 or columns % 2 or weights.size < MIN_WEIGHTS_PER_SUM * (depth + columns):
        return None
    quarters = weights.reshape(2, depth // 2, 2, columns // 2)
    with np.errstate(all="ignore"):
        right = np.stack(_right_factors(lambda i, j: quarters[i, :, j]))
    if not right.size or not np.isfinite(right).all():
        return None

    x = Tensor(op.input).reshape([rows, depth])
    x = build(nn.PadOp, x, pads=(0, 0, 1, 0)) if rows % 2 else x
    pairs = x.reshape([x.shape[0] // 2, 4, depth // 2])
    left = concat(_left_factors(lambda i, j: pairs.narrow(1, 2 * i + j, 1)), 1)
    products = (left.move_axis(1, 0) @ constant(right, name="strassen")).move_axis(0, 1)
    a, b, c, d, e, f, g = (products.narrow(1, number, 1) for number in range(7))
    y = concat([a + d - e + g, c + e, b + d, a - b + c + f], 1).reshape([x.shape[0], columns])
    y = (y.narrow(0, 0, rows) if rows % 2 else y).reshape(op.type.shape)
    return y if op.bias is None else y + Tensor(op.bias)


def _left_factors(q: Callable[[int, int], Tensor]) -> list[Tensor]:
    a, b, c, d = q(0, 0), q(0, 1), q(1, 0), q(1, 1)
    return [a + d, c + d, a, d, a + b, c - a, b - d]


def _right_factors(q: Callable[[int, int], Array]) -> list[Array]:
    a, b, c, d = q(0, 0), q(0, 1), q(1, 0), q(1, 1)
    return [a + d, a, b - d, c - a, d, a + b, c + d]
