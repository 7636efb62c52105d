"""Einstein summation and determinants."""

from __future__ import annotations

from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.determinant import determinant
from nnopt.dialects.nn.decompositions.einsum import einsum
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import converts


@converts("Einsum")
def einstein_sum(first: Tensor, *rest: Tensor, equation: str) -> Tensor:
    return einsum(equation, [first, *rest])


@converts("Det")
def det(x: Tensor) -> Tensor:
    if x.rank < 2 or x.dtype.kind != "f":
        raise ModelError("the input must be matrices of floats")
    return determinant(with_shape(x, (*x.shape[:-1], x.shape[-2]), "square matrices"))
