"""Speculation: questions about a call that decide a model's structure, and guards on the answers.

Whether `Squeeze` drops an axis, or `Concat` skips an empty tensor, is known only when the model
runs, and a program for both cases would be slow or would not exist. So the importer builds the
usual case behind a check. If that fails, `compilation/variants.py` imports the model for that call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi.assumptions import claim_in, guard_message
from nnopt.dialects import index, nn
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, add
from nnopt.dialects.nn.control_builder import require_zero
from nnopt.dialects.nn.signature import input_symbols
from nnopt.errors import ModelError, UndeterminedError
from nnopt.importers.causes import current_survey
from nnopt.importers.diagnostics import LimitError

Result = TypeVar("Result")

MAX_SECOND_GUESSES = 8


@dataclass(frozen=True)
class Evidence:
    """What is known about the call for which a model is imported."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    """The values of the inputs' symbols."""
    refuted: frozenset[str] = frozenset()
    """The claims whose guards have failed."""
    guesses: list[str] = field(default_factory=list, compare=False)
    """An import adds the claims that it made with no better reason than for their opposites."""


def with_second_guesses(attempt: Callable[[Evidence], Result], evidence: Evidence) -> Result:
    """Import a model, and take back the latest guess for as long as the nodes after it fail."""
    errors, refuted = [], evidence.refuted
    for _ in range(1 + MAX_SECOND_GUESSES):
        try:
            return attempt(trial := Evidence(evidence.sizes, refuted))
        except (UndeterminedError, LimitError):
            raise
        except ModelError as error:
            errors.append(error)
        if not trial.guesses:
            break
        refuted |= {trial.guesses[-1]}
    raise errors[0]


class Assumptions:
    """Answers one import's questions."""

    def __init__(self) -> None:
        self.evidence = Evidence()
        self.input_symbols: set[str] = set()
        self.may_hope = False
        """Whether a call that fails a guard can go to a program compiled from the source."""
        self._answers: dict[Index, tuple[bool, str]] = {}

    def is_zero(self, size: Index, claims: tuple[str, str], usually: bool, is_guess: bool) -> bool:
        """Tell whether an expression of sizes is 0. `claims` say that it is not, and that it is.

        With `is_guess`, both cases are common. If the inputs' shapes decide, it waits for a call.
        """
        span = index.bounds(size)
        if size == 0 or not span.low <= 0 <= span.high:
            return size == 0
        if size not in self._answers:
            if isinstance(actual := index.bind_symbols(size, self.evidence.sizes), int):
                answer = actual == 0
            elif is_guess and index.symbols(size) <= self.input_symbols:
                raise UndeterminedError(
                    f"it must be known at compile time whether {claims[True]}, but that depends on "
                    "symbolic sizes; fix them with --shape or shapes="
                )
            else:
                answer = self._unrefuted(claims, usually, is_guess)
            self._answers[size] = answer, claims[answer]
        answer, claim = self._answers[size]
        require_zero(size if answer else one_if_zero(size), guard_message(claim))
        return answer

    def is_true(
        self, condition: Tensor, claims: tuple[str, str], usually: bool, is_guess: bool
    ) -> bool:
        """Tell whether a scalar is true. `claims` say that it is not, and that it is."""
        answer = self._unrefuted(claims, usually, is_guess)
        holds = condition if answer else ~condition
        add(nn.AssertOp.of(holds.reshape(()).value, guard_message(claims[answer])))
        return answer

    def hope(self, condition: Tensor, claim: str) -> bool:
        """Tell whether to take a short cut behind a guard. The long way serves every call."""
        if not self.may_hope or claim in self.evidence.refuted:
            return False
        add(nn.AssertOp.of(condition.reshape(()).value, guard_message(claim)))
        return True

    def guess(self, claim: str) -> bool:
        """Tell whether to go by a claim that needs no guard. A failed import takes it back."""
        return self._unrefuted((f"not {claim}", claim), usually=True, is_guess=True)

    def rehearse(self, convert: Callable[[], Result]) -> Result:
        """Convert a part of the model on trial, and take back for good the guesses that fail it.

        This costs less than importing again, and keeps a wrong guess from spoiling a branch.
        """
        before, answers = self.evidence, self._answers

        def attempt(evidence: Evidence) -> Result:
            nonlocal before
            self.evidence, self._answers = evidence, dict(answers)
            result = convert()
            before = replace(before, refuted=self.evidence.refuted)
            return result

        try:
            return with_second_guesses(attempt, before)
        finally:
            self.evidence, self._answers = before, answers

    def _unrefuted(self, claims: tuple[str, str], usually: bool, is_guess: bool) -> bool:
        if is_guess and self.evidence.refuted.isdisjoint(claims) and current_survey() is None:
            self.evidence.guesses.append(claims[usually])
        return usually != (claims[usually] in self.evidence.refuted)


def one_if_zero(size: Index) -> Index:
    magnitude = size if index.at_most(0, size) else index.maximum(size, -size)
    return 1 - index.minimum(magnitude, 1)


@dataclass(frozen=True)
class Guards:
    """What a module assumes."""

    zeros: tuple[Index, ...]
    """These expressions of the inputs' sizes are 0."""
    claims: frozenset[str]
    """These are about data, so only a run can test them."""

    @staticmethod
    def of(module: ModuleOp) -> Guards:
        graph = nn.Graph.of(module)
        given = {*input_symbols({name: nn.type_of(x) for name, x in graph.inputs.items()})}
        zeros: dict[Index, None] = {}
        claims = set()
        for op in graph.walk():
            if isinstance(op, nn.RequireOp | nn.AssertOp) and (claim := claim_in(op.message.data)):
                if isinstance(op, nn.RequireOp) and index.symbols(op.zero.data) <= given:
                    zeros[op.zero.data] = None
                else:
                    claims.add(claim)
        return Guards(tuple(zeros), frozenset(claims))

    def allow(self, evidence: Evidence) -> bool:
        return self.claims.isdisjoint(evidence.refuted) and all(
            index.bind_symbols(zero, evidence.sizes) == 0 for zero in self.zeros
        )
