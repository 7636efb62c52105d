"""Finding where along an axis the largest or smallest element lies."""

from __future__ import annotations

from nnopt.dialects import index
from nnopt.dialects.nn.builder import Tensor, equal, size_value, where
from nnopt.dialects.nn.decompositions.addressing import checked, coordinate


def position_of_extreme(x: Tensor, kind: str, axis: int, last: bool = False) -> Tensor:
    """The position of the first or last "max" or "min". The axis stays, with size 1.

    As in NumPy, NaN beats every number. The axis must not be empty.
    """
    found = equal(x, x.reduce(kind, [axis]))
    if x.dtype.kind == "f":
        found = found | ~equal(x, x)
    position = coordinate(x.shape, axis)
    if last:
        return where(found, position, 0).reduce("max", [axis])
    return where(found, position, size_value(x.shape[axis])).reduce("min", [axis])


def checked_extreme(x: Tensor, kind: str, axis: int, last: bool = False) -> Tensor:
    """Like `position_of_extreme`, but an empty axis is an error when the model runs."""
    position = position_of_extreme(x, kind, axis, last)
    return position if index.at_most(1, x.shape[axis]) else checked(position, x.shape[axis])
