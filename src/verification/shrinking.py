"""Finding the first op that goes wrong, and the fewest ops that still show it.

Making every tensor an output finds most faults in one try. But it stops rewrites and chains and
changes the memory plan, which hides some. Those are found by bisecting on how much of the model
is kept, which exposes only what is live at the cut. Each candidate is run, never assumed to fail.
"""

from __future__ import annotations

import bisect
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Block, Operation

from nnopt.dialects import nn
from nnopt.verification.cases import Case, Cut, Recording, exposed
from nnopt.verification.expectation import Difference, first_of

Check = Callable[[Case], list[Difference]]

MAX_REMOVALS = 24
"""Attempts to drop ops from a case that already fails. Each costs a compilation."""


@dataclass(frozen=True)
class Finding:
    case: Case
    """The smallest case that was seen to fail."""
    culprit: Operation | None
    """The op or group of the whole model whose result is the first to be wrong."""
    difference: Difference


def shrink(case: Case, check: Check) -> Finding | None:
    """Finds the smallest failing part of a case, or None if not even the whole fails."""
    return _Shrinker(case, check).run()


class _Shrinker:
    def __init__(self, case: Case, check: Check) -> None:
        self._case, self._check, self._recording = case, check, Recording.of(case)
        self._tried: dict[tuple[Operation, ...], Finding | None] = {}

    def run(self) -> Finding | None:
        seen = self._try(exposed(self._case))
        suspect = seen.culprit if seen else None
        small = self._in_block(self._case.graph.block, suspect)
        if small is None:
            whole = self._check(self._case)
            return Finding(self._case, suspect, whole[0]) if whole else None
        return small

    def _in_block(self, block: Block, suspect: Operation | None) -> Finding | None:
        ops = self._recording.steps(block)
        found = None
        if suspect in ops:
            found = self._ending_with(ops[: ops.index(suspect) + 1])
            found = found and replace(found, culprit=suspect)
        if found is None and ops and self._fails(ops):
            ends = range(1, len(ops))
            end = 1 + bisect.bisect_left(ends, True, key=lambda n: bool(self._fails(ops[:n])))
            found = self._ending_with(ops[:end])
        if found is None or not isinstance(found.culprit, nn.ControlOp):
            return found
        inner = (self._in_block(region.block, None) for region in found.culprit.regions)
        return next(filter(None, inner), found)

    def _ending_with(self, ops: Sequence[Operation]) -> Finding | None:
        """Keeps the last op, and as few of the ops before it as still fail."""
        length = 1
        while not self._fails(ops[-length:]):
            if length >= len(ops):
                return None
            length *= 2
        kept, limit = list(ops[-length:]), len(self._tried) + MAX_REMOVALS
        while length := length // 2:
            start = 0
            while start < len(kept) - 1 and len(self._tried) < limit:
                fewer = [*kept[:start], *kept[min(start + length, len(kept) - 1) :]]
                kept, start = (fewer, start) if self._fails(fewer) else (kept, start + length)
        return self._fails(kept)

    def _fails(self, ops: Sequence[Operation]) -> Finding | None:
        if (key := tuple(ops)) not in self._tried:
            self._tried[key] = self._try(self._recording.cut(ops))
        return self._tried[key]

    def _try(self, cut: Cut) -> Finding | None:
        gc.collect(1)  # The last attempt's IR is full of cycles, and holds packed weights.
        try:
            differences = self._check(cut.case) if cut.origins else []
        except Exception:  # A faulty pass may do anything with a graph that it did not expect.
            return None
        if not differences:
            return None
        first = first_of(differences, cut.origins)
        last = None if cut.case.stepwise else list(cut.origins.values())[-1]
        origin = cut.origins.get(first.output, last)
        return Finding(cut.case, origin.op if origin else None, first)
