"""One recording that follows the sizes of the inputs from call to call.

A KV cache gives each token new shapes, so a recording for fixed shapes would never be replayed.
But few launches depend on the size that changed, and only those are replaced.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain

from nnopt.runtime.gpu.device import Command, Recording, Replay
from nnopt.runtime.gpu.plan import Copy, Launch, Require, Step
from nnopt.runtime.gpu.sizes import symbols_of

STEADY_RUNS = 2
"""Recording takes as long as a few runs, so it waits until so many had the same kernels."""


def is_resizable(steps: Sequence[Step]) -> bool:
    return all(isinstance(step, Launch | Copy | Require) for step in steps)


class ResizableRun:
    """The commands of steps that run once each, in order. They hold the buffers' addresses."""

    def __init__(
        self,
        first: Sequence[Command],
        steps: Sequence[Step],
        record: Callable[[Sequence[Command]], Recording],
    ) -> None:
        """`first` comes before the steps."""
        self._first, self._steps, self._record = first, steps, record
        self._users: dict[str, list[int]] = defaultdict(list)
        for number, step in enumerate(steps):
            for symbol in _symbols_used(step):
                self._users[symbol].append(number)
        self._commands: list[list[Command]] = [[] for _ in steps]
        self._symbols: Mapping[str, int] | None = None
        self._recording: Recording | None = None
        self._steady_runs = 0

    @property
    def commands(self) -> list[Command]:
        return [*self._first, *chain.from_iterable(self._commands)]

    def resize(self, symbols: Mapping[str, int], prepare: Callable[[Step], list[Command]]) -> None:
        """Take on these sizes, for which `prepare` gives a step's commands."""
        before, self._symbols = self._symbols, None  # If this fails, the next call starts afresh.
        fresh = {n: prepare(self._steps[n]) for n in self._stale(before, symbols)}
        if before is None or not all(self._can_replace(*item) for item in fresh.items()):
            self._steady_runs, self._recording = 0, None
        if self._recording is not None:
            starts = [*accumulate(map(len, self._commands), initial=len(self._first))]
            for number, launches in fresh.items():
                for position, launch in enumerate(launches, starts[number]):
                    self._recording.replace(position, launch)
        for number, commands in fresh.items():
            self._commands[number] = commands
        self._symbols = dict(symbols)

    def queue(self) -> None:
        if self._steady_runs == STEADY_RUNS:
            self._recording = self._record(self.commands)
        self._steady_runs += 1
        (self._recording or Replay(self.commands))()

    def _stale(self, before: Mapping[str, int] | None, now: Mapping[str, int]) -> Sequence[int]:
        if before is None:
            return range(len(self._steps))
        changed = (x for x in self._users if before.get(x) != now.get(x))
        return sorted({number for symbol in changed for number in self._users[symbol]})

    def _can_replace(self, number: int, commands: Sequence[Command]) -> bool:
        is_launch = isinstance(self._steps[number], Launch)
        return len(commands) == len(self._commands[number]) and (is_launch or not commands)


def _symbols_used(step: Step) -> set[str]:
    match step:
        case Launch():
            return {*step.symbols, *symbols_of(step.blocks)}
        case Copy():
            return {*symbols_of(step.size)}
    assert isinstance(step, Require)
    return {*symbols_of(step.zero)}
