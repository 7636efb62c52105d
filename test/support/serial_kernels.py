"""Finds the launches of a GPU program that leave much work to few threads.

It counts operations in the `gpu` stage. It neither runs the kernels nor asks the rules.
"""

import math
from typing import NamedTuple

from nnopt.abi.gpu import FIRST_BLOCK
from nnopt.dialects import gpux, index, loop

LARGE = 20_000
"""One thread takes about a tenth of a millisecond for this many operations."""


class Load(NamedTuple):
    kernel: str
    threads: int
    """About this many have a fair share of the work."""
    operations: int
    """These are of the first thread."""


def loads_of(module, sizes=None):
    """Describes each launch at these dynamic sizes. Those that come from data take their hints."""
    sizes = {**(sizes or {}), FIRST_BLOCK: 0}

    def value(size, axes):
        at = {name: axes.get(name, 0) for name in index.variables(size)}
        return index.size_hint(index.substitute(index.bind_symbols(size, sizes), at))

    entries = {entry.name: entry for entry in gpux.KernelEntry.all_in(module)}
    loads = []
    for launch in (op for op in module.walk() if isinstance(op, gpux.LaunchOp)):
        around = (op for op in loop.ancestors(launch) if isinstance(op, loop.RepeatOp))
        if not all(value(op.count.data, {}) for op in around):
            continue
        ids, busy = entries[launch.callee.data].ids, launch.threads.data
        first = _operations(ids.body.block, value, {})
        while 4 * _operations(ids.body.block, value, {ids.names[1]: busy - 1}) < first:
            busy //= 2
        loads.append(Load(launch.callee.data, value(launch.blocks.data, {}) * busy, first))
    return loads


def serial_kernels(module, sizes=None):
    """Names the large kernels that keep fewer threads than a warp busy."""
    loads = loads_of(module, sizes)
    return sorted({x.kernel for x in loads if 0 < x.threads < gpux.WARP and x.operations >= LARGE})


def _operations(block, value, axes):
    """Every iteration of a loop counts as its first."""
    total = 0
    for op in block.ops:
        times, inner = 1, axes
        if isinstance(op, gpux.LetOp):
            inner = axes | {
                name: value(x, axes) for name, x in zip(op.names, op.values, strict=True)
            }
        elif isinstance(op, gpux.GuardOp):
            times = value(op.position.data, axes) < value(op.limit.data, axes)
        elif isinstance(op, loop.LoopOp):
            times = math.prod(max(value(axis.extent, axes), 0) for axis in op.axes.data)
        elif isinstance(op, loop.IterateOp):
            times = op.count.data
        if times:
            total += times * (sum(_operations(x.block, value, inner) for x in op.regions) or 1)
    return total
