"""Counting a loop nest's operations, to tell whether it is worth sharing among threads."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import Operation

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index

PARALLEL_WORK = 20_000
"""Fewer scalar operations than this take less time than handing them to another thread."""


def work_of(op: Operation, settle: Callable[[Index], Index]) -> Index:
    """Counts scalar operations. `settle` turns the trips of a loop into the number to go by."""
    if not isinstance(op, loop.LoopOp):
        return 1
    trips = settle(op.trips)
    return trips * index.total(work_of(inner, settle) for inner in op.body.block.ops)


def work_at_run_time(nest: loop.LoopOp) -> Index:
    """Counts operations in terms of the dynamic sizes, as if every tile were like the first."""

    def in_first_tile(trips: Index) -> Index:
        first = index.substitute(trips, dict.fromkeys(index.variables(trips), 0))
        is_triangular = any(index.stride_along(trips, name) for name in index.variables(trips))
        return PARALLEL_WORK if is_triangular else first

    return work_of(nest, in_first_tile)
