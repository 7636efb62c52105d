"""Reporting every cause of a refusal in one error.

An import stops at its first error. It then runs once more as a *survey*, which records each error,
puts a stand-in where the failed node's results would be, and goes on. A model that imports pays
nothing for this.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from nnopt.errors import Error, ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.diagnostics import LimitError, some_nodes

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MAX_LISTED = 20


class AttributeFault(ModelError):
    """A node's attributes are wrong, whatever its inputs are."""


class ReportedError(Error):
    """During a survey, a step cannot be taken for a cause that is recorded elsewhere."""


@dataclass
class Survey:
    doubtful: set[str] = field(default_factory=set)
    """The tensors whose types rest on a guess. A fault that they show may not be the model's."""
    _causes: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each cause, its message at each node that has it."""

    def record(self, message: str, node: str = "") -> None:
        cause = message.rpartition(f"node '{node}' ")[2] if node else message
        self._causes.setdefault(cause, {}).setdefault(node, message)

    def summary(self, first: str) -> str:
        """Join the causes. `first` is the error that stopped the import."""
        if not any(x in first for nodes in self._causes.values() for x in nodes.values()):
            self._causes = {first: {"": first}, **self._causes}
        lines = []
        for nodes in self._causes.values():
            (_, message), *others = nodes.items()
            also = f" (also {some_nodes([name for name, _ in others])})" if others else ""
            lines.append((first if message in first else message) + also)
        if len(lines) == 1:
            return lines[0]
        more = [f"and {len(lines) - _MAX_LISTED} more"] * (len(lines) > _MAX_LISTED)
        heading = f"the model cannot be compiled, for {len(lines)} reasons:"
        return "\n  - ".join([heading, *lines[:_MAX_LISTED], *more])


_survey: ContextVar[Survey | None] = ContextVar("survey", default=None)


def current_survey() -> Survey | None:
    return _survey.get()


def refuse(messages: Iterable[str]) -> None:
    """Raise `UnsupportedError` for the first message, if any. A survey records them all."""
    for message in messages:
        if (survey := _survey.get()) is None:
            raise UnsupportedError(message)
        survey.record(message)


def doubt(names: Iterable[str]) -> None:
    """Tell a survey that these tensors have types that are only guessed."""
    if (survey := _survey.get()) is not None:
        survey.doubtful.update(names)


def end_survey() -> None:
    """Call this after the last node. A survey makes no module."""
    if _survey.get() is not None:
        raise ReportedError


def reporting_every_cause(
    convert: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a function that imports a model."""

    @functools.wraps(convert)
    def reporting(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return convert(*args, **kwargs)
        except ModelError as error:
            if not isinstance(error, UndeterminedError | LimitError):
                with _surveying() as survey, suppress(Exception):  # The first error stands.
                    convert(*args, **kwargs)
                error.args = (survey.summary(str(error)),)
            raise

    return reporting


@contextmanager
def _surveying() -> Iterator[Survey]:
    token = _survey.set(survey := Survey())
    try:
        yield survey
    finally:
        _survey.reset(token)


def refuse_unsupported(nodes: Mapping[str, Sequence[str]], advice: str = "") -> None:
    """Refuse every unsupported operator at once, with its nodes, if there are any."""
    if nodes:
        listed = "; ".join(f"{op} ({some_nodes(names)})" for op, names in nodes.items())
        refuse([f"unsupported operator{'s' * (len(nodes) > 1)}: {listed}{advice}"])
