"""What an edge of a TensorFlow graph can stand for while it is imported."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.tensorflow.lists import Journal, TensorList


class UnavailableError(UnsupportedError):
    """A result depends on something that nnopt cannot compute."""


@dataclass(frozen=True)
class Unavailable:
    """A string, a variable or the result of an unsupported op, and whatever is made from one.

    It is an error only if an output needs it. Often just a message or a dead branch does.
    """

    reason: str
    text: str | None = None
    """The value of a string constant, which an assertion shows in its message."""


Value: TypeAlias = Tensor | TensorList | Journal | Unavailable

UNWANTED = Unavailable("a result is read that was not asked for")


class Function(Protocol):
    """What a loop, a branch or a call runs. Each call converts it afresh, where ops are built."""

    @property
    def result_count(self) -> int: ...

    @property
    def unchanged(self) -> frozenset[int]:
        """The positions at which the result is just the parameter."""

    def __call__(
        self, args: Sequence[Value], wanted: Collection[int], iteration: Tensor | None = None
    ) -> list[Value]:
        """All the results, of which only those at the `wanted` positions are computed."""

    def check(self, arg_count: int, wanted: Collection[int]) -> None: ...

    def reads(self, wanted: Collection[int]) -> set[int]:
        """The positions of the parameters that some results, or any check, depend on."""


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
