"""A place in the model at which nodes are converted: the main graph, or a body that it calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from nnopt.dialects import index
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import DType
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, fresh_symbol, located
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.causes import AttributeFault, ReportedError, current_survey
from nnopt.importers.context import ImportContext, VariesInLoopError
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
        self, name: str, op: str, validate: Callable[[], object] = lambda: None
    ) -> Iterator[None]:
        """Attribute the ops that are built inside, and any error, to a source node."""
        with (
            blaming(name, op),
            located(provenance.location_of([name])),
            diagnosing(f"node '{name}' ({op})", validate),
            self.context.log.converting(name),
        ):
            yield

    @contextmanager
    def surviving(
        self, name: str, reads: Sequence[str], writes: Sequence[str], recover: Callable[[], bool]
    ) -> Iterator[None]:
        """During a survey, record the error of a node and go on.

        `recover` gives the node's outputs stand-ins, and tells whether their types are certain.
        """
        if (survey := current_survey()) is None:
            yield
            return
        is_doubtful = any(self.prefix + x in survey.doubtful for x in reads)
        try:
            yield
        except LimitError:
            raise
        except Exception as error:
            is_open = isinstance(error, UndeterminedError | VariesInLoopError)
            is_certain = isinstance(error, UnsupportedError | AttributeFault) and not is_open
            if self.depth and not (is_certain or isinstance(error, ReportedError)):
                raise  # The loop or the branch around it may find another way.
            if is_certain or (isinstance(error, ModelError) and not (is_open or is_doubtful)):
                survey.record(str(error), name)
            is_doubtful |= not recover()
        if is_doubtful:
            survey.doubtful.update(self.prefix + x for x in writes)

    def stand_in(self, name: str, dtype: DType, shape: Sequence[Index | None]) -> Tensor:
        """Make a tensor of unknown contents for a survey. None is a dynamic size."""
        sizes = (index.symbol(fresh_symbol("size")) if n is None else n for n in shape)
        return self.context.add_input(name, dtype, tuple(sizes))
