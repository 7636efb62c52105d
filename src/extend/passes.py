"""Making a user's pass known by name, and giving it a place in the optimisation levels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from xdsl.passes import ModulePass

from nnopt.errors import UsageError
from nnopt.options import HIGHEST_LEVEL
from nnopt.passes.pipelines import optimization_passes
from nnopt.passes.registry import built_in_passes, find_pass
from nnopt.support import plugins
from nnopt.targets.cpu import host

Pass = TypeVar("Pass", bound=type[ModulePass])


def register_pass(kind: Pass) -> Pass:
    """Let `-p` name a class of passes. A plugin file needs this only for those that it imports."""
    if not (isinstance(kind, type) and issubclass(kind, ModulePass) and hasattr(kind, "name")):
        raise UsageError(f"a pass is a subclass of ModulePass that has a name, not {kind!r}")
    if kind.name in built_in_passes():
        raise UsageError(f"the pass name '{kind.name}' is built in")
    if (registry := plugins.registry()).passes.get(kind.name) is not kind:
        registry.define("pass", kind.name).passes[kind.name] = kind
    return kind


def insert_pass(
    kind: type[ModulePass] | str,
    *,
    before: str | None = None,
    after: str | None = None,
    levels: Iterable[int] = range(HIGHEST_LEVEL + 1),
) -> None:
    """Run a pass next to another, in those of the `levels` that have that other."""
    neighbour, registry = before or after, plugins.registry().changing()
    if neighbour is None or (before and after):
        raise UsageError("insert_pass takes either before= or after=")
    listed = {*registry.insertions, *(x.name for x in optimization_passes(host(), HIGHEST_LEVEL))}
    if neighbour not in listed:
        raise UsageError(f"no level runs '{neighbour}'; they run {', '.join(sorted(listed))}")
    name = (find_pass(kind) if isinstance(kind, str) else register_pass(kind)).name
    registry.insertions[name] = plugins.Insertion(name, neighbour, not before, tuple(levels))
