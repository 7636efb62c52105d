"""The size hints that a kernel is scheduled for, which keep it fast far above the typical sizes.

A schedule for many rows also suits one row, as its short last tile has code of its own. One for a
single row would read all the weights again for each further row. So small hints are raised.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager

from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.contractions import decoded_loads, operand_loads, sole_contraction

AMPLE_ON_CPU = 48
"""These rows fill several register tiles, so that a panel of weights is reused from the cache."""

AMPLE_ON_GPU = 512


def ample_hints(
    kernel: loop.KernelOp, machine: loop.Machine | loop.GpuMachine
) -> AbstractContextManager[None]:
    """Puts the hints for planning a kernel in force."""
    least = AMPLE_ON_GPU if isinstance(machine, loop.GpuMachine) else AMPLE_ON_CPU
    hints = dict(index.hints_in_force())
    for size in _tiled_sizes(kernel) if hints else ():
        with index.using_hints(hints):
            hints = index.hints_reaching(size, least)
    return index.using_hints(hints)


def _tiled_sizes(kernel: loop.KernelOp) -> Iterator[Index]:
    """Yields the rows and the columns of each contraction, and the last axis of each loop."""
    for nest in kernel.loops():
        if not index.symbols(*(axis.extent for axis in nest.axes.data)):
            continue
        reduction = sole_contraction(nest) if isinstance(nest, loop.ForOp) else None
        loads = reduction and (operand_loads(reduction) or decoded_loads(reduction))
        for load in loads or ():
            used = index.variables(*load.indices)
            yield index.product(axis.extent for axis in nest.axes.data if axis.name not in used)
        yield nest.axes.data[-1].extent
