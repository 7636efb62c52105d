"""Turns a plan for typical sizes into offsets that hold for every value of the symbols.

Of two buffers that live at the same time, the plan says which lies below. Each buffer then starts
at the highest end of those below it. That is a maximum of sums of sizes, and it stays short as long
as most of the sums can be proved smaller than another.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, reduce

from nnopt.dialects import index
from nnopt.dialects.index import Index
from nnopt.lowering.offset_packing import Offsets, Region, rivals_of

MAX_SUMS = 8
"""Longer offsets than a maximum of this many would slow down compilation, and every run."""


def symbolic_offsets(typical: Offsets, sizes: Mapping[Region, Index]) -> dict[Region, Index] | None:
    """Gives None if the expressions grow too long."""
    if (rivals := rivals_of(typical)) is None:
        return None
    at_most = cache(index.at_most)

    def largest(sums: Iterable[Index]) -> list[Index]:
        kept: list[Index] = []
        for candidate in dict.fromkeys(sums):
            if not any(at_most(candidate, other) for other in kept):
                kept = [*(other for other in kept if not at_most(other, candidate)), candidate]
        return kept

    offsets: dict[Region, Index] = {}
    ends: dict[Region, list[Index]] = {}
    for region in sorted(typical, key=typical.__getitem__):
        # A size may be negative in a branch that is not taken.
        starts = largest([0, *(end for x in rivals[region] for end in ends.get(x, ()))])
        if len(starts) > MAX_SUMS:
            return None
        offsets[region] = reduce(index.maximum, starts)
        ends[region] = [start + sizes[region] for start in starts]
    return offsets
