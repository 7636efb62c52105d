"""A place in the model at which nodes are converted: the main graph, or a body that it calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from nnopt.dialects.debug_info import provenance
from nnopt.dialects.nn.builder import Tensor, located
from nnopt.importers.context import ImportContext
from nnopt.importers.diagnostics import (
    MAX_CONVERSIONS,
    MAX_EXPANDED_NESTING,
    LimitError,
    blaming,
    diagnosing,
)


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Each format's subclass walks that format's graphs."""

    context: ImportContext
    prefix: str = ""
    """Precedes the names of the nodes inside a call."""
    iterations: tuple[Tensor, ...] = ()
    """The counters of the enclosing loops."""
    depth: int = 0

    def __post_init__(self) -> None:
        if self.depth > MAX_EXPANDED_NESTING:
            raise LimitError("functions, loops and branches nest too deeply")

    def enter(self, body: Hashable, iteration: Tensor | None) -> Self:
        """Return the scope for one more conversion of a loop's body, a branch or a function."""
        conversions = self.context.conversions
        conversions[body] += 1 + self.depth // 4  # A deep body takes longer.
        if conversions[body] > MAX_CONVERSIONS:
            raise LimitError("the loops and branches around it expand to too many copies of it")
        iterations = self.iterations if iteration is None else (*self.iterations, iteration)
        return replace(self, iterations=iterations, depth=self.depth + 1)

    @contextmanager
    def converting(
        self, name: str, op: str, validate: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Attribute the ops that are built inside, and any error, to a source node."""
        with (
            blaming(name, op),
            located(provenance.location_of([name])),
            diagnosing(f"node '{name}' ({op})", validate),
            self.context.log.converting(name),
        ):
            yield
