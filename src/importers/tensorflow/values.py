"""What an edge of a TensorFlow graph can stand for while it is imported."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.tensorflow.lists import Journal, TensorList


class UnavailableError(UnsupportedError):
    """A result depends on something that nnopt cannot compute."""


@dataclass(frozen=True)
class Unavailable:
    """A string, a variable or the result of an unsupported op, and whatever is made from one.

    It is an error only if an output needs it. Often just an assertion or a dead branch does.
    """

    reason: str


Value: TypeAlias = Tensor | TensorList | Journal | Unavailable


def available(value: Value) -> Tensor | TensorList:
    if isinstance(value, Unavailable):
        raise UnavailableError(value.reason)
    return value.contents() if isinstance(value, Journal) else value


def as_tensor(value: Value, role: str) -> Tensor:
    if not isinstance(tensor := available(value), Tensor):
        raise ModelError(f"the {role} must be a tensor, not a list")
    return tensor


def as_list(value: Value) -> TensorList:
    if not isinstance(found := available(value), TensorList):
        raise ModelError("it needs a list, but is given a tensor")
    return found
