"""The driver for graph rewrites.

A rewrite is a function that looks at one op and returns the tensor that replaces its result,
or None. A replacement of another type counts as no match. The driver does the rest: it inserts
what the function built, erases what became unused, and hands the source nodes of the erased ops
on to the new ones.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any, TypeVar, get_args, get_type_hints, overload

from xdsl.ir import Block, Operation, Region
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor, building
from nnopt.dialects.operation import walk_block
from nnopt.errors import UsageError
from nnopt.transforms.patterns import Match, OpPattern
from nnopt.transforms.replacing import erase_unused, hand_on_sources

Op = TypeVar("Op", bound=nn.TensorOp)


@dataclass(frozen=True)
class Rewrite(RewritePattern):
    function: Callable[[Any], Tensor | None]
    matches: tuple[type[nn.TensorOp], ...]
    keeps_sources: bool = False
    """Whether the function sets the locations of its new ops itself."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "rewrite")

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, self.matches):
            return
        built: list[nn.TensorOp] = []
        with building(built.append):
            replacement = self.function(op)
        if not isinstance(replacement, Tensor | None):
            raise UsageError(
                f"the rewrite '{self.name}' must return a Tensor or None, not {replacement!r}"
            )
        # Comparing types here spares each rewrite the check that broadcasting did not widen it.
        if (
            replacement is None
            or replacement.value is op.result
            or replacement.value.type != op.result.type
        ):
            for unused in reversed(built):
                unused.erase()
            return
        rewriter.insert(built)
        # The rewriter must not hear of the readers that a pass has built and not yet placed.
        op.result.replace_uses_with_if(replacement.value, lambda use: use.operation.parent is None)
        rewriter.replace_all_uses_with(op.result, replacement.value)
        erased = erase_unused(op, rewriter.erase)
        if not self.keeps_sources:
            hand_on_sources(erased[::-1], built)


@overload
def rewrite(function: Callable[[Op], Tensor | None], /) -> Rewrite: ...
@overload
def rewrite(
    pattern: OpPattern, /, *, shared: bool = False
) -> Callable[[Callable[..., Tensor | None]], Rewrite]: ...
def rewrite(given: Any, /, *, shared: bool = False) -> Any:
    """Make a rewrite of a function.

    Alone, `@rewrite` calls it with each op of the types that its parameter is annotated with.
    `@rewrite(pattern)` calls it for each match, with those of the pattern's names that it takes.
    Unless `shared`, a match counts only if nothing else reads the ops below its root.
    """
    if isinstance(given, OpPattern):
        return partial(_of_pattern, given, shared)
    hints = get_type_hints(given) if callable(given) else {}
    annotation = next((hint for name, hint in hints.items() if name != "return"), None)
    kinds = get_args(annotation) or (annotation,)
    if not all(isinstance(kind, type) and issubclass(kind, nn.TensorOp) for kind in kinds):
        raise UsageError("@rewrite takes a pattern of ops, or a function of an annotated op")
    return Rewrite(given, kinds)


def _of_pattern(
    pattern: OpPattern, shared: bool, function: Callable[..., Tensor | None]
) -> Rewrite:
    wanted = list(inspect.signature(function).parameters)
    if unknown := [name for name in wanted if name not in pattern.names()]:
        raise UsageError(f"{function.__name__} takes '{unknown[0]}', which its pattern lacks")

    @wraps(function)
    def replace_match(op: nn.TensorOp) -> Tensor | None:
        for found in pattern.extend(Match(), op.result):
            if shared or found.is_closed():
                replacement = function(**{name: found.named[name] for name in wanted})
                if replacement is not None:
                    return replacement
        return None

    return Rewrite(replace_match, (pattern.kind,))


def apply_rewrites(graph: nn.Graph, rewrites: Sequence[Rewrite], repeat: bool = True) -> None:
    """Rewrite until nothing matches or, without `repeat`, in one sweep from first op to last."""
    size = len(list(graph.walk()))
    # Moving each op past every other is the most that rewrites which do end could take.
    pattern = _ByOpType(rewrites, budget=1000 + size * size)
    if _Walker(pattern, apply_recursively=repeat).rewrite_region(graph.function.body):
        graph.dce()


class _Walker(PatternRewriteWalker):
    pattern: _ByOpType

    def _populate_worklist(self, op: Operation | Region | Block) -> None:
        """A sweep visits only the ops that some rewrite is for."""
        assert isinstance(op, Region)
        for inner in reversed(list(walk_block(op.block))):
            if self.pattern.candidates(type(inner)):
                self._worklist.push(inner)


class _ByOpType(RewritePattern):
    def __init__(self, rewrites: Sequence[Rewrite], budget: int) -> None:
        self.candidates = cache(lambda kind: [r for r in rewrites if issubclass(kind, r.matches)])
        self.budget = budget

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        for candidate in self.candidates(type(op)):
            candidate.match_and_rewrite(op, rewriter)
            if rewriter.has_done_action:
                self.budget -= 1
                if self.budget < 0:
                    raise UsageError(
                        f"the rewrite '{candidate.name}' keeps matching what it builds"
                    )
                return
