"""Ops on the diagonals of matrices, which are the last two axes."""

from __future__ import annotations

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, constant, equal, iota, where
from nnopt.dialects.nn.decompositions.addressing import diagonal_numbers, offsets, with_shape
from nnopt.dialects.nn.decompositions.determinant import determinant
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.arguments import one_size
from nnopt.importers.tensorflow.registry import converts


def _matrix_shape(x: Tensor) -> Shape:
    if x.rank < 2:
        raise ModelError(f"expected matrices, not the shape {listed(x.shape)}")
    return x.shape[-2:]


def _diagonal_number(node: Node, k: Tensor | None) -> int:
    numbers = {0} if k is None else set(node.ints(k, "number of the diagonal"))
    if len(numbers) != 1:
        raise UnsupportedError("only a single diagonal is supported, and not a band of them")
    return numbers.pop()


def _length(shape: Shape, number: int) -> Index:
    return index.minimum(shape[0] + min(number, 0), shape[1] - max(number, 0))


def _with_diagonal(x: Tensor, diagonal: Tensor, number: int) -> Tensor:
    shape = _matrix_shape(x)
    length = _length(shape, number)
    diagonal = with_shape(diagonal, [*x.shape[:-2], length], "diagonal")
    before = max(number, 0)
    columns = pad_axis(diagonal, diagonal.rank - 1, before, shape[1] - before - length)
    return where(equal(diagonal_numbers(shape), number), columns.unsqueeze([-2]), x)


@converts("MatrixBandPart", takes=Takes.NARROW)
def band_part(x: Tensor, num_lower: Tensor, num_upper: Tensor) -> Tensor:
    """A negative count keeps the whole triangle."""
    lower, upper = (count.reshape(()).cast(I64) for count in (num_lower, num_upper))
    above = diagonal_numbers(_matrix_shape(x))
    return where(((lower < 0) | (-above <= lower)) & ((upper < 0) | (above <= upper)), x, 0)


@converts("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", ignores=["align"])
def from_diagonal(
    node: Node,
    diagonal: Tensor,
    k: Tensor | None = None,
    num_rows: Tensor | None = None,
    num_cols: Tensor | None = None,
    padding_value: Tensor | None = None,
) -> Tensor:
    """A size of -1 is the smallest that will do, but two of them make a square."""
    number, length = _diagonal_number(node, k), diagonal.shape[diagonal.axis(-1)]
    rows, columns = (
        -1 if given is None else one_size(node, given, "size") for given in (num_rows, num_cols)
    )
    if rows == columns == -1:
        rows = columns = length + abs(number)
    rows = length - min(number, 0) if rows == -1 else rows
    columns = length + max(number, 0) if columns == -1 else columns
    fill = constant(0, diagonal.dtype) if padding_value is None else padding_value.reshape(())
    return _with_diagonal(fill.broadcast([*diagonal.shape[:-1], rows, columns]), diagonal, number)


@converts("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3", ignores=["align"])
def set_diagonal(node: Node, x: Tensor, diagonal: Tensor, k: Tensor | None = None) -> Tensor:
    return _with_diagonal(x, diagonal, _diagonal_number(node, k))


@converts("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3", ignores=["align"])
def diagonal_of(
    node: Node, x: Tensor, k: Tensor | None = None, padding_value: Tensor | None = None
) -> Tensor:
    shape, number = _matrix_shape(x), _diagonal_number(node, k)
    steps = iota(_length(shape, number))
    return merge_last(x, 2).take(
        offsets([steps + max(-number, 0), steps + max(number, 0)], shape), -1
    )


@converts("Diag")
def from_whole_diagonal(node: Node, diagonal: Tensor) -> Tensor:
    return from_diagonal(node, diagonal.reshape([diagonal.size])).reshape(diagonal.shape * 2)


@converts("DiagPart")
def whole_diagonal_of(node: Node, x: Tensor) -> Tensor:
    half = x.shape[: x.rank // 2]
    square = with_shape(x, half * 2, "input").reshape([index.product(half)] * 2)
    return diagonal_of(node, square).reshape(half)


@converts("MatrixDeterminant")
def matrix_determinant(x: Tensor) -> Tensor:
    return determinant(with_shape(x, (*x.shape[:-1], _matrix_shape(x)[0]), "square matrices"))


@converts("Cross")
def cross_product(a: Tensor, b: Tensor) -> Tensor:
    a, b = (with_shape(x, (*a.shape[:-1], 3), "vectors") for x in (a, b))
    after, before = constant([1, 2, 0], I64), constant([2, 0, 1], I64)
    return a.take(after, -1) * b.take(before, -1) - a.take(before, -1) * b.take(after, -1)
