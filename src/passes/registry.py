"""The passes by name: those of plugins, and those defined under `transforms/` or `lowering/`."""

from __future__ import annotations

import difflib
import importlib
import inspect
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import TypeGuard

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec

from nnopt import lowering, transforms
from nnopt.dialects.debug_info.flop_count import noting_removals
from nnopt.dialects.diagnostics import DiagnosticError, collecting_errors, culprit, error_about
from nnopt.dialects.functions import is_one_model
from nnopt.dialects.stages import Stage, StagePass
from nnopt.dialects.verifier import verify
from nnopt.errors import UsageError
from nnopt.passes.pipelines import optimization_passes
from nnopt.support import plugins
from nnopt.targets.target import Target
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.replacing import editing
from nnopt.transforms.rewrite_pass import RewritePass
from nnopt.transforms.rewriting import Rewrite

_PACKAGES = (transforms, lowering)


@cache
def built_in_passes() -> Mapping[str, type[StagePass]]:
    """Find the built-in passes, in the order of the stages and with each conversion last."""
    for package in _PACKAGES:
        for entry in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(entry.name)
    found = sorted(_imported_passes(), key=lambda kind: (kind.stage, kind.converts, kind.name))
    return {kind.name: kind for kind in found}


def _imported_passes(base: type[StagePass] = StagePass) -> Iterator[type[StagePass]]:
    """Yield the built-in passes that have been imported so far, as those of a level are."""
    for kind in base.__subclasses__():
        if _is_built_in(kind):
            yield kind
        yield from _imported_passes(kind)


def _is_built_in(kind: type) -> bool:
    homes = tuple(f"{package.__name__}." for package in _PACKAGES)
    return "name" in vars(kind) and kind.__module__.startswith(homes)


def known_passes() -> Mapping[str, type[ModulePass]]:
    return {**built_in_passes(), **_outside_passes()}


def _outside_passes() -> Mapping[str, type[ModulePass]]:
    registry = plugins.registry()
    outside = _passes_of_plugins(registry.modules) | registry.passes
    if taken := sorted(name for name in outside if name in built_in_passes()):
        raise UsageError(f"a plugin defines the pass '{taken[0]}', but that name is built in")
    return outside


def _passes_of_plugins(modules: Sequence[ModuleType]) -> dict[str, type[ModulePass]]:
    """A plugin that is edited and loaded again replaces its own passes, and no others."""
    found: dict[str, type[ModulePass]] = {}
    homes: dict[str, ModuleType] = {}
    for module in modules:
        for kind in _passes_in(module):
            home = homes.get(kind.name)
            is_reload = home is not module and (home or module).__file__ == module.__file__
            if found.get(kind.name, kind) is not kind and not is_reload:
                files = " and ".join(dict.fromkeys(str(x and x.__file__) for x in (home, module)))
                raise UsageError(f"the pass '{kind.name}' is defined twice, in {files}")
            found[kind.name], homes[kind.name] = kind, module
    return found


def _passes_in(module: ModuleType) -> list[type[ModulePass]]:
    """A package also offers the passes of its own modules that it imports."""
    kinds = (x for x in vars(module).values() if isinstance(x, type) and issubclass(x, ModulePass))
    own = (x for x in kinds if f"{x.__module__}.".startswith(f"{module.__name__}."))
    return [kind for kind in own if "name" in vars(kind)]


def find_pass(name: str) -> type[ModulePass]:
    at_hand = {**{kind.name: kind for kind in _imported_passes()}, **_outside_passes()}
    known = at_hand if name in at_hand else known_passes()
    if name not in known:
        near = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean '{near[0]}'?" if near else f"the passes are {', '.join(known)}."
        advice = "If a plugin defines it, load that with --plugin"
        raise UsageError(f"unknown pass '{name}'; {hint} {advice}")
    return _concrete(known[name])


def summary(kind: type[ModulePass]) -> str:
    line = inspect.cleandoc(vars(kind).get("__doc__") or "").partition("\n")[0]
    return "" if line.startswith(f"{kind.__name__}(") else line  # A dataclass makes that one up.


def level_passes(target: Target, level: int) -> list[str]:
    """Name the passes of a level, with those that plugins have inserted beside them."""
    names = [step.name for step in optimization_passes(target, level)]
    for insertion in plugins.registry().insertions.values():
        if level in insertion.levels and insertion.neighbour in names:
            names.insert(names.index(insertion.neighbour) + insertion.after, insertion.name)
    return names


def _concrete(kind: type[ModulePass]) -> type[ModulePass]:
    if missing := sorted(kind.__abstractmethods__):
        raise UsageError(f"the pass {kind.__name__} needs a method called {missing[0]}")
    return kind


def as_step(given: object) -> StagePass:
    """Make a pipeline's step of a pass, a class of passes or a rewrite."""
    if isinstance(given, Rewrite):
        given = type("Pass", (RewritePass,), {"name": given.name, "rewrites": (given,)})
    if isinstance(given, type) and issubclass(given, ModulePass):
        given = _concrete(given)()
    if not isinstance(given, ModulePass):
        raise UsageError(f"a pass is a name, a ModulePass or a rewrite, not {given!r}")
    name = getattr(given, "name", type(given).__name__)
    if isinstance(given, StagePass) and _is_built_in(type(given)):
        return given
    if isinstance(given, _OutsidePass):
        return given
    return _OutsidePass.around(given, name, getattr(given, "stage", Stage.NN))


def is_instance(step: StagePass, kind: type) -> bool:
    """Test the class of a built-in pass, or of the user's pass that a step runs."""
    return isinstance(step.inner if isinstance(step, _OutsidePass) else step, kind)


def fits_any_stage(step: StagePass) -> TypeGuard[_OutsidePass]:
    """A plain xDSL pass names no stage, and works on whatever the pass before it leaves."""
    return isinstance(step, _OutsidePass) and not hasattr(step.inner, "stage")


@dataclass(frozen=True)
class _OutsidePass(StagePass):
    """A user's pass. What it leaves is verified, and what goes wrong is put down to it."""

    inner: ModulePass

    @staticmethod
    def around(inner: ModulePass, name: str, stage: Stage) -> _OutsidePass:
        kind: type[_OutsidePass] = type("Pass", (_OutsidePass,), {"stage": stage, "name": name})
        return kind(inner)

    def at(self, stage: Stage) -> _OutsidePass:
        return self if stage == self.stage else self.around(self.inner, self.name, stage)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        is_plain = self.stage == Stage.NN and not isinstance(self.inner, GraphPass)
        try:
            with ExitStack() as around:
                if is_plain and is_one_model(op):
                    around.enter_context(noting_removals(op, self.name))
                around.enter_context(collecting_errors())
                if is_plain:
                    around.enter_context(editing())
                self.inner.apply(ctx, op)
        except DiagnosticError:
            raise
        except Exception as error:
            message = f"the pass '{self.name}' failed: {plugins.explain(error)}"
            if isinstance(error, UsageError):
                raise UsageError(message) from error
            raise error_about(culprit(error), message) from error
        try:
            verify(op)
        except DiagnosticError as error:
            lead = f"the pass '{self.name}' left invalid IR: "
            errors = (replace(x, message=lead + x.message) for x in error.diagnostics)
            raise DiagnosticError(*errors) from error

    def spec(self, *, include_default: bool = False) -> ArgSpec:
        named = hasattr(self.inner, "name")
        return self.inner.spec(include_default=include_default) if named else ArgSpec(self.name, {})
