"""The values that an edge of a TensorFlow graph can carry during import."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.causes import ReportedError
from nnopt.importers.diagnostics import check_argument_count
from nnopt.importers.tensorflow.complex_numbers import Complex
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


Value: TypeAlias = Tensor | TensorList | Journal | Complex | Unavailable

COMPLEX_OUTPUT = (
    "complex numbers cannot be an output of the model, a branch or a loop, or be kept in a list; "
    "pass their real and imaginary parts"
)

REPORTED = Unavailable("it has no value")
"""During a survey, this stands for a value whose cause is recorded already."""

UNWANTED = Unavailable("a result is read that was not asked for")


@dataclass(frozen=True)
class Function(ABC):
    """The body that a loop, a branch or a call runs. Each call converts it afresh."""

    parameters: Sequence[object]
    results: Sequence[object]
    """A result that is a mere copy of a parameter is listed as that parameter."""

    @abstractmethod
    def sources(self, wanted: Collection[int]) -> Container[object]:
        """Return the tensors that some results, or any check, depend on."""

    @abstractmethod
    def run(
        self, args: Sequence[Value], wanted: Sequence[int], iteration: Tensor | None
    ) -> list[Value]: ...

    def __call__(
        self, args: Sequence[Value], wanted: Collection[int], iteration: Tensor | None = None
    ) -> list[Value]:
        """Return all the results, of which only those at the `wanted` positions are computed."""
        self.check(len(args), wanted)
        results = dict(zip(sorted(wanted), self.run(args, sorted(wanted), iteration), strict=True))
        return [results.get(n, UNWANTED) for n in range(len(self.results))]

    def check(self, arg_count: int, wanted: Collection[int]) -> None:
        check_argument_count(len(self.parameters), arg_count)
        if max(wanted, default=-1) >= len(self.results):
            raise ModelError(f"its subgraph gives only {len(self.results)} outputs")

    def reads(self, wanted: Collection[int]) -> set[int]:
        """Return the positions of the parameters that some results, or any check, depend on."""
        sources = self.sources(wanted)
        return {n for n, parameter in enumerate(self.parameters) if parameter in sources}

    @cached_property
    def unchanged(self) -> frozenset[int]:
        """The positions at which the result is just the parameter."""
        pairs = enumerate(zip(self.parameters, self.results, strict=False))
        return frozenset(n for n, (parameter, result) in pairs if parameter == result)


def available(value: Value) -> Tensor | TensorList:
    if value is REPORTED:
        raise ReportedError
    if isinstance(value, Unavailable):
        raise UnavailableError(value.reason)
    if isinstance(value, Complex):
        raise UnsupportedError(COMPLEX_OUTPUT)
    return value.contents() if isinstance(value, Journal) else value


def stacked(value: Value) -> Tensor:
    """Return a tensor as it is, and a list as the stack of its elements."""
    return found if isinstance(found := available(value), Tensor) else found.stacked()


def as_tensor(value: Value, role: str) -> Tensor:
    if not isinstance(tensor := available(value), Tensor):
        raise ModelError(f"the {role} must be a tensor, not a list")
    return tensor


def as_list(value: Value) -> TensorList:
    if not isinstance(found := available(value), TensorList):
        raise ModelError("it needs a list, but is given a tensor")
    return found
