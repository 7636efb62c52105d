"""Watching the passes run: the IR after each, its time, and what it changed."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from nnopt.dialects.stages import StagePass

_MARKS = {
    "loop.kernel": (("schedule", "pending schedule"), ("scheduled", "scheduled kernel")),
    "loop.alloc": (("offset", "placed buffer"),),
}

_MOST_CHANGES = 6
"""Kinds of op on one line of the summary."""


@dataclass
class PassLog:
    """An observer of a pipeline. Each record has `name`, `seconds`, `ops` and `changes`."""

    records: list[dict[str, Any]] = field(default_factory=list)

    @contextmanager
    def __call__(self, step: StagePass, module: ModuleOp) -> Iterator[None]:
        before, started = _census(module), time.perf_counter()
        yield
        seconds, after = time.perf_counter() - started, _census(module)
        changes = {kind: after[kind] - before[kind] for kind in sorted({*before, *after})}
        self.records.append(
            {
                "name": step.name,
                "seconds": seconds,
                "ops": sum(1 for _ in module.walk()) - 1,
                "changes": {kind: count for kind, count in changes.items() if count},
            }
        )

    def times(self) -> str:
        total = sum(record["seconds"] for record in self.records)
        rows = [*((x["name"], x["seconds"]) for x in self.records), ("total", total)]
        lines = (f"{name:<20}{s:9.3f}{100 * s / (total or 1):6.0f}%" for name, s in rows)
        return "\n".join([f"{'pass':<20}{'seconds':>9}{'share':>7}", *lines])

    def summary(self) -> str:
        lines = (f"{x['name']:<20}{x['ops']:7,}  {_changes(x['changes'])}" for x in self.records)
        return "\n".join([f"{'pass':<20}{'ops':>7}  changes", *lines])


def _census(module: ModuleOp) -> Counter[str]:
    """The ops by name. Schedules and the memory plan add no ops, so what they mark counts too."""
    census: Counter[str] = Counter()
    for op in module.walk():
        census[op.name] += 1
        census.update(label for key, label in _MARKS.get(op.name, ()) if key in op.properties)
    return census


def _changes(changes: dict[str, int]) -> str:
    largest = sorted(changes, key=lambda kind: -abs(changes[kind]))
    shown = [f"{changes[kind]:+,} {kind}" for kind in largest[:_MOST_CHANGES]]
    if len(largest) > _MOST_CHANGES:
        shown.append(f"and {len(largest) - _MOST_CHANGES} more kinds")
    return ", ".join(shown) or "no op added or removed"


@dataclass
class IrPrinter:
    """An observer that prints the IR after the passes of these names, or after all."""

    stream: TextIO
    names: Collection[str] | None
    printed: set[str] = field(default_factory=set)

    @contextmanager
    def __call__(self, step: StagePass, module: ModuleOp) -> Iterator[None]:
        yield
        if self.names is None or step.name in self.names:
            from nnopt.dialects import storage

            self.printed.add(step.name)
            over_progress = "\r\x1b[K" if self.stream.isatty() else ""
            self.stream.write(f"{over_progress}// ----- IR after {step.name} -----\n")
            self.stream.write(storage.to_text(module))
