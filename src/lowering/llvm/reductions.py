"""Emitting a reduction for all the points of a register tile, with its dot instructions."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dots import DotFunction
from nnopt.dialects.dtypes import NAMES, U8, DType
from nnopt.dialects.loop import AxisKind
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.lowering.analysis.contractions import (
    BitField,
    CrossedProduct,
    OperandLoads,
    bit_fields,
    crossed_product,
    dot_loads,
    fused_product,
    operands_of,
)
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.llvm.arithmetic import Arithmetic
from nnopt.lowering.llvm.code import Value, lanes_of
from nnopt.lowering.llvm.function import State
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.memory import Access, MemoryEmitter
from nnopt.lowering.llvm.register_tiles import Point, TileEmitter
from nnopt.lowering.llvm.types import scalar_type, vector_type


class ReductionEmitter(TileEmitter):
    """Keeps a total for each point. A subclass emits the ops that give the terms."""

    def __init__(self, indices: Indices, dataflow: Dataflow) -> None:
        super().__init__(indices, dataflow)
        self.memory = MemoryEmitter(indices)
        self.arithmetic = Arithmetic(indices.function, indices.linkage)
        # Reading an op is slow, and happens for each point of a tile.
        self._product, self._dtype = functools.cache(_product), functools.cache(_dtype)

    @abstractmethod
    def statement(self, op: Operation) -> None:
        """Emit `op` now, unless it can wait until its value is needed."""

    @abstractmethod
    def _access(self, op: loop.AccessOp, point: Point) -> Access:
        """Gives the place in memory of a load or a store, at one point."""

    def _reduce(self, op: loop.ReduceOp) -> None:
        function, dtype = self.function, loop.dtype_of(op.result)
        axes = self.dataflow.axes_of(op)
        points = list(self._points(axes))
        own = next((axis for axis in op.axes.data if axis.kind == AxisKind.VECTOR), None)
        if own is None:
            lanes, parts = (
                next((m.lanes for n, m in self._tile.items() if n in axes and m.lanes), None),
                1,
            )
        else:
            lanes = self._lanes(own)
            parts = max(-(-int(index.bounds(own.extent, self.dataflow.extents).high) // lanes), 1)

        def combine(a: Value, b: Value) -> Value:
            if op.function.data == "fmax":  # It skips NaN, so no total is one.
                return self.arithmetic.greater(a, b)
            return self.arithmetic.apply(op.function.data, [a, b], dtype, dtype)

        dot = op.axes.data[-1] if op.axes.data and op.axes.data[-1].is_dot and not own else None
        loads = dot_loads(op) if dot else None
        crossed = crossed_product(op) if loads else None

        def step(state: State) -> State:
            state = list(state)
            with self._own_values():
                for inner in op.body.block.ops:
                    self.statement(inner)
                for value in () if loads else self._product(op) or [op.term]:
                    self._interleave(value)
                for number, point in enumerate(points):
                    if dot and loads:
                        state[number] = self._add_dot(op, loads, crossed, state[number], point)
                        continue
                    for part in range(self._tile[own.name].count if own else 1):
                        at = {**point, own.name: part} if own else point
                        slot = number * parts + part
                        state[slot] = self._accumulate(op, state[slot], at, masked=own is not None)
            return state

        start = function.splat(
            self.arithmetic.literal(REDUCTIONS[op.function.data](dtype), dtype), lanes
        )
        with self.fixed(dot.name, 0) if dot and loads else nullcontext():
            looped = op.axes.data[:-1] if loads else op.axes.data
            totals = self.loops(op, looped, [start] * len(points) * parts, step)
        for number, point in enumerate(points):
            total = functools.reduce(combine, totals[number * parts : (number + 1) * parts])
            self._values[self._key(op.result, point)] = (
                self._across(total, combine) if own else total
            )

    def _accumulate(self, op: loop.ReduceOp, total: Value, point: Point, masked: bool) -> Value:
        dtype = self._dtype(op)
        if factors := self._product(op):
            name, args = "fma", [*(self.value(x, point) for x in factors), total]
        else:
            name, args = op.function.data, [self.value(op.term, point), total]
        if name == "fmax":  # It skips NaN, so the total never is one.
            updated = self.arithmetic.greater(*args)
        else:
            updated = self.arithmetic.apply(name, args, dtype, dtype)
        mask = self.memory.mask(self._vector(point)) if masked else None
        return updated if mask is None else self.function.select(mask, updated, total)

    def _add_dot(
        self,
        op: loop.ReduceOp,
        loads: OperandLoads,
        crossed: CrossedProduct | None,
        total: Value,
        point: Point,
    ) -> Value:
        axis = op.axes.data[-1]
        function, depth, lanes = self.function, index.static_size(axis.extent), lanes_of(total)

        def elements(load: loop.LoadOp) -> Value:
            if depth == 1:
                return function.splat(self.value(load.result, point), lanes)
            access = self._access(load, point).in_words(depth)
            kind = vector_type(scalar_type(loop.dtype_of(load.result)), depth * (lanes or 1))

            def unpack() -> Value:
                return function.emit(
                    "bitcast", [function.splat(self.memory.load(access), lanes)], kind
                )

            return function.once((self.dataflow.settled_within(load), access, kind), unpack)

        factors = tuple(NAMES[loop.dtype_of(load.result)] for load in loads)
        dot = DotFunction(factors, short_pairs=axis.kind == AxisKind.DOT16)
        operands = [total, *map(elements, loads)]
        if crossed and self._resolve(crossed.gate, point) != 0:
            for place, partner in enumerate(crossed.partners, start=1):
                operands[place] = function.binary("add", operands[place], elements(partner))
        if fields := bit_fields(operands_of(op)[1]):
            operands[2] = self._fields_of(tuple(elements(x.load) for x in fields), fields, point)
        name = self.indices.linkage.dot(dot, [operand.type for operand in operands])
        return function.call(name, operands, total.type)

    def _fields_of(self, words: tuple[Value, ...], fields: list[BitField], point: Point) -> Value:
        """Takes a weight from every byte of a dot's operand. The rows of a tile share it."""

        def apply(name: str, lhs: Value, rhs: Value) -> Value:
            return self.arithmetic.apply(name, [lhs, rhs], U8, U8)

        def extract(part: Value, field: BitField) -> Value:
            for name, amount in ("shr", field.shift), ("and", field.mask), ("shl", field.place):
                part = part if amount is None else apply(name, part, self.value(amount, point))
            return part

        def join() -> Value:
            return functools.reduce(functools.partial(apply, "or"), map(extract, words, fields))

        return self.function.once((words, tuple(self._fixed.items()), "field"), join)

    def _across(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes of a vector, by halves, and the last two as scalars.

        If a sum of byte products ends in a vector of one lane, LLVM 22 selects `vpdpbusd` for it
        and drops all lanes of the result but the first.
        """
        while (lanes := lanes_of(vector) or 1) > 2:
            halves = range(lanes // 2), range(lanes // 2, lanes)
            vector = combine(*(self.function.shuffle(vector, half) for half in halves))
        return functools.reduce(combine, (self.function.extract(vector, n) for n in range(lanes)))


def _dtype(op: loop.ReduceOp) -> DType:
    return loop.dtype_of(op.result)


def _product(op: loop.ReduceOp) -> tuple[SSAValue, ...]:
    return tuple(product.args) if (product := fused_product(op)) else ()
