"""Finds the launches of a GPU program that leave much work to few threads.

It counts operations in the `gpu` stage. It neither runs the kernels nor asks the rules.
"""

import math
from typing import NamedTuple

from nnopt.dialects import gpux, index, loop

LARGE = 20_000
"""One thread takes about a tenth of a millisecond for this many operations."""


class Load(NamedTuple):
    kernel: str
    threads: int
    operations: int
    """These are of the busiest thread."""


def loads_of(module, sizes=None):
    """Describes each launch at these dynamic sizes. Those that come from data take their hints."""

    def value(size):
        return index.size_hint(index.bind_symbols(size, sizes or {}))

    entries = {entry.name: entry for entry in gpux.KernelEntry.all_in(module)}
    loads = []
    for launch in (op for op in module.walk() if isinstance(op, gpux.LaunchOp)):
        around = (op for op in loop.ancestors(launch) if isinstance(op, loop.RepeatOp))
        if not all(value(op.count.data) for op in around):
            continue
        ids = entries[launch.callee.data].ids
        threads = value(launch.blocks.data) * launch.threads.data
        loads.append(Load(launch.callee.data, threads, _operations(ids.body.block, value)))
    return loads


def serial_kernels(module, sizes=None):
    """Names the large kernels that have fewer threads than a warp."""
    loads = loads_of(module, sizes)
    return sorted({x.kernel for x in loads if 0 < x.threads < gpux.WARP and x.operations >= LARGE})


def _operations(block, value):
    total = 0
    for op in block.ops:
        if isinstance(op, loop.ForOp | loop.ReduceOp):
            first = dict.fromkeys(index.variables(*(axis.extent for axis in op.axes.data)), 0)
            extents = (value(index.substitute(axis.extent, first)) for axis in op.axes.data)
            total += math.prod(max(n, 0) for n in extents) * _operations(op.body.block, value)
        else:
            total += sum(_operations(region.block, value) for region in op.regions) or 1
    return total
