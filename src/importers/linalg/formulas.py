"""The two crossings between tensors and formulas: reading an element, and storing a formula."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import formula, nn
from nnopt.dialects.dtypes import widened
from nnopt.dialects.formula import Axes, Checked, Scalar
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.known_values import constant_value
from nnopt.errors import UnsupportedError
from nnopt.importers.linalg.scalars import literal


def read(tensor: Tensor, at: Sequence[Index | Checked]) -> Scalar:
    return formula.Read(tensor.dtype, tensor.value, tensor.shape, tuple(at))


def uniform(tensor: Tensor) -> Scalar | None:
    """Give the one number that fills a tensor, if it is a splat or the result of a fill."""
    value = tensor.value
    while isinstance(value.owner, nn.BroadcastOp | nn.ReshapeOp):
        value = value.owner.input
    if (array := constant_value(value)) is None or array.size != 1:
        return None
    return literal(array.astype(widened(array.dtype)).item(), tensor.dtype)


def generic(axes: Axes, element: Scalar) -> Tensor:
    """Build the tensor that has an axis for each of `axes`, and this element at each point."""
    is_cast = isinstance(element, formula.Apply) and element.function == "cast"
    number = element.children[0] if is_cast else element
    if isinstance(number, formula.Literal):
        return (
            builder.constant(number.value, number.dtype)
            .cast(element.dtype)
            .broadcast(axes.values())
        )
    try:
        return builder.add(nn.GenericOp.computing(axes, element))[0]
    except RecursionError:
        raise UnsupportedError(
            "its reduction has too long a chain of ops; compute the terms in an op of their own"
        ) from None
