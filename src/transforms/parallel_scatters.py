"""Scatters that a GPU's threads can share, with no atomics, so that results repeat exactly.

`nn.scatter` takes its updates in order, which leaves threads only the elements of one row. If the
updates commute, each simply gets its own. Otherwise they are sorted by position, each run of equal
positions is combined, and all its members write that one result.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BY_NAME, U64
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    equal,
    iota,
    located,
    maximum,
    minimum,
    rebuild,
    size_value,
    where,
)
from nnopt.dialects.nn.control_builder import repeat
from nnopt.dialects.nn.decompositions.addressing import accumulated, checked
from nnopt.dialects.nn.decompositions.sorting import DIGIT_BITS, sorted_order
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.parallel_scans import COMBINERS, digits_below, running_in_runs
from nnopt.transforms.rewriting import apply_rewrites, rewrite

FEW_UPDATES = 512
"""A thread takes this many in the time of the launches that would sort them."""

WIDE_ROW = 1024
"""With a thread for each element of such a row, the passes of a sort would take longer."""


@dataclass(frozen=True)
class ParallelScattersPass(GraphPass):
    """Give a GPU's threads the updates of each scatter, after sorting them if they may collide."""

    name = "parallel-scatters"
    suits_export = False

    def transform(self, graph: nn.Graph) -> None:
        for rule in (sort_updates, drop_order):  # A sort has scatters of its own.
            apply_rewrites(graph, [rule], repeat=False)


@rewrite
def drop_order(op: nn.ScatterOp) -> Tensor | None:
    if op.parallel.data or not _commutes(op):
        return None
    return rebuild(op, *op.operands, commutes=True, parallel=True)


@rewrite
def sort_updates(op: nn.ScatterOp) -> Tensor | None:
    x, positions, updates = map(Tensor, op.operands)
    count, combine = positions.size, op.combine.data
    is_wide = index.at_most(WIDE_ROW, index.product(x.shape[1:]))
    if _commutes(op) or is_wide or index.at_most(count, FEW_UPDATES):
        return None
    if combine not in ("replace", *COMBINERS):
        return None
    with located(op.location):
        if isinstance(count, int):
            return _sorted_scatter(x, positions, updates, combine)
        # Unlike a branch, a loop of one iteration or none is decided without asking the device.
        many = index.minimum(1, count // (FEW_UPDATES + 1))
        (x,) = repeat(many, [x], lambda _, x: [_sorted_scatter(x, positions, updates, combine)])
        return repeat(1 - many, [x], lambda _, x: [rebuild(op, x, positions, updates)])[0]


def _commutes(op: nn.ScatterOp) -> bool:
    source = nn.behind_reshapes(op.positions).owner
    if isinstance(source, nn.ConstantOp):
        places, rows = source.value.data.array, op.type.shape[0]
        if isinstance(rows, int) and rows:
            places = places.astype(np.int64) % rows
        if places.min(initial=0) >= 0 and np.unique(places).size == places.size:
            return True
    return op.commutes.data or isinstance(source, nn.IotaOp)


def _sorted_scatter(x: Tensor, positions: Tensor, updates: Tensor, combine: str) -> Tensor:
    count, rows = positions.size, x.shape[0]
    places = checked(positions.reshape([count]), rows)
    keys = places.cast(BY_NAME["ui32"] if index.at_most(rows, 1 << 32) else U64)
    order = sorted_order(keys.unsqueeze([0]), digits_below(rows, DIGIT_BITS)).squeeze([0])
    places, updates = places.take(order), updates.reshape([count, *x.shape[1:]])

    numbers, end = iota(count), size_value(count - 1)
    goes_on = equal(places, places.take(minimum(numbers + 1, end)))
    last_of_run = accumulated(where(goes_on, end, numbers), "min", 0, exclusive=False, reverse=True)
    if combine == "replace":
        results = updates.take(order.take(last_of_run))
    else:
        # A run starts from the slice that it updates, as the updates would in their order.
        ends_run = equal(last_of_run, numbers)
        starts_run = equal(numbers, 0) | ends_run.take(maximum(numbers - 1, 0))
        terms = updates.take(order)
        first = build(COMBINERS[combine], x.take(places), terms)
        terms = where(starts_run.along(0, x.rank), first, terms)
        results = running_in_runs(terms, combine, places).take(last_of_run)
    return build(nn.ScatterOp, x, places, results, commutes=True)
