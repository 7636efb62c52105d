"""The cycles of a kernel that is still a formula.

`layout` and `fuse` decide before any schedule exists, so they price a kernel by its accesses alone.
The estimate tries the vectors along each axis, counts the busy lanes, charges each access by its
stride and by how often it runs, and takes the best axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nnopt.costs import prices
from nnopt.costs.lanes import Movement
from nnopt.dialects import index
from nnopt.dialects.dots import DOT_TYPES, WORD
from nnopt.dialects.dtypes import F32, I32, DType
from nnopt.dialects.formula import Axes, Checked
from nnopt.dialects.index import Index, Shape
from nnopt.machine import GpuMachine, Machine

DEFAULT_LANES = 8
"""A pass that is told of no processor assumes this many lanes."""

TILE = 4
"""A register tile uses what it loads for about this many rows or vectors."""

BLOCK = 160
"""About this many rows share one copy of a panel."""

OVERLAP = 2
"""The overlapping windows of a tile use each cell about this often."""

LONG_SUM = 32
FAR = 64
"""A stride of this many elements defeats the prefetcher for neighbouring cache lines."""


def vector_lanes(machine: Machine | GpuMachine) -> int:
    """A GPU's thread is scalar, and pays the same for a strided access in any kernel."""
    return 1 if isinstance(machine, GpuMachine) else machine.lanes(F32)


