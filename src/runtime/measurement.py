"""The measurements of one run on any target: the time and the count of each kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class HardwareCounter:
    name: str
    """This is the name that a user would look up, such as "time-stamp counter" or "rdinstret"."""
    unit: Literal["cycles", "instructions"]


@dataclass(frozen=True)
class Measurement:
    """Each sequence has an entry for each of the manifest's kernels, summed over its calls.

    What the target cannot measure is None, and never zero.
    """

    seconds: Sequence[float] | None = None
    counts: Sequence[int] | None = None
    counter: HardwareCounter | None = None
    """This counter gave the `counts`."""
    clock: str | None = None
    """This clock gave the `seconds`, as in "CUDA events"."""
    calls: Sequence[int] | None = None
    """This says how often each kernel ran. None stands for once each."""
    total_seconds: float | None = None
    """This is the time of the whole run, read apart from the kernels' own times.

    On a GPU it is their sum, as timing each launch leaves the device idle between them.
    """
    total_count: int | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The values that the dimension symbols had."""
