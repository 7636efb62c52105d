"""Proves that a scheduled kernel may write its result over an operand that it is still reading.

Both proofs go by index expressions alone, and know no layer by name. `runs_in_place` is symbolic,
and holds for any sizes and any number of threads. `trailing_overlap` works out when each element of
the operand is last read and each element of the result is first written. From those two tables it
finds how far ahead the result must start, so that its stores land only on what has been read.

The times follow the emitter for CPUs. Plain loops count upwards, and the statements of a block run
in order, but a value may be loaded as late as its last use. The points of a register tile, and the
iterations that threads share, run in no known order.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import I64, Array
from nnopt.dialects.index import Index
from nnopt.dialects.index.evaluation import on_grid
from nnopt.dialects.index.ranges import strided
from nnopt.dialects.loop import Axis, AxisKind

MAX_POINTS = 1 << 23
"""A kernel whose accesses have more instances than this would take too long to trace."""

_ASCENDING = (AxisKind.PLAIN, AxisKind.ORDERED, AxisKind.SLIDE)
"""A sliding window loads its cells early, which does no harm."""

_NEVER = 1 << 62


class Overlap(NamedTuple):
    """The result may start `lead` bytes before the operand, plus any multiple of `period`."""

    lead: int
    period: int


def runs_in_place(kernel: loop.KernelOp, operands: Sequence[SSAValue]) -> bool:
    """Whether each element is stored once, and read only by the iteration that stores it.

    `operands` are the kernel's arguments that stand for the buffer to be overwritten.
    """
    result = kernel.args[-1]
    loads, uses = _loads_of(operands), [use.operation for use in result.uses]
    if not loads or len(uses) != 1 or not isinstance(store := uses[0], loop.StoreOp):
        return False
    size = loop.buffer_type(result).dtype.itemsize
    for load in loads:
        if load.parent is not store.parent or load.lookups or load.is_padded:
            return False
        if load.offset != store.offset or loop.buffer_type(load.buffer).dtype.itemsize != size:
            return False
    is_last = store.next_op is None  # Otherwise a load might be put off until after it.
    return is_last and not store.lookups and _stores_once(store, kernel.extents)


def _loads_of(operands: Sequence[SSAValue]) -> list[loop.LoadOp]:
    """Gives none if anything else touches the operands, such as a store or a transfer."""
    users = [use.operation for x in operands for use in x.uses]
    if not all(isinstance(op, loop.LoadOp | loop.PrefetchOp) for op in users):
        return []
    return [op for op in users if isinstance(op, loop.LoadOp)]


def _axes_around(op: Operation) -> dict[str, Axis]:
    nests = [x for x in loop.ancestors(op) if isinstance(x, loop.LoopOp)]
    return {axis.name: axis for nest in reversed(nests) for axis in nest.axes.data}


def _stores_once(store: loop.StoreOp, extents: Mapping[str, Index]) -> bool:
    """Whether the store's position determines the value of every axis around it."""
    axes = _axes_around(store).values()
    if any(x.kind == AxisKind.UNROLL and not isinstance(x.extent, int) for x in axes):
        return False  # A short tile may run a full one's code, and repeat its first point.
    counts = {x.name: index.bounds(x.extent, extents).high for x in axes}
    known: set[str] = {name for name, count in counts.items() if count <= 1}
    for position in (*store.indices, index.rejoin_within(store.offset, extents)):
        steps = affine[1] if (affine := strided(position)) else {}
        covered = 0.0
        for name in sorted(steps.keys() - known, key=lambda name: abs(steps[name])):
            if abs(steps[name]) <= covered:
                break
            covered += abs(steps[name]) * (counts[name] - 1)
        else:
            known |= steps.keys()
    return known == counts.keys()