@dataclass(frozen=True, eq=False)
class Access:
    """A load or a store, with the loops around it."""

    at: Sequence[Index | Checked]
    shape: Shape
    loops: Axes
    is_store: bool = False
    is_constant: bool = False
    """A constant is packed at compile time, in whatever order suits the kernel."""
    dtype: DType = F32

    @cached_property
    def offset(self) -> Index:
        direct = (0 if isinstance(position, Checked) else position for position in self.at)
        return index.linearize(direct, self.shape)

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: index.size_hint(extent) for name, extent in self.loops.items()}

    @cached_property
    def count(self) -> int:
        return math.prod(self.sizes.values())

    def transposed(self, order: Sequence[int]) -> Access:
        """Returns this access as it would be if the tensor were stored with its axes in `order`."""
        shape = tuple(self.shape[axis] for axis in order)
        return replace(self, at=[self.at[axis] for axis in order], shape=shape)

    def in_words(self) -> Access:
        """Takes a last axis of small integers that fills a lane as one element, as dots do."""
        fills = self.dtype in DOT_TYPES and self.shape[-1:] == (WORD // self.dtype.itemsize,)
        if not fills or (name := str(self.at[-1])) not in self.loops:
            return self
        loops = {axis: size for axis, size in self.loops.items() if axis != name}
        return replace(self, at=self.at[:-1], shape=self.shape[:-1], loops=loops, dtype=I32)

    def stride(self, name: str) -> int | None:
        stride = index.stride_along(self.offset, name)
        return None if stride is None else index.size_hint(stride)

    def group(self, name: str) -> int:
        """Tells for how many steps of an axis the access stays put, as a group's filters do."""
        if self.stride(name) == 0:
            return self.sizes.get(name, 1)
        for atom in index.atoms(self.offset):
            if atom.kind == "floordiv" and str(atom.args[0]) == name:
                return index.size_hint(atom.args[1])
        return 1

    def slides_along(self, name: str) -> bool:
        positions = (index.variables(x) for x in self.at if not isinstance(x, Checked))
        return any(name in names and len(names) > 1 for names in positions)


def kernel_cycles(results: Axes, accesses: Sequence[Access], lanes: int) -> float:
    """Estimates a kernel whose outer loops are `results`. Any other loop is a reduction's."""
    accesses = [access.in_words() for access in accesses]
    sizes = {name: size for access in accesses for name, size in access.sizes.items()}
    if 0 in sizes.values():
        return prices.START
    kernel = _Kernel(results, sizes, accesses, lanes)
    return prices.START + min(map(kernel.cycles_along, sizes), default=0)


def trip_cycles(elements: int, lanes: int) -> float:
    """Estimates what it adds to keep a tensor in memory between two kernels."""
    return elements / lanes * prices.TRIP


def transpose_cycles(shape: Shape, order: Sequence[int], lanes: int) -> float:
    """Estimates a kernel that only transposes a tensor."""
    loops = {f"i{axis}": size for axis, size in enumerate(shape) if size != 1}
    at = [index.variable(f"i{axis}") if size != 1 else 0 for axis, size in enumerate(shape)]
    load = Access(at, shape, loops)
    store = replace(load.transposed(order), is_store=True)
    return 0 if load.offset == store.offset else kernel_cycles(loops, [load, store], lanes)


@dataclass(frozen=True)
class _Kernel:
    results: Axes
    sizes: dict[str, int]
    accesses: Sequence[Access]
    lanes: int

    @cached_property
    def summed(self) -> list[str]:
        return [name for name in self.sizes if name not in self.results]

    def cycles_along(self, axis: str) -> float:
        busy = self._busy_lanes(axis)
        cycles = max(access.count for access in self.accesses) / busy * prices.ARITHMETIC
        for access in self.accesses:
            if axis in access.loops:
                cycles += self._access_cycles(access, axis, busy)
            elif (own := next(reversed(access.loops), "")) in self.summed:
                # Each pass over a row, as in a softmax, has its vectors along its own loop.
                cycles += self._access_cycles(access, own, self._busy_lanes(own))
            else:  # The lanes of a sum are added up, and its epilogue is scalar.
                price = math.log2(self.lanes) if access.is_store else prices.HIDDEN_ACCESS
                cycles += access.count * price
        return cycles

    def _busy_lanes(self, axis: str) -> float:
        groups = [x.group(axis) for x in self.accesses if x.stride(axis) is None]
        run = min([self.sizes[axis], *(size for size in groups if size > 1)])
        is_guess = run == self.sizes[axis] and index.symbols(self.results.get(axis, 0))
        return run / (run / self.lanes + 0.5 if is_guess else math.ceil(run / self.lanes))

    def _access_cycles(self, access: Access, axis: str, busy: float) -> float:
        stride = 0 if access.group(axis) > 1 else access.stride(axis)
        vectors = access.count / busy
        if access.is_constant:
            return vectors * prices.HIDDEN_ACCESS / TILE
        if access.is_store:
            return vectors * (
                prices.HIDDEN_ACCESS if stride == 1 else self._moved(access, axis, busy)
            )
        reuse = math.prod(access.group(name) for name in self.results)
        if stride == 1 and sum(map(access.slides_along, self.results)) > 1:
            reuse = max(reuse, OVERLAP)
        if stride in (0, 1):
            price = prices.HIDDEN_ACCESS + prices.UNALIGNED * (
                stride == 1 and access.slides_along(axis)
            )
            price /= min(max(reuse / (1 if stride else busy), 1), TILE)
            if far := [name for name in self.summed if self._walks_far(access, name)]:
                # Vectors miss only for a block's first rows, and later ones find them in a panel.
                is_dense = access.stride(far[-1]) == self.sizes[axis]
                users = reuse if is_dense else reuse / self._blocks(access)
                price += prices.MISS / (users if stride else min(max(reuse / busy, 1), TILE))
            return vectors * (price + prices.WIDENING * self._defeats_dots(access, reuse))
        # A schedule transposes squares in registers, for a sum into a panel that its rows share.
        rows = [name for name in self.summed or self.results if access.stride(name) == 1]
        if stride != 2 and rows and 2 * self.sizes[rows[0]] >= self.lanes:
            if not self.summed:
                return vectors * self.lanes * prices.TRANSPOSED
            if reuse > 1:
                price = prices.SHORT_RUNS if len(self.summed) > 1 else prices.TRANSPOSED
                copying = self._blocks(access) / reuse * self.lanes * price
                return vectors * (copying + prices.HIDDEN_ACCESS / min(reuse, TILE))
        return vectors / min(reuse, TILE) * self._moved(access, axis, busy)

    def _blocks(self, access: Access) -> float:
        """Counts the blocks of rows that each copy an operand into panels.

        Dynamic rows may be just one, as in decoding, and the schedule then copies nothing.
        """
        rows = [size for name, size in self.results.items() if access.stride(name) == 0]
        return 1 if index.symbols(*rows) else max(index.size_hint(index.product(rows)) / BLOCK, 1)

    def _defeats_dots(self, access: Access, reuse: float) -> bool:
        """A dot instruction needs the neighbours along the sum's last axis side by side."""
        is_factor = access.dtype in DOT_TYPES and reuse > OVERLAP and bool(self.summed)
        return is_factor and access.stride(self.summed[-1]) not in (1, None)

    def _moved(self, access: Access, axis: str, busy: float) -> float:
        """Prices one vector whose lanes are not contiguous. Idle lanes cost a gather nothing."""
        # Layout must not hinge on masks, so the padding and the type are left out.
        movement = Movement(self.lanes, F32.itemsize, access.is_store, is_padded=False)
        return min(movement.along(access.offset, axis), movement.one_by_one * busy / self.lanes)

    def _walks_far(self, access: Access, name: str) -> bool:
        return self.sizes[name] >= LONG_SUM and (access.stride(name) or 0) >= FAR
