"""Watching the passes run: the IR after each, its time, and what it changed."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TextIO

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import storage
from nnopt.dialects.stages import StagePass
from nnopt.support.progress import Progress

Observer = Callable[[StagePass, ModuleOp], AbstractContextManager[object]]
"""Its context is entered before each pass runs on the module, and left after."""

_MARKS = {
    "loop.kernel": (("schedule", "pending schedule"), ("scheduled", "scheduled kernel")),
    "loop.alloc": (("offset", "placed buffer"),),
}

_MOST_CHANGES = 6
"""A line of the summary shows this many kinds of op."""


def announcing(progress: Progress) -> Observer:
    @contextmanager
    def announce(step: StagePass, module: ModuleOp) -> Iterator[None]:
        progress(step.name)
        yield

    return announce


@contextmanager
def timing(name: str, observers: Sequence[Observer]) -> Iterator[None]:
    """Let `--time-passes` show a step that is not a pass, such as importing."""
    log = next((x for x in observers if isinstance(x, PassLog)), PassLog())
    at, started, watched = len(log.durations), time.perf_counter(), log.watched_seconds
    yield
    own = time.perf_counter() - started - (log.watched_seconds - watched)
    log.durations.insert(at, (name, own))


@dataclass
class PassLog:
    """An observer of a pipeline. Each record has `name`, `seconds`, `ops` and `changes`."""

    records: list[dict[str, Any]] = field(default_factory=list)
    durations: list[tuple[str, float]] = field(default_factory=list)
    """The seconds of each pass, and of the steps around the passes."""
    watched_seconds: float = 0
    """The time spent in passes and in counting their ops."""

    @contextmanager
    def __call__(self, step: StagePass, module: ModuleOp) -> Iterator[None]:
        entered = time.perf_counter()
        before, started = _op_counts(module), time.perf_counter()
        yield
        seconds, after = time.perf_counter() - started, _op_counts(module)
        changes = {kind: after[kind] - before[kind] for kind in sorted({*before, *after})}
        self.records.append(
            {
                "name": step.name,
                "seconds": seconds,
                "ops": sum(1 for _ in module.walk()) - 1,
                "changes": {kind: count for kind, count in changes.items() if count},
            }
        )
        self.durations.append((step.name, seconds))
        self.watched_seconds += time.perf_counter() - entered

    def times(self) -> str:
        total = sum(seconds for _, seconds in self.durations)
        rows = [*self.durations, ("total", total)]
        lines = (f"{name:<20}{s:9.3f}{100 * s / (total or 1):6.0f}%" for name, s in rows)
        return "\n".join([f"{'pass':<20}{'seconds':>9}{'share':>7}", *lines])

    def summary(self) -> str:
        lines = (f"{x['name']:<20}{x['ops']:7,}  {_changes(x['changes'])}" for x in self.records)
        return "\n".join([f"{'pass':<20}{'ops':>7}  changes", *lines])


def _op_counts(module: ModuleOp) -> Counter[str]:
    """Count ops by name. Schedules and the memory plan add no ops, so their marks count too."""
    counts: Counter[str] = Counter()
    for op in module.walk():
        counts[op.name] += 1
        counts.update(label for key, label in _MARKS.get(op.name, ()) if key in op.properties)
    return counts


def _changes(changes: dict[str, int]) -> str:
    largest = sorted(changes, key=lambda kind: -abs(changes[kind]))
    shown = [f"{changes[kind]:+,} {kind}" for kind in largest[:_MOST_CHANGES]]
    if len(largest) > _MOST_CHANGES:
        shown.append(f"and {len(largest) - _MOST_CHANGES} more kinds")
    return ", ".join(shown) or "no op added or removed"


@dataclass
class IrPrinter:
    """Prints the IR after the passes of these names, or after all."""

    stream: TextIO
    names: Collection[str] | None
    generic: bool = False
    printed: set[str] = field(default_factory=set)

    @contextmanager
    def __call__(self, step: StagePass, module: ModuleOp) -> Iterator[None]:
        yield
        if self.names is None or step.name in self.names:
            self.printed.add(step.name)
            over_progress = "\r\x1b[K" if self.stream.isatty() else ""
            self.stream.write(f"{over_progress}// ----- IR after {step.name} -----\n")
            self.stream.write(storage.to_text(module, self.generic))
