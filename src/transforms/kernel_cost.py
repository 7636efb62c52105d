"""The cost model of the graph passes: about how many cycles a kernel will take.

`layout` and `fuse` decide before any schedule exists, so they price a kernel by its accesses alone.
The estimate tries the vectors along each axis, counts the busy lanes, charges each access by its
stride and by how often it runs, and takes the best axis. It only has to rank two ways of computing
the same thing, which usually differ by several times.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nnopt.dialects import index
from nnopt.dialects.dtypes import F32
from nnopt.dialects.formula import Axes, Checked
from nnopt.dialects.index import Index, Shape
from nnopt.machine import GpuMachine, Machine

DEFAULT_LANES = 8
"""A pass that is told of no processor assumes this many lanes."""

# These are cycles for each vector.
ARITHMETIC = 0.5
LOAD = 0.1
UNALIGNED = 1
"""A window that slides along the lanes loads across cache lines, and with masks."""
EVERY_OTHER = 3
"""A stride of 2 takes two such loads and a shuffle."""
MISS = 2
"""A long sum that takes each term from another cache line outruns L1 and the prefetcher."""

# These are cycles for each element.
SHUFFLE = 1
"""An element passes through memory once more, and is transposed in registers on the way."""
PANEL = 2
"""A contraction copies the element into a panel, as one of many short runs."""
GATHER = 1.5
SCATTER = 5

START = 500
"""These are the cycles that it takes to call one more kernel."""

TILE = 4
"""A register tile uses what it loads for about this many rows or vectors."""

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
    sizes = {name: size for access in accesses for name, size in access.sizes.items()}
    if 0 in sizes.values():
        return START
    kernel = _Kernel(results, sizes, accesses, lanes)
    return START + min(map(kernel.cycles_along, sizes), default=0)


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
        groups = [x.group(axis) for x in self.accesses if x.stride(axis) is None]
        run = min([self.sizes[axis], *(size for size in groups if size > 1)])
        is_guess = run == self.sizes[axis] and index.symbols(self.results.get(axis, 0))
        busy = run / (run / self.lanes + 0.5 if is_guess else math.ceil(run / self.lanes))
        cycles = max(access.count for access in self.accesses) / busy * ARITHMETIC
        for access in self.accesses:
            if axis in access.loops:
                cycles += self._access_cycles(access, axis, busy)
            else:  # The lanes of a sum are added up, and its epilogue is scalar.
                cycles += access.count * (math.log2(self.lanes) if access.is_store else LOAD)
        return cycles

    def _access_cycles(self, access: Access, axis: str, busy: float) -> float:
        stride = 0 if access.group(axis) > 1 else access.stride(axis)
        vectors = access.count / busy
        if access.is_constant:
            return vectors * LOAD / TILE
        if access.is_store:
            return vectors * LOAD if stride == 1 else access.count * SCATTER
        reuse = math.prod(access.group(name) for name in self.results)
        if stride == 1 and sum(map(access.slides_along, self.results)) > 1:
            reuse = max(reuse, OVERLAP)
        if stride in (0, 1):
            price = LOAD + UNALIGNED * (stride == 1 and access.slides_along(axis))
            price /= min(max(reuse / (1 if stride else busy), 1), TILE)
            if any(self._walks_far(access, name) for name in self.summed):
                # Vectors miss only for the first rows, and later ones find them in a panel.
                price += MISS / (reuse if stride else min(max(reuse / busy, 1), TILE))
            return vectors * price
        if stride == 2:
            return vectors * EVERY_OTHER / min(reuse, TILE)
        # A schedule transposes squares in registers, for a sum into a panel that its rows share.
        rows = [name for name in self.summed or self.results if access.stride(name) == 1]
        if rows and 2 * self.sizes[rows[0]] >= self.lanes and (reuse > 1 or not self.summed):
            return vectors / reuse * self.lanes * (PANEL if self.summed else SHUFFLE)
        return access.count / min(reuse, TILE) * GATHER

    def _walks_far(self, access: Access, name: str) -> bool:
        return self.sizes[name] >= LONG_SUM and (access.stride(name) or 0) >= FAR
