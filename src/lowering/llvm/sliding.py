"""Emitting a `slide` axis: a filter in transposed form, as on a signal processor.

Each step loads only the cells that are new to the window, and adds their products to the sums of
all the results that need them. It then finishes the oldest sum. So every cell of a row is loaded
once, the weights stay in registers, and only a few sums are live at a time.

The steps that meet the padding are written out, and the loop between them tests nothing. What the
padding adds is worked out ahead of the rows.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol

from xdsl.ir import SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dots import I16, DotFunction
from nnopt.dialects.dtypes import I32
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.sliding_windows import SlidingWindow, Tap
from nnopt.lowering.llvm.arithmetic import Arithmetic
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.function import State
from nnopt.lowering.llvm.memory import Access, MemoryEmitter
from nnopt.lowering.llvm.types import i16, i32, vector_type

Sums = list[Value | None]
"""The unfinished sums, oldest first. None stands for one that has no term yet."""

Cell = dict[int, Tap]
"""The taps that read one cell of the image, by their lead."""

_PAIRS = DotFunction(("i16", "i16"), short_pairs=False)


class Body(Protocol):
    """What a slide needs of the kernel's emitter."""

    memory: MemoryEmitter
    arithmetic: Arithmetic

    def access_at(self, op: loop.LoadOp, point: Mapping[str, Index]) -> Access: ...

    def hoist_loads(self, nest: loop.ForOp, outside: int) -> None: ...

    def rest_of(
        self, nest: loop.ForOp, point: Mapping[str, Index], known: Mapping[SSAValue, Value]
    ) -> None: ...

    def loops(
        self,
        op: loop.LoopOp,
        axes: Sequence[loop.Axis],
        state: State,
        body: Callable[[State], State],
    ) -> State: ...


