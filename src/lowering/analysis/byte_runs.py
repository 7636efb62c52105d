"""Recognising the sums that can read whole vectors of small integers, with no widening loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nnopt.dialects import index, loop
from nnopt.dialects.dots import I8
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.contractions import OperandLoads, integer_loads

VECTOR_BYTES = 16
LANES = 4
"""A vector holds this many sums."""

UNROLLED_STEPS = 6
"""A run of up to this many vectors needs no loop, and one operand's can stay in registers."""

SHORTEST_RUN = 5
"""Up to four neighbours are a word, which a dot product keeps in one lane."""


@dataclass(frozen=True)
class Run:
    """Says how vectors cover a run of neighbours: some rounds of a loop, and then the rest."""

    length: int
    depth: int
    """A full vector has this many elements."""
    rounds: int
    stride: int
    """A round covers this many elements."""

    @staticmethod
    def of(length: int, loads: OperandLoads) -> Run:
        a, b = (loop.dtype_of(load.result) for load in loads)
        depth = VECTOR_BYTES // (a.itemsize if a == b else 2)  # Mixed types are widened to i16.
        stride = depth * min((4, 3), key=lambda n: n + length // depth % n)  # It has least code.
        rounds = length // stride if length > UNROLLED_STEPS * depth else 0
        return Run(length, depth, rounds, stride)

    def last_steps(self) -> Iterator[tuple[int, int, int]]:
        """Gives each step's start, its lanes, and how many of those the step before has covered.

        The last step moves back to end with the run, so no load needs a mask.
        """
        widths = [n for n in (4, 8, 16) if n <= min(self.depth, self.length)]
        done = self.rounds * self.stride
        while (rest := self.length - done) > 0:
            lanes = next((n for n in widths if n >= rest), widths[-1])
            repeated = max(lanes - rest, 0)
            yield done - repeated, lanes, repeated
            done += lanes


def step_of(access: loop.AccessOp, name: str, extents: index.Extents) -> Index | None:
    """Gives how far an axis moves an access, if it does so evenly and never into the padding."""
    padded = index.variables(*(place.index or 0 for place in access.at.data if place.padded))
    if access.lookups or name in padded:
        return None
    return index.stride_along(index.rejoin_within(access.offset, extents), name)


def run_loads(reduction: loop.ReduceOp, extents: index.Extents) -> OperandLoads | None:
    """Matches a contraction whose last axis goes through a run of neighbours in each operand."""
    if (loads := integer_loads(reduction)) is None or not reduction.names:
        return None
    last = reduction.axes.data[-1]
    is_long = index.bounds(last.extent, extents).high >= SHORTEST_RUN
    return loads if is_long and all(step_of(x, last.name, extents) == 1 for x in loads) else None


def signed_byte_loads(reduction: loop.ReduceOp) -> OperandLoads | None:
    loads = integer_loads(reduction)
    return loads if loads and all(loop.dtype_of(x.result) == I8 for x in loads) else None
