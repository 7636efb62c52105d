"""Determinants, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from nnopt.dialects.dtypes import F64
from nnopt.dialects.nn.builder import Tensor, equal, full, iota, where
from nnopt.dialects.nn.control_builder import repeat
from nnopt.dialects.nn.decompositions.extremes import position_of_extreme


def determinant(matrices: Tensor) -> Tensor:
    """Computes the determinants of the square matrices on the last two axes."""
    *batch, _, size = matrices.shape
    if size == 0:
        return full(batch, 1, matrices.dtype)
    # In float32 the running product could overflow although the whole product does not.
    product, _ = repeat(size, [full([*batch, 1, 1], 1, F64), matrices.cast(F64)], _eliminate)
    return product.reshape(batch).cast(matrices.dtype)


def _eliminate(step: Tensor, product: Tensor, matrices: Tensor) -> list[Tensor]:
    """Clear one column below the diagonal. The rows up to `step` are never looked at again."""
    here, row = step.reshape([1]), iota(matrices.shape[-1]).unsqueeze([1])
    candidates = where(row >= step, abs(matrices.take(here, -1)), -1)
    best = position_of_extreme(candidates, "max", matrices.rank - 2)
    pivot_row = where(equal(row, best), matrices, 0).reduce("sum", [-2])
    pivot = pivot_row.take(here, -1)
    swapped = where(equal(row, best), matrices.take(here, -2), matrices)
    factors = where(equal(pivot, 0), 0, swapped.take(here, -1) / pivot)
    return [product * where(equal(best, step), pivot, -pivot), swapped - factors * pivot_row]
