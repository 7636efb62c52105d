"""A launch plan: what the host does to run a GPU program, as plain data.

Buffers are numbers into one table, which holds the arena's slots, then the weights, then the
heap slots. The arena starts with the inputs and the outputs, and ends with the fault record.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeAlias

from nnopt.abi import RUN_NUMBER
from nnopt.runtime.gpu.sizes import Size


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: Size
    threads: int
    buffers: tuple[int, ...]
    symbols: tuple[str, ...]
    call: int
    """This is its place among the manifest's kernels. One call may take several launches."""
    checked: bool
    also: tuple[int, ...] = ()
    """It does work of these calls too."""
    shared_bytes: int = 0
    """Each block gets this much dynamic shared memory."""

    @property
    def calls(self) -> tuple[int, ...]:
        return (self.call, *self.also)


@dataclass(frozen=True)
class Copy:
    source: int
    destination: int
    size: Size
    row: int | None
    """This counter says which row of the destination is written."""


@dataclass(frozen=True)
class Require:
    zero: Size
    message: str


@dataclass(frozen=True)
class Bind:
    """Read a data-dependent symbol's value from a buffer."""

    buffer: int
    symbol: str
    message: str


@dataclass(frozen=True)
class Assign:
    """Give symbols new values, all at once."""

    symbols: tuple[str, ...]
    values: tuple[Size, ...]


@dataclass(frozen=True)
class Reserve:
    """Make a heap slot large enough."""

    buffer: int
    size: Size
    keeps_contents: bool = False


@dataclass(frozen=True)
class Publish:
    """Let a buffer stand for an output whose size came from data."""

    buffer: int
    output: int


@dataclass(frozen=True)
class If:
    flag: int
    body: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class While:
    flag: int
    body: tuple[Step, ...]


@dataclass(frozen=True)
class Repeat:
    counter: int
    count: Size
    body: tuple[Step, ...]


Step: TypeAlias = Launch | Copy | Require | Bind | Assign | Reserve | Publish | If | While | Repeat


@dataclass(frozen=True)
class Plan:
    conditions: tuple[Require, ...]
    """The inputs' shapes must satisfy these before any size means anything."""
    arena: tuple[Size, ...]
    weights: tuple[int, ...]
    """Like `arena`, this holds the bytes of each buffer."""
    heap_slots: int
    output_shapes: tuple[tuple[Size, ...], ...]
    steps: tuple[Step, ...]

    @property
    def fault_record(self) -> int:
        return len(self.arena) - 1

    @property
    def launches(self) -> list[Launch]:
        return [step for step in _walk(self.steps) if isinstance(step, Launch)]

    @property
    def is_repeatable(self) -> bool:
        """Tell whether the inputs' shapes alone decide the launches and their arguments."""
        steered = any(isinstance(step, If | While | Bind | Assign) for step in _walk(self.steps))
        return not steered and all(RUN_NUMBER not in launch.symbols for launch in self.launches)


def _walk(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, If | While | Repeat):
            yield from _walk(step.body)
        if isinstance(step, If):
            yield from _walk(step.otherwise)


_KINDS = {kind.__name__: kind for kind in (Plan, *Step.__args__)}


def encode_plan(value: Any) -> Any:
    """Steps are of several kinds, so each is stored as `{kind: [its fields in order]}`."""
    if is_dataclass(value):
        return {type(value).__name__: [encode_plan(getattr(value, x.name)) for x in fields(value)]}
    return list(map(encode_plan, value)) if isinstance(value, tuple) else value


def decode_plan(data: Any) -> Any:
    if isinstance(data, dict):
        ((kind, values),) = data.items()
        return _KINDS[kind](*decode_plan(values))
    return tuple(map(decode_plan, data)) if isinstance(data, list) else data
