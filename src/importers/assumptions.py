"""Speculation: questions about a call that decide a model's structure, and guards on the answers.

Whether `Squeeze` drops an axis, or `Concat` skips an empty tensor, is known only when the model
runs, and a program for both cases would be slow or would not exist. So the importer builds the
usual case behind a check. If that fails, `compilation/variants.py` imports the model for that call.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi.assumptions import claim_in, guard_message
from nnopt.dialects import index, nn
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, add
from nnopt.dialects.nn.control_builder import require_zero
from nnopt.dialects.nn.signature import input_symbols
from nnopt.errors import UndeterminedError, UnsupportedError


@dataclass(frozen=True)
class Evidence:
    """What is known about the call for which a model is imported."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    """The values of the inputs' symbols."""
    refuted: frozenset[str] = frozenset()
    """The claims whose guards have failed."""


class Assumptions:
    """Answers one import's questions. A `subject` completes a claim, as in "`subject` is true"."""

    def __init__(self) -> None:
        self.evidence = Evidence()
        self.input_symbols: set[str] = set()
        self._answers: dict[Index, tuple[bool, str]] = {}

    def is_zero(self, size: Index, claims: tuple[str, str], usually: bool, lazily: bool) -> bool:
        """Tell whether an expression of sizes is 0. `claims` say that it is not, and that it is.

        If it follows from the inputs' shapes, `lazily` waits for a call and assumes nothing.
        """
        span = index.bounds(size)
        if size == 0 or not span.low <= 0 <= span.high:
            return size == 0
        if size not in self._answers:
            if isinstance(actual := index.bind_symbols(size, self.evidence.sizes), int):
                answer = actual == 0
            elif lazily and index.symbols(size) <= self.input_symbols:
                raise UndeterminedError(
                    f"it must be known at compile time whether {claims[True]}, but that depends on "
                    "symbolic sizes; fix them with --shape or shapes="
                )
            else:
                answer = self._unrefuted(claims, usually)
            self._answers[size] = answer, claims[answer]
        answer, claim = self._answers[size]
        require_zero(size if answer else one_if_zero(size), guard_message(claim))
        return answer

    def is_true(self, condition: Tensor, claims: tuple[str, str], usually: bool) -> bool:
        """Tell whether a scalar is true. `claims` say that it is not, and that it is."""
        answer = self._unrefuted(claims, usually)
        holds = condition if answer else ~condition
        add(nn.AssertOp.of(holds.reshape(()).value, guard_message(claims[answer])))
        return answer

    def _unrefuted(self, claims: tuple[str, str], usually: bool) -> bool:
        if self.evidence.refuted.issuperset(claims):
            raise UnsupportedError(
                f"it must be known at compile time whether {claims[True]}, "
                "but that changes within a run"
            )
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
        for op in graph.block.walk():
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