def trailing_overlap(
    kernel: loop.KernelOp, operands: Sequence[SSAValue], alignment: int
) -> Overlap | None:
    """Finds the closest that the result may start to the operand, if they can overlap at all.

    Where the channels are the outermost loop, only a shift by whole pixels is safe. So the size of
    each of the result's rows is tried as the period.
    """
    result, loads = kernel.args[-1], _loads_of(operands)
    users = [use.operation for use in result.uses]
    stores = [op for op in users if isinstance(op, loop.StoreOp)]
    if not loads or not stores or kernel.is_tiled:
        return None
    clock = _Clock(kernel)
    if sum(map(clock.instances, [*loads, *stores])) > MAX_POINTS or clock.ticks >= _NEVER:
        return None
    written, read = loop.buffer_type(result), loop.buffer_type(operands[0])
    unit = math.gcd(written.dtype.itemsize, read.dtype.itemsize)
    first_write = np.full(index.static_size(written.size), _NEVER, I64)
    last_read = np.full(index.static_size(read.size), -1, I64)
    for store in stores:
        np.minimum.at(first_write, *clock.trace(store))
    for load in loads:
        np.maximum.at(last_read, *clock.trace(load))
    first_write = first_write.repeat(written.dtype.itemsize // unit)
    last_read = last_read.repeat(read.dtype.itemsize // unit)
    rows = (index.static_size(x) for x in index.row_major_strides(written.shape))
    periods = {math.lcm(alignment, row * written.dtype.itemsize) for row in (1, *rows) if row}
    found = (Overlap(unit * _lead(first_write, last_read, x // unit), x) for x in sorted(periods))
    return min((x for x in found if x.lead < unit * first_write.size), key=sum, default=None)


def _lead(first_write: Array, last_read: Array, period: int) -> int:
    """Finds the least multiple of the period that is a safe shift, as all the larger ones are."""
    if period >= first_write.size:
        return period
    lines = -(-max(first_write.size, last_read.size) // period)
    padded = np.full(lines * period, -1, I64)
    padded[: last_read.size] = last_read
    # Each element now also answers for those that a larger shift would put in its place.
    busy_until = np.maximum.accumulate(padded.reshape(lines, period)).reshape(-1)

    def is_safe(shift: int) -> bool:
        overlapping = first_write[shift:]
        return bool((overlapping > busy_until[: overlapping.size]).all())

    return period * bisect.bisect_left(range(0, first_write.size, period), True, key=is_safe)


class _Clock:
    """Gives each instance of a store its earliest time, and each of a load its latest.

    A time is a sum over the loops that run in order, each with a stride of its own.
    """

    def __init__(self, kernel: loop.KernelOp) -> None:
        extents = kernel.extents
        self._counts = {x: max(index.bounds(n, extents).high, 0) for x, n in extents.items()}
        self._strides: dict[str, int] = {}
        self._starts: dict[Operation, int] = {}
        """A statement begins this long after its block does."""
        self._ends: dict[Operation, int] = {}
        self.ticks = self._time_block(kernel.body.block)

    def _time_block(self, block: Block) -> int:
        now = 0
        for op in block.ops:
            self._starts[op] = now
            now += self._time_loop(op) if isinstance(op, loop.ForOp) else 1
            self._ends[op] = now - 1
        for op in reversed(block.ops):
            for use in (use for result in op.results for use in result.uses):
                user = block.find_ancestor_op_in_block(use.operation) or op
                self._ends[op] = max(self._ends[op], self._ends[user])
        return max(now, 1)

    def _time_loop(self, nest: loop.ForOp) -> int:
        serial, ticks = list[str](), 1
        for axis in nest.axes.data:
            if axis.kind in _ASCENDING:
                serial.append(axis.name)
            # A tile of fixed size runs side by side. One whose size varies may become a loop.
            elif not (axis.in_registers and isinstance(axis.extent, int)):
                break
        else:
            ticks = self._time_block(nest.body.block)
        for name in reversed(serial):
            self._strides[name] = ticks
            ticks *= int(min(max(self._counts[name], 1), _NEVER))
        return ticks

    def _moving(self, op: loop.AccessOp) -> list[Axis]:
        """Lists the axes that an access depends on, and those that their extents depend on."""
        axes, names = _axes_around(op), set(index.variables(*op.indices))
        for axis in reversed(axes.values()):
            if axis.name in names:
                names |= index.variables(axis.extent)
        return [axis for axis in axes.values() if axis.name in names]

    def instances(self, op: loop.AccessOp) -> float:
        axes, shape = self._moving(op), loop.buffer_type(op.buffer).shape
        if op.lookups or index.symbols(*op.indices, *shape, *(x.extent for x in axes)):
            return math.inf
        return math.prod(self._counts[axis.name] for axis in axes)

    def trace(self, op: loop.AccessOp) -> tuple[Array, Array]:
        """Gives the offset and the time of each instance that touches the buffer."""
        axes = self._moving(op)
        grid = {axis.name: int(self._counts[axis.name]) for axis in axes}
        is_load = isinstance(op, loop.LoadOp)
        time: Index = sum(self._delays(op, is_load))
        for name in _axes_around(op).keys() & self._strides.keys():
            last = max(int(self._counts[name]) - 1, 0) if is_load else 0
            time += self._strides[name] * (index.variable(name) if name in grid else last)
        runs = np.ones(tuple(grid.values()), bool)
        limits = [(index.variable(axis.name), axis.extent) for axis in axes]
        for position, size in (
            *limits,
            *zip(op.indices, loop.buffer_type(op.buffer).shape, strict=True),
        ):
            values = on_grid(position, grid, {})
            runs &= (values >= 0) & (values < on_grid(size, grid, {}))
        offsets, times = (
            np.broadcast_to(on_grid(x, grid, {}), runs.shape) for x in (op.offset, time)
        )
        return offsets[runs], times[runs]

    def _delays(self, op: Operation, is_load: bool) -> Iterator[int]:
        """Yields the time within each block. A load may wait in the innermost that is timed."""
        timed = [x for x in (op, *loop.ancestors(op)) if x in self._starts]
        may_wait = is_load and not isinstance(timed[0], loop.ForOp)
        yield (self._ends if may_wait else self._starts)[timed[0]]
        yield from map(self._starts.__getitem__, timed[1:])