class Slide:
    """Emits one row. If the reduction has a `dot` axis, it multiplies 16-bit halves in pairs."""

    def __init__(self, body: Body, nest: loop.ForOp, window: SlidingWindow, outside: int) -> None:
        """Nothing is hoisted beyond the depth `outside`, since buffers may change there."""
        self.body, self.nest, self.window = body, nest, window
        self.function, self.indices = body.memory.function, body.memory.indices
        self._in_halves = any(axis.is_dot for axis in window.reduction.axes.data)
        self._made: dict[Hashable, Value] = {}
        self._weights = {x: body.access_at(window.weights, x.point) for x in window.taps}
        places = (x for access in self._weights.values() for x in access.at)
        depths = [self.indices.depth(x) for x in places if not isinstance(x, Value)]
        self._outside, self._depth = outside, max([outside, *depths])
        """The weights do not change within the scope at this depth."""

        padding: list[Tap] = []
        self._columns: dict[int, dict[Hashable, Cell]] = defaultdict(lambda: defaultdict(dict))
        for tap in sorted(window.taps, key=lambda tap: tap.column):
            access = self._access(tap, 0)
            if any(self._is_outside(access, x) for x in access.padded if x != window.row_axis):
                padding.append(tap)
                continue
            line = self._access(tap, lead := window.lead(tap)).at
            cells = self._columns[tap.column + lead * window.stride]
            # Taps may coincide, in a sum over an axis that does not move in the image.
            free = (x for n in itertools.count() if lead not in (x := cells[n, *line]))
            next(free)[lead] = tap
        self._start = self._padding_sum(padding) if padding else None
        self._groups = {x: self._grouped([*cells.values()]) for x, cells in self._columns.items()}
        groups = (group for column in self._groups.values() for group in column)
        alone = [tap for group in groups if len(group) == 1 for tap in group[0].values()]
        self._words = {x: alone[n - n % 2 :][:2] for n, x in enumerate(alone)}
        """Weights that are multiplied singly still share a register."""

    def emit(self, unroll: int) -> State:
        window = self.window
        self.body.hoist_loads(self.nest, self._outside)
        inside = [step for step in range(window.count) if self._is_plain(step)]
        trips = len(inside) // unroll
        first, end = (inside[0], inside[0] + trips * unroll) if trips > 1 else (0, 0)
        counter = loop.Axis(f"{window.axis}#", trips)

        def filled(sums: Sums) -> State:
            return [x or self.function.constant(0, i32) for x in sums]

        def trip(state: State) -> State:
            start = first + unroll * index.variable(counter.name)
            return filled(self._steps([*state], [start + n for n in range(unroll)]))

        sums = self._steps([self._start] * window.pending, range(-window.pending, first))
        if end > first:
            sums = [*self.body.loops(self.nest, [counter], filled(sums), trip)]
        self._steps(sums, range(end, window.count))
        return []

    def _is_plain(self, step: int) -> bool:
        """Whether all the columns that a step loads lie in the image."""
        size = loop.buffer_type(self.window.image.buffer).shape[self.window.row_axis]
        columns = (column + step * self.window.stride for column in self._columns)
        return all(self.indices.is_inside(column, size) for column in columns)

    def _steps(self, sums: Sums, steps: Sequence[Index]) -> Sums:
        window = self.window
        for step in steps:
            sums = [*sums, self._start]
            for column in sorted(self._groups):
                self._add_column(sums, step, self._groups[column])
            total, *sums = sums
            if self._exists(step):
                known: dict[SSAValue, Value] = {
                    window.reduction.result: total or self.function.constant(0, i32)
                }
                self.body.rest_of(self.nest, {window.axis: step}, known)
        return sums

    def _exists(self, result: Index) -> bool:
        return not isinstance(result, int) or 0 <= result < self.window.count

    def _add_column(self, sums: Sums, step: Index, groups: Sequence[Sequence[Cell]]) -> None:
        padding: dict[int, list[Tap]] = defaultdict(list)
        for group in groups:
            leads = [lead for lead in sorted(group[0]) if self._exists(step + lead)]
            if not leads:
                continue
            accesses = [self._access(cell[leads[0]], step + leads[0]) for cell in group]
            if self._is_outside(accesses[0], self.window.row_axis):
                for lead in leads:
                    padding[lead] += [cell[lead] for cell in group]
                continue
            x = self._word(accesses) if len(group) == 2 else self._widened(accesses[0])
            for lead in leads:
                sums[lead] = self._multiply_add(x, [cell[lead] for cell in group], sums[lead])
        for lead, taps in padding.items():
            sums[lead] = self._plus(sums[lead], self._padding_sum(taps))

    def _grouped(self, cells: Sequence[Cell]) -> list[Sequence[Cell]]:
        """Pairs cells up. That takes an instruction, and saves one for each result they serve."""
        leads = {frozenset(cell) for cell in cells}
        size = 2 if self._in_halves and len(leads) == 1 and len(cells[0]) > 1 else 1
        return [cells[start : start + size] for start in range(0, len(cells), size)]

    def _multiply_add(self, x: Value, taps: Sequence[Tap], total: Value | None) -> Value:
        function = self.function
        if len(taps) == 1:
            return self._plus(total, function.binary("mul", x, self._weight(taps[0])))
        halves = (function.emit("bitcast", [n], vector_type(i16, 2)) for n in (x, self._held(taps)))
        operands = [total or function.constant(0, i32), *halves]
        name = self.indices.linkage.dot(_PAIRS, [operand.type for operand in operands])
        return function.call(name, operands, i32)

    def _weight(self, tap: Tap) -> Value:
        """A half is taken out beside each use, so that LLVM makes it part of the multiplication."""
        function, taps = self.function, self._words[tap] if self._in_halves else [tap]
        word = self._held(taps)
        if not self._in_halves:
            return word
        if tap is not taps[0]:
            return function.binary("ashr", word, function.constant(16, i32))
        return function.convert("sext", function.convert("trunc", word, i16), i32)

    def _held(self, taps: Sequence[Tap]) -> Value:
        """Gives the register of one weight, or of two."""
        accesses = [self._weights[tap] for tap in taps]
        if len(taps) == 1:
            return self._ahead(taps[0], lambda: self._widened(accesses[0]))
        return self._ahead(tuple(taps), lambda: self._joined([self._held([x]) for x in taps]))

    def _padding_sum(self, taps: Sequence[Tap]) -> Value:
        function, fill = self.function, self._access(taps[0], 0).fill

        def product() -> Value:
            total = functools.reduce(self._plus, (self._held([tap]) for tap in taps))
            return function.binary("mul", total, function.constant(fill, i32))

        return self._ahead(("padding", *taps), product)

    def _ahead(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._made:
            with self.function.at_depth(self._depth):
                self._made[key] = make()
        return self._made[key]

    def _plus(self, total: Value | None, term: Value) -> Value:
        return term if total is None else self.function.binary("add", term, total)

    def _word(self, accesses: Sequence[Access]) -> Value:
        return self._joined([self._widened(access) for access in accesses])

    def _joined(self, values: Sequence[Value]) -> Value:
        halves = [self.function.convert("trunc", value, i16) for value in values]
        return self.body.arithmetic.join(halves, I16)

    def _widened(self, access: Access) -> Value:
        return self.body.arithmetic.apply(
            "cast", [self.body.memory.load(access)], access.dtype, I32
        )

    def _access(self, tap: Tap, result: Index) -> Access:
        return self.body.access_at(self.window.image, {**tap.point, self.window.axis: result})

    def _is_outside(self, access: Access, axis: int) -> bool:
        if axis not in access.padded:
            return False
        position = access.at[axis]
        assert not isinstance(position, Value)
        return self.indices.is_outside(position, access.shape[axis])
