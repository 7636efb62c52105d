"""The cycles of a loop nest: with its vectors along some axis, or as its schedule has left it.

These count instructions and idle lanes, and know nothing of caches. That serves to rank the ways to
vectorize one nest, which all move the same data, and to tell whether it is worth the threads.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Block, Operation

from nnopt.costs import prices
from nnopt.costs.lanes import Movement
from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.primitives import TRANSCENDENTALS

DYNAMIC_REDUCTION = 64
"""A reduction of dynamic length counts as at least this long, whatever its hint is.

To gather across a long one loses far more than to run the lanes along a short one.
"""

TICKS = round(1 / prices.SCALAR)
"""Index expressions are integers, so a cycle is cut into this many ticks."""

BOARD_PARALLEL_TICKS = prices.BOARD_HANDOFF * TICKS
PARALLEL_TICKS = prices.HANDOFF * TICKS

AxesOf = Callable[[Operation | Block], frozenset[str]]
"""Gives the loop axes that an op depends on."""


@dataclass(frozen=True)
class VectorAxis:
    """Neighbouring axes of one loop that would be merged, and run across the lanes."""

    names: tuple[str, ...]
    lanes: int


@dataclass(frozen=True)
class NestCost:
    nest: loop.LoopOp
    axes_of: AxesOf
    can_pack: Callable[[loop.LoadOp], bool]

    def outer_cycles(self, vector: VectorAxis) -> float:
        """The lanes hold different results, and each runs the inner loops for itself."""
        return self._cycles(self.nest, vector)

    def inner_cycles(self, vectors: dict[loop.LoopOp, VectorAxis]) -> float:
        """Each innermost loop has its own vector axis, and all else is scalar."""

        def cycles(op: Operation) -> float:
            if not isinstance(op, loop.LoopOp):
                return self._cycles(op, None)
            if (vector := vectors.get(op)) is None:
                return index.size_hint(op.trips) * sum(map(cycles, op.body.block.ops))
            halvings = math.log2(vector.lanes) * isinstance(op, loop.ReduceOp)
            return self._cycles(op, vector) + prices.COMBINING * halvings

        return cycles(self.nest)

    def _cycles(self, op: Operation, vector: VectorAxis | None) -> float:
        if isinstance(op, loop.LoopOp):
            trips = _trips(op)
            if vector and vector.names[-1] in op.names:
                rest = (x.extent for x in op.axes.data if x.name not in vector.names)
                others = max(index.size_hint(index.product(rest)), 1)
                trips = others * math.ceil(trips / others / vector.lanes)
            return trips * sum(self._cycles(inner, vector) for inner in op.body.block.ops)
        if not (vector and isinstance(op, loop.AccessOp)):
            return _plain_cycles(op)
        axis, movement = vector.names[-1], movement_of(op, vector.lanes)
        if looks_up(op, axis, self.axes_of):
            return movement.one_by_one
        cycles = movement.along(op.offset, axis)
        return prices.ACCESS if cycles > prices.ACCESS and self._is_laid_out_at_will(op) else cycles

    def _is_laid_out_at_will(self, op: loop.AccessOp) -> bool:
        """Under outer vectorization, constants get packed and scratch gets a row for each lane."""
        owner = op.buffer.owner
        is_scratch = isinstance(owner, loop.AllocOp) and self.nest.is_ancestor(owner)
        return is_scratch or (isinstance(op, loop.LoadOp) and self.can_pack(op))


def movement_of(op: loop.AccessOp, lanes: int) -> Movement:
    itemsize = loop.buffer_type(op.buffer).dtype.itemsize
    return Movement(lanes, itemsize, isinstance(op, loop.StoreOp), op.is_padded)


def looks_up(op: loop.AccessOp, axis: str, axes_of: AxesOf) -> bool:
    """Whether an access goes to positions that are data, and that differ along an axis."""
    return any(axis in axes_of(x.owner) for x in op.lookups)


def scheduled_ticks(nest: loop.LoopOp, axes_of: AxesOf) -> Index:
    """Prices a scheduled nest by its dynamic sizes, as if all tiles were like the first."""
    # An index that data decides counts as 0, which in attention says that nothing is skipped.
    from_data = {op.names[0]: 0 for op in nest.walk() if isinstance(op, loop.LetOp)}

    def of_loop(op: loop.LoopOp, tile: Sequence[Axis]) -> Index:
        if isinstance(op, loop.LetOp):
            return of_block(op.body.block, tile)
        axes = [replace(x, extent=index.substitute(x.extent, from_data)) for x in op.axes.data]
        tile = [*tile, *(axis for axis in axes if axis.in_registers)]
        trips = index.product(_in_first_tile(x.extent) for x in axes if not x.in_registers)
        return trips * of_block(op.body.block, tile)

    def of_block(block: Block, tile: Sequence[Axis]) -> Index:
        nested: list[Index] = []
        ticks = Counter[tuple[Axis, ...]]()
        for op in block.ops:
            if isinstance(op, loop.LoopOp):
                nested.append(of_loop(op, tile))
            elif isinstance(op, loop.IterateOp):
                nested.append(op.count.data * of_block(op.body.block, tile))
            elif isinstance(op, loop.AccessOp | loop.ComputeOp):
                own = tuple(axis for axis in tile if axis.name in axes_of(op))
                ticks[own] += round(TICKS * _scheduled_cycles(op, own, axes_of))
        own_ticks = (count * index.product(map(_registers, axes)) for axes, count in ticks.items())
        return index.total([*nested, *own_ticks])

    return of_loop(nest, [])


def _scheduled_cycles(op: Operation, tile: Sequence[Axis], axes_of: AxesOf) -> float:
    vector = next((axis for axis in tile if axis.kind == AxisKind.VECTOR), None)
    if vector is None:
        return prices.SCALAR * max(_plain_cycles(op), 1)
    if isinstance(op, loop.AccessOp):
        if looks_up(op, vector.name, axes_of):
            return movement_of(op, vector.lanes).one_by_one
        if index.stride_along(op.offset, vector.name) not in (0, 1, None):
            return vector.lanes * prices.TRANSPOSED
    return _plain_cycles(op)


def _plain_cycles(op: Operation) -> float:
    if isinstance(op, loop.ComputeOp):
        return prices.FUNCTION if op.function.data in TRANSCENDENTALS else prices.ARITHMETIC
    return prices.ACCESS if isinstance(op, loop.AccessOp) else 0


def _registers(axis: Axis) -> Index:
    extent = _in_first_tile(axis.extent)
    return index.ceil_div(extent, axis.lanes) if axis.kind == AxisKind.VECTOR else extent


def _in_first_tile(extent: Index) -> Index:
    """A triangular loop may be short at first and long later, so it counts as long."""
    names = index.variables(extent)
    if any(index.stride_along(extent, name) for name in names):
        return PARALLEL_TICKS
    return index.substitute(extent, dict.fromkeys(names, 0))


def _trips(op: loop.LoopOp) -> int:
    is_dynamic = index.symbols(*(axis.extent for axis in op.axes.data))
    least = DYNAMIC_REDUCTION if is_dynamic and isinstance(op, loop.ReduceOp) else 0
    return max(index.size_hint(op.trips), least)
