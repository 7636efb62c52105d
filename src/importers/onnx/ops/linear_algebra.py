"""Matrix products, Einstein summation and determinants."""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.determinant import determinant
from nnopt.dialects.nn.decompositions.einsum import einsum
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.registry import AttributeGroup


@converts("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@dataclass(frozen=True, kw_only=True)
class GemmAttributes(AttributeGroup):
    alpha: float = 1.0
    beta: float = 1.0
    transA: int = 0
    transB: int = 0


@converts("Gemm")
def gemm(
    node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None, *, attrs: GemmAttributes
) -> Tensor:
    alpha, beta = attrs.alpha, attrs.beta
    if a.rank == 1 and node.opset < 29:  # onnxruntime takes a vector as one row.
        a = a.unsqueeze([0])
    if b.rank != 2 or (a.rank != 2 if node.opset < 29 else a.rank == 0):
        raise ModelError(f"expected matrices, not shapes {listed(a.shape)} and {listed(b.shape)}")
    if a.dtype.kind != "f" and not (alpha.is_integer() and beta.is_integer()):
        raise UnsupportedError("integer matrices need whole numbers for alpha and beta")
    product = (a.move_axis(-1, -2) if attrs.transA and a.rank > 1 else a) @ (
        b.transpose([1, 0]) if attrs.transB else b
    )
    product = product if alpha == 1 else product * alpha
    if c is None or beta == 0:
        return product
    nn.Requirements().broadcasts_to(c.shape, product.shape)
    return product + (c if beta == 1 else c * beta)


@converts("Einsum")
def einstein_sum(first: Tensor, *rest: Tensor, equation: str) -> Tensor:
    return einsum(equation, [first, *rest])


@converts("Det")
def det(x: Tensor) -> Tensor:
    if x.rank < 2 or x.dtype.kind != "f":
        raise ModelError("the input must be matrices of floats")
    return determinant(with_shape(x, (*x.shape[:-1], x.shape[-2]), "square matrices"))
